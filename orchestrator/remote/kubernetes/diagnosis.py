"""Why a pod has not started, or why it ended with no result, and what to do about it."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from orchestrator.config.pools import GPU_RESOURCE
from orchestrator.errors import Blocked, BuildFailed, OrchestrateError, Unreachable
from orchestrator.remote.kubernetes.cluster import Cluster
from orchestrator.remote.kubernetes.nodes import PRODUCT_LABEL, selector_with
from orchestrator.remote.kubernetes.state import ObservedJob
from orchestrator.text import format_duration, one_line, printable

A_GPU = "a GPU"
_RUN_AGAIN = "Run the same command to start it again."
_CANNOT_PULL = ("ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")


class OtherGpu(Blocked):
    """A pod found another GPU than the pool was taken to have."""


@dataclass(frozen=True)
class Obstacle:
    error: Blocked
    waiting_for: str | None = None
    """What may yet come by itself. With none, waiting cannot help."""


def obstacle_of(seen: ObservedJob, cluster: Cluster) -> Obstacle | None:
    """What keeps a queued job's pod from starting, if anything does."""
    if seen.job["spec"].get("suspend"):
        error = Blocked("The Job is suspended.", "A queue such as Kueue resumes it in its turn.")
        return Obstacle(error, "its turn")
    if not seen.pod:
        refusals = [e for e in cluster.events(seen.job) if e.get("reason") == "FailedCreate"]
        return _not_created(_said(refusals[-1]), cluster) if refusals else None
    for condition in seen.pod_status.get("conditions") or ():
        if condition.get("reason") == "Unschedulable":
            return _not_scheduled(_said(condition), cluster)
    waiting = seen.container("waiting")
    reason, said = waiting.get("reason"), _said(waiting)
    if reason in _CANNOT_PULL:
        failures = [e for e in cluster.events(seen.pod) if "Failed to pull" in _said(e)]
        return _blocked(
            f"The node cannot pull the builder image ({reason}): "
            f"{_said(failures[-1]) if failures else said}",
            f"Name a Secret with the registry's login as `pull_secrets` {_in_table(cluster)}, and "
            "check that the nodes reach the registry and trust its CA. "
            "`orchestrate images push --registry` puts a builder image there.",
        )
    if reason in ("CreateContainerConfigError", "CreateContainerError", "RunContainerError"):
        return _blocked(f"The pod cannot start: {said}", _check_runtime(cluster))
    if reason == "ContainerCreating":
        last = (cluster.events(seen.pod) or [{}])[-1]
        if last.get("reason") == "FailedCreatePodSandBox":
            error = Blocked(f"The pod cannot start: {_said(last)}", _check_runtime(cluster))
            return Obstacle(error, "the node")
    return None


def _not_created(said: str, cluster: Cluster) -> Obstacle:
    cause = f"The cluster does not create the pod: {said.partition('is forbidden: ')[2] or said}"
    if "exceeded quota" in said:
        remedy = (
            "It starts when other pods end. Or raise the ResourceQuota "
            f"(`kubectl describe quota --namespace {cluster.namespace}`), or lower `limits`."
        )
        return Obstacle(Blocked(cause, remedy), "the quota")
    if "failed quota" in said:
        return _blocked(cause, f"Give those amounts as `limits` {_in_table(cluster)}.")
    return _blocked(cause, f"Correct the keys {_in_table(cluster)}, or ask its administrator.")


def _not_scheduled(said: str, cluster: Cluster) -> Obstacle:
    said = re.split(" (?:preemption:|no new claims)", said)[0]
    if f"Insufficient {GPU_RESOURCE}" in said:
        error = Blocked(
            f"The pod is Pending, as no node of the pool has a free GPU: {said}",
            "It starts when one is free. If none is in use, check `tolerations` and "
            f"`node_selector` {_in_table(cluster)}, and NVIDIA's device plugin: "
            f"`kubectl describe nodes` must list {GPU_RESOURCE} as allocatable.",
        )
        return Obstacle(error, A_GPU)
    # An autoscaler may yet add one.
    remedy = f"Check `node_selector`, `tolerations` and `limits` {_in_table(cluster)}."
    return Obstacle(Blocked(f"The pod is Pending, as no node fits it: {said}", remedy), "a node")


def was_oom_killed(seen: ObservedJob) -> bool:
    return seen.container("terminated").get("reason") == "OOMKilled"


