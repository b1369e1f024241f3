# The least that `orchestrate` needs in the namespace of a pool. See docs/kubernetes.md.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: orchestrate
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, patch, delete]
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: orchestrate
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: orchestrate
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: orchestrate
subjects: # Add your users and groups.
  - kind: ServiceAccount
    name: orchestrate
