"""Running one builder job on a target, and reading what it left."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.building.builder_result import BuilderResult, read_result
from orchestrator.building.context import Context
from orchestrator.errors import BuildFailed, OrchestrateError
from orchestrator.platforms.facts import Environment, Target
from orchestrator.platforms.hardware import check_resources
from orchestrator.remote.jobs.failures import explain
from orchestrator.remote.jobs.job import Job
from orchestrator.remote.jobs.scripts import bad_reply
from orchestrator.remote.jobs.workspace import Workspace
from orchestrator.remote.runners.base import image_of, open_runner, pending_image_job
from orchestrator.store.manifest import ImageRecord


class Detached(Exception):
    """The job is under way, and the user asked not to wait for it."""


@dataclass(frozen=True)
class JobResult:
    folder: Path
    """The job's `out/`, downloaded."""
    result: BuilderResult
    image: ImageRecord | None
    failure: BuildFailed | None
    exit_code: int | None


def run_job(
    job: Job,
    target: Target,
    environment: Environment,
    context: Context,
    scratch: Path,
    meanwhile: Callable[[], object] = lambda: None,
    *,
    fresh: bool = False,
) -> JobResult:
    """Start the job or attach to it, do `meanwhile` on the host, and collect it.

    One that has succeeded and was never collected is not run again, unless `fresh`.
    """
    host, reporter = target.host, context.reporter
    workspace = Workspace(context.connections.open(host), context.bandwidth)
    before = workspace.status(job.id)
    fresh = fresh or before.collected
    image_job = pending_image_job(environment, target)
    # Work that is under way has already taken its share of the disk and memory.
    under_way = before.is_active or (image_job and workspace.status(image_job).is_active)
    if not under_way and (fresh or before.state != "succeeded"):
        input_bytes = sum(path.stat().st_size for path in job.inputs.values())
        check_resources(target, environment, input_bytes)
    where = host.name if host.name in context.config.hosts else host.ssh or host.name
    if image_job:
        context.running[image_job] = where
    runner = open_runner(environment, target, workspace, reporter)
    if image_job:
        context.running.pop(image_job, None)
    reporter.stage(f"submitting to {host.name}")
    status = workspace.submit(job, runner, reporter, fresh=fresh)
    context.running[job.id] = where
    if context.detach and status.state != "succeeded":
        raise Detached(f"job {job.id} on {host.name}")
    meanwhile()
    status = workspace.wait(job.id, reporter)
    context.running.pop(job.id, None)

    reporter.stage("collecting")
    folder = scratch / job.id
    workspace.collect(job.id, folder, reporter)
    result, failure = read_result(folder), None
    error = result.error if isinstance(result, BuilderResult) else None
    if error or status.state != "succeeded":
        failure = explain(status, runner, error.message if error else None)
    if isinstance(result, str):
        failure = failure or bad_reply(host, result)
        result = BuilderResult()
    runner.discard(job.id)
    image = image_of(runner)
    record = ImageRecord.model_validate(image, from_attributes=True) if image else None
    return JobResult(folder, result, record, failure, status.exit_code)


def release(job: Job, target: Target, context: Context) -> None:
    """Let the target forget a job. Until then, a rerun collects it and does not build again."""
    with suppress(OrchestrateError):  # Losing the link now takes nothing from the result.
        Workspace(context.connections.open(target.host)).remove(job.id)
