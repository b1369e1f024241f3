"""Models that TensorRT's own Caffe and UFF parsers read."""

from pathlib import Path

from orchestrator.building.context import Context, one_target
from orchestrator.building.conversion import ConvertedModel
from orchestrator.building.jobs import release, run_job
from orchestrator.formats.base import NativeSource
from orchestrator.planning import Plan
from orchestrator.platforms.environment import uff_environment
from orchestrator.platforms.facts import Target
from orchestrator.remote.jobs.job import Job
from orchestrator.values import digest_of

UFF_FILE = "model.uff"


def native_source(plan: Plan, context: Context, scratch: Path) -> ConvertedModel:
    native = plan.model.native_source(plan.route, scratch)
    files = native.files
    if native.uff_job:
        files = {UFF_FILE: _make_uff(native, plan, context, scratch)}
    return ConvertedModel({"source": native.source}, files, native.outputs)


def uff_target(plan: Plan, context: Context) -> Target:
    """A UFF file is portable, so it is made on `--via`, else an x86 target, else this machine."""
    if not plan.options.via and plan.target.facts.architecture == "x86_64":
        return plan.target
    return one_target(plan.options.via or "local", "--via", context)


def _make_uff(native: NativeSource, plan: Plan, context: Context, scratch: Path) -> Path:
    target = uff_target(plan, context)
    environment = uff_environment(target)
    digests = {name: context.store.digests.of(path) for name, path in native.files.items()}
    job = Job(
        id=f"uff-{digest_of([native.uff_job, digests, environment.image])[:16]}",
        title=f"UFF for {plan.model.name}",
        spec=native.uff_job or {},
        inputs=native.files,
        needs_slot=False,
    )
    finished = run_job(job, target, environment, context.waiting(), scratch)
    release(job, target, context)
    if finished.failure:
        raise finished.failure
    return finished.folder / UFF_FILE