def failure_of(seen: ObservedJob, cluster: Cluster, log: str) -> OrchestrateError:
    """The error for a job that ended, and that the builder's own result does not explain."""
    ended, verdict = seen.container("terminated"), seen.condition("Failed", "FailureTarget")
    if was_oom_killed(seen):
        limit = seen.job["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]
        at_limit = f" at its limit of {limit['memory']}" if "memory" in limit else ""
        return BuildFailed(
            f"The pod ran out of memory{at_limit} (OOMKilled).",
            f"Raise `limits.memory` {_in_table(cluster)}, or lower the batch or input size.",
        )
    is_evicted = seen.pod_status.get("reason") == "Evicted"
    disruption = seen.condition("DisruptionTarget") or (seen.pod_status if is_evicted else {})
    if disruption or verdict.get("reason") == "PodFailurePolicy":
        return BuildFailed(
            f"The pod was evicted: {_said(disruption or verdict)}",
            f"{_RUN_AGAIN} If its node was short of memory or disk, set `limits.memory` or "
            f"`limits.ephemeral-storage` {_in_table(cluster)}. Avoid spot nodes for long builds.",
        )
    if verdict.get("reason") == "DeadlineExceeded":
        deadline = seen.job["spec"]["activeDeadlineSeconds"]
        return BuildFailed(f"The Job did not end in {format_duration(deadline)}.", _RUN_AGAIN)
    if own := _own_report(ended, seen, cluster):
        return own
    if seen.state == "succeeded":
        return BuildFailed("The job's result is no longer in the registry.", _RUN_AGAIN)
    if seen.is_deleted:
        return BuildFailed("The pod was deleted before the job ended.", _RUN_AGAIN)
    if not ended:  # The node refused it, as when its GPU has just failed.
        return BuildFailed(f"The pod failed: {_said(seen.pod_status)}", _RUN_AGAIN)
    details = "\n".join(filter(None, [_said(ended), log]))
    return BuildFailed(
        f"The pod ended with status {ended['exitCode']} and no result.\n{details}".strip(),
        f"The image needs `python3`, 3.6 or later. {_check_runtime(cluster)}",
    )


def _own_report(
    ended: dict[str, Any], seen: ObservedJob, cluster: Cluster
) -> OrchestrateError | None:
    """The failure that builders/pod.py left as its termination message."""
    with suppress(ValueError, KeyError, TypeError):
        report = json.loads(ended["message"])
        said = one_line(str(report["message"]))
        if report["kind"] == "gpu":
            return _other_gpu(said, seen, cluster)
        if report["kind"] == "no gpu":
            return OtherGpu(f"The pod sees no GPU that works: {said}.", _check_runtime(cluster))
        if report["kind"] == "login":
            cause = f"The registry refused the pod: {said}."
            return Unreachable(cause, _how_to_make_secret(cluster))
        if report["kind"] == "registry":
            return Unreachable(
                f"The pod cannot use the registry: {said}.",
                "Check that pods may reach it under that name, that it has room, and that "
                "`ca_bundle` has its CA. Then run the same command again.",
            )
        return BuildFailed(f"The pod cannot write its files: {said}.", "Check the node's disk.")
    return None


def _other_gpu(found: str, seen: ObservedJob, cluster: Cluster) -> OtherGpu:
    facts, node = seen.record.facts, (seen.pod or {}).get("spec", {}).get("nodeName")
    expected = (facts and facts.gpu) or ""
    # GPU Feature Discovery spells the label so.
    selector = selector_with(cluster.settings, PRODUCT_LABEL, expected.replace(" ", "-"))
    return OtherGpu(
        f"The nodes of {cluster.host.name} differ: {facts and facts.hostname} had a {expected}, "
        f"and {node} has {found}. Nothing was built.",
        f"Keep to one kind, {_in_table(cluster)}: {selector}\n"
        "If the nodes have all been replaced, run the same command again.",
    )


def _how_to_make_secret(cluster: Cluster) -> str:
    name = cluster.settings.registry_secret or "NAME"
    return (
        f"`registry_secret` {_in_table(cluster)} must name a login that may push: "
        f"kubectl create secret docker-registry {name} --namespace {cluster.namespace} "
        "--docker-server HOST --docker-username USER --docker-password PASSWORD"
    )


def _check_runtime(cluster: Cluster) -> str:
    return f"Check the node's NVIDIA container runtime, and `runtime_class` {_in_table(cluster)}."


def _in_table(cluster: Cluster) -> str:
    return f"in [hosts.{cluster.host.name}.kubernetes]"


def _blocked(cause: str, remedy: str) -> Obstacle:
    return Obstacle(Blocked(cause, remedy))


def _said(details: dict[str, Any]) -> str:
    return printable(" ".join(str(details.get("message") or "").split()))[:1000]
