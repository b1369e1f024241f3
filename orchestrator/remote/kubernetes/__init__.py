"""A pool of like nodes in a Kubernetes cluster, where each job runs as a Job."""
