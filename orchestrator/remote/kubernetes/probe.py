"""A pool's facts, as a pod on one of its GPUs reads them.

That pod must wait for a GPU, so its facts are kept for a while. Each build's pod checks them.
"""

import secrets
import time
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from orchestrator.errors import Blocked, BuildFailed
from orchestrator.events import Reporter
from orchestrator.files import write_atomically
from orchestrator.locations import home
from orchestrator.platforms.facts import Facts
from orchestrator.platforms.readings import Readings, interpret
from orchestrator.remote.kubernetes.cluster import Cluster
from orchestrator.remote.kubernetes.diagnosis import failure_of
from orchestrator.remote.kubernetes.images import probe_image
from orchestrator.remote.kubernetes.job_files import JobFiles, new_run
from orchestrator.remote.kubernetes.job_spec import job_spec
from orchestrator.remote.kubernetes.nodes import common_labels
from orchestrator.remote.kubernetes.state import JobRecord, observe_all
from orchestrator.remote.kubernetes.watch import START_SECONDS, JobWatch
from orchestrator.values import Record, digest_of

KEEP_FACTS_SECONDS = 3600
CHECKUP_PATIENCE_SECONDS = 30.0
KEEP_PROBE_SECONDS = 60
"""For one whose client was killed."""
_OF_THE_NODE = {"system", "architecture", "gpu", "gpu_problem", "compute_capability"}
_OF_THE_NODE |= {"gpu_memory_mib", "driver", "memory_mib"}
_MARK = "readings "


class _KeptFacts(Record):
    labels: dict[str, str] | None
    facts: Facts


def probe_pool(cluster: Cluster, reporter: Reporter, *, fresh: bool) -> Facts:
    """`fresh` is for `doctor`: it waits only briefly, and its pod also tries the registry."""
    labels = common_labels(cluster)
    if not fresh and (known := _kept(cluster, labels) or _of_active_job(cluster)):
        return known
    facts = _run_probe(cluster, reporter, fresh)
    forget_facts(cluster)
    if facts.compute_capability:  # A GPU that is missing may be mended at any moment.
        with suppress(OSError):
            kept = _KeptFacts(labels=labels, facts=facts)
            write_atomically(_path(cluster), kept.model_dump_json())
    return facts


def pool_id(cluster: Cluster) -> str:
    """A hash of what decides which nodes a pod may get, and what it sees there."""
    chosen = cluster.settings.model_dump(include={"node_selector", "tolerations", "runtime_class"})
    return digest_of([cluster.server, cluster.namespace, chosen])[:16]


def forget_facts(cluster: Cluster) -> None:
    with suppress(OSError):
        _path(cluster).unlink()


def _path(cluster: Cluster) -> Path:
    return home() / "pools" / f"{pool_id(cluster)}.json"


def _kept(cluster: Cluster, labels: dict[str, str] | None) -> Facts | None:
    with suppress(OSError, ValidationError):
        kept = _KeptFacts.model_validate_json(_path(cluster).read_bytes())
        is_recent = 0 <= time.time() - _path(cluster).stat().st_mtime < KEEP_FACTS_SECONDS
        # A pool that has scaled down to no nodes has no labels.
        if is_recent and (not labels or labels == kept.labels):
            return kept.facts
    return None


def _of_active_job(cluster: Cluster) -> Facts | None:
    """So that a rerun does not wait for the GPU that its own build has."""
    active = [each.record for each in observe_all(cluster) if each.status.is_active]
    return next((r.facts for r in active if r.facts and r.pool == pool_id(cluster)), None)


def _run_probe(cluster: Cluster, reporter: Reporter, fresh: bool) -> Facts:
    host, settings, job_id = cluster.host, cluster.settings, f"probe-{secrets.token_hex(8)}"
    order = JobFiles(host).access() if fresh and settings.registry else {}
    record = JobRecord(host=host.name, title=f"Probe {host.name}").model_dump_json()
    job = job_spec(
        settings,
        job_id,
        new_run(),
        probe_image(host),
        order,
        record,
        max_seconds=round(settings.wait_minutes * 60) + START_SECONDS,
        keep_seconds=KEEP_PROBE_SECONDS,
    )
    patience = min(settings.wait_minutes * 60, CHECKUP_PATIENCE_SECONDS if fresh else float("inf"))
    watch = JobWatch(cluster, job_id, reporter, patience)
    cluster.create_job(job)
    try:
        ended = watch.until_end()
    finally:
        cluster.delete_job(job)
    if not ended:
        raise BuildFailed(f"The probe of {host.name} was cancelled.", "Run the same command again.")
    if ended.state != "succeeded":
        raise failure_of(ended, cluster, "\n".join(watch.tail))
    lines = [line.removeprefix(_MARK) for line in watch.tail if line.startswith(_MARK)]
    try:
        found = interpret(Readings.model_validate_json("".join(lines[-1:])))
    except ValidationError:
        raise Blocked(
            f"The log of the probe's pod in {host.name} cannot be read.",
            "Check that `kubectl logs` works for a pod on its nodes.",
        ) from None
    if found.is_jetson:
        raise Blocked(
            f"The nodes of {host.name} are Jetsons, whose JetPack a pod cannot tell.",
            "Add them as hosts over SSH, with `orchestrate targets add`.",
        )
    # The rest describes the probe's image, or a moment that will have passed.
    node = (ended.pod or {}).get("spec", {}).get("nodeName")
    return Facts(**found.model_dump(include=_OF_THE_NODE), hostname=node)
