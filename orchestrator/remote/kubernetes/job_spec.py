"""The Job that a pool is sent. It meets the `restricted` Pod Security Standard."""

import base64
import json
from functools import cache
from typing import Any

from orchestrate_oci.address import parse_repository
from orchestrator import locations
from orchestrator.config.pools import GPU_RESOURCE, PoolSettings
from orchestrator.images.catalogue import REPOSITORY
from orchestrator.remote.jobs.transfer import zip_of
from orchestrator.remote.kubernetes.cluster import Resource
from orchestrator.values import digest_of

NAME_PREFIX = "orchestrate-"
MANAGED_BY = "app.kubernetes.io/managed-by"
RUN_LABEL = f"{REPOSITORY}/run"
"""Tells a Job's pod from that of an earlier Job of the same name."""
RECORD = f"{REPOSITORY}/record"
COLLECTED = f"{REPOSITORY}/collected"
MAX_JOB_SECONDS = 24 * 3600
"""So that a Job whose client has gone does not keep a GPU for ever."""
KEEP_UNCOLLECTED_SECONDS = 7 * 24 * 3600
USER = 65532

_WORK = "/work"
_BOOTSTRAP = (
    "import base64, os, sys\n"
    "with open('pod.zip', 'wb') as code: code.write(base64.b64decode(os.environ.pop('POD_CODE')))\n"
    "sys.path.insert(0, os.path.abspath('pod.zip'))\n"
    "from builders.pod import main\n"
    "main()"
)


def job_name(job_id: str, settings: PoolSettings) -> str:
    """Clients with another repository could not collect it, so they have Jobs of their own."""
    repository = parse_repository(settings.registry or "")
    return f"{NAME_PREFIX}{job_id}-{digest_of(str(repository))[:6]}"


def job_spec(
    settings: PoolSettings,
    job_id: str,
    run: str,
    image: str,
    order: dict[str, Any],
    record: str,
    *,
    max_seconds: int = MAX_JOB_SECONDS,
    keep_seconds: int = KEEP_UNCOLLECTED_SECONDS,
) -> Resource:
    """`order` is for builders/pod.py, and `record` for any client that finds the Job."""
    labels = {MANAGED_BY: REPOSITORY, RUN_LABEL: run}
    pod = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 5,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER,
            "runAsGroup": USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "nodeSelector": settings.node_selector,
        "tolerations": list(settings.tolerations),
        **({"runtimeClassName": settings.runtime_class} if settings.runtime_class else {}),
        "imagePullSecrets": [{"name": name} for name in settings.pull_secrets],
        "volumes": [{"name": "work", "emptyDir": {}}],
        "containers": [_container(settings, image, order)],
    }
    # With this rule, the Job tells of an eviction even once its pod has gone.
    on_eviction = {"type": "DisruptionTarget", "status": "True"}
    keep_node = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {
            "name": job_name(job_id, settings),
            "labels": labels,
            "annotations": {RECORD: record},
        },
        "spec": {
            "backoffLimit": 0,
            "podFailurePolicy": {
                "rules": [{"action": "FailJob", "onPodConditions": [on_eviction]}]
            },
            "activeDeadlineSeconds": max_seconds,
            "ttlSecondsAfterFinished": keep_seconds,
            "template": {"metadata": {"labels": labels, "annotations": keep_node}, "spec": pod},
        },
    }


def _container(settings: PoolSettings, image: str, order: dict[str, Any]) -> Resource:
    variables = {
        # In base64, since Kubernetes would expand any $(NAME) in them.
        "POD_CODE": base64.b64encode(_pod_code()).decode(),
        "POD_ORDER": base64.b64encode(json.dumps(order).encode()).decode(),
        "HOME": _WORK,
        "USER": "builder",
        "LC_ALL": "C.UTF-8",
        "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
    }
    if "inputs" not in order:  # The probe's image was not chosen for the node's driver.
        variables["NVIDIA_DISABLE_REQUIRE"] = "true"
    env: list[Resource] = [{"name": name, "value": value} for name, value in variables.items()]
    if settings.registry_secret and "registry" in order:
        # Optional, since a pod that waited for a missing Secret would keep its GPU.
        source = {"name": settings.registry_secret, "key": ".dockerconfigjson", "optional": True}
        env.append({"name": "POD_LOGIN", "valueFrom": {"secretKeyRef": source}})
    limits, requests = (
        {name: str(amount) for name, amount in amounts.items()}
        for amounts in (settings.limits, settings.requests)
    )
    return {
        "name": "builder",
        "image": image,
        "imagePullPolicy": "IfNotPresent" if "@" in image else "Always",
        "command": ["python3", "-c", _BOOTSTRAP],
        "workingDir": _WORK,
        "env": env,
        "resources": {"limits": limits | {GPU_RESOURCE: "1"}, "requests": requests},
        "volumeMounts": [{"name": "work", "mountPath": _WORK}],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }


@cache
def _pod_code() -> bytes:
    """Just enough to fetch the job, which brings the rest."""
    builders = locations.bundled("builders")
    names = ("__init__.py", "pod.py", "onboard/__init__.py", "onboard/probe.py")
    own = {f"builders/{name}": builders / name for name in names}
    return zip_of(own | locations.package_sources("orchestrate_oci"))
