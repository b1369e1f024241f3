"""The native route: a model's files for TensorRT's own Caffe or UFF parser."""

from pathlib import Path

from orchestrator.building.context import Context, one_target
from orchestrator.building.conversion import ConvertedModel
from orchestrator.building.jobs import mark_collected, run_job
from orchestrator.job_format import UffSpec
from orchestrator.planning.plan import Plan
from orchestrator.platforms.environment import uff_environment
from orchestrator.platforms.facts import Target
from orchestrator.remote.jobs.job import Job
from orchestrator.remote.runners import runner_for
from orchestrator.values import digest_of

UFF_FILE = "model.uff"


def convert_natively(plan: Plan, context: Context, scratch: Path) -> ConvertedModel:
    native = plan.model.native_source(plan.route, scratch)
    files = native.files
    if native.uff_job:
        files = {UFF_FILE: _make_uff(native.uff_job, files, plan, context, scratch)}
    return ConvertedModel(native.source, files, outputs=native.outputs)


def uff_target(plan: Plan, context: Context) -> Target:
    """A UFF file is portable, so it is made on `--via`, else an x86 target, else this machine."""
    if not plan.options.via and plan.target.facts.architecture == "x86_64":
        return plan.target
    return one_target(plan.options.via or "local", "--via", context)


def _make_uff(
    spec: UffSpec, files: dict[str, Path], plan: Plan, context: Context, scratch: Path
) -> Path:
    target = uff_target(plan, context)
    runner = runner_for(target, uff_environment(target))
    digests = {name: context.store.digests.of(path) for name, path in files.items()}
    job_id = f"uff-{digest_of([spec.to_json(), digests, runner.environment.image])[:16]}"
    job = Job(job_id, f"UFF for {plan.model.name}", spec, files, needs_slot=False)
    done = run_job(job, runner, context.waiting(), scratch)
    mark_collected(job, runner, context)
    if done.failure:
        raise done.failure
    return done.folder / UFF_FILE
