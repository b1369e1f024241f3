"""Running one builder job on a target and collecting it, and the job that loads an engine."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.building.context import Context, Detached
from orchestrator.errors import BuildFailed, OrchestrateError
from orchestrator.images.recipe import ImageFacts
from orchestrator.job_format import BuilderResult, JobSpec, RunSpec, read_result
from orchestrator.platforms.facts import Environment
from orchestrator.platforms.hardware import check_resources
from orchestrator.remote.jobs.failures import explain
from orchestrator.remote.jobs.job import Job, JobStatus
from orchestrator.remote.jobs.queue import open_queue
from orchestrator.remote.jobs.scripts import bad_reply, call_script
from orchestrator.remote.runners.base import Runner
from orchestrator.remote.transports.base import reconnecting
from orchestrator.values import digest_of


@dataclass(frozen=True)
class JobResult:
    folder: Path
    """The job's `out/`, downloaded."""
    result: BuilderResult
    image: ImageFacts | None
    failure: BuildFailed | None
    status: JobStatus

    @property
    def load_failure(self) -> str | None:
        if self.result.loaded:
            return None
        return self.failure.cause if self.failure else "the builder did not load it"


def run_job(
    job: Job,
    runner: Runner,
    context: Context,
    scratch: Path,
    meanwhile: Callable[[], object] = lambda: None,
    *,
    fresh: bool = False,
) -> JobResult:
    """Start the job or attach to it, do `meanwhile` on the host, and collect it.

    A job that succeeded and was never collected is not run again, unless `fresh` is set.
    """
    host, reporter = runner.target.host, context.reporter
    queue = open_queue(host, context.connections, context.bandwidth)
    before = queue.status(job.id)
    fresh = fresh or before.collected
    setup_job = runner.setup_job
    # Work that is under way has already taken its share of the disk and memory.
    under_way = before.is_active or (setup_job and queue.status(setup_job).is_active)
    if not under_way and (fresh or before.state != "succeeded"):
        input_bytes = sum(path.stat().st_size for path in job.inputs.values())
        check_resources(runner.target, runner.environment, input_bytes)
    where = host.name if host.name in context.config.hosts else host.ssh or host.name
    if setup_job:
        context.running[setup_job] = where
    launcher = runner.open(queue, reporter)
    if setup_job:
        context.running.pop(setup_job, None)
    reporter.stage(f"submitting to {host.name}")
    status = queue.submit(job, launcher, reporter, fresh=fresh)
    context.running[job.id] = where
    if context.detach and status.state != "succeeded":
        queue.await_start(job.id, reporter)
        raise Detached(f"job {job.id} on {host.name}")
    meanwhile()
    status = queue.wait(job.id, reporter)
    context.running.pop(job.id, None)

    reporter.stage("collecting")
    folder = scratch / job.id
    queue.collect(job.id, folder, reporter)
    result, failure = read_result(folder), None
    error = result.error if isinstance(result, BuilderResult) else None
    if error or status.state != "succeeded":
        failure = explain(status, launcher, error.message if error else None)
    if isinstance(result, str):
        failure = failure or bad_reply(host, result)
        result = BuilderResult()
    launcher.discard(job.id)
    return JobResult(folder, result, launcher.image, failure, status)


def mark_collected(job: Job, runner: Runner, context: Context) -> None:
    """Let the target prune a job. Until then, a rerun collects it and does not build again."""
    with suppress(OrchestrateError):  # Losing the link now takes nothing from the result.
        open_queue(runner.target.host, context.connections).mark_collected(job.id)


def job_id(
    kind: str, spec: JobSpec, inputs: Mapping[str, Path], runner: Runner, context: Context
) -> str:
    digests = {name: context.store.digests.of(path) for name, path in inputs.items()}
    return f"{kind}-{digest_of([spec.to_json(), digests, runner.environment.image])[:16]}"


def engine_inputs(files: Sequence[Path]) -> dict[str, Path]:
    """A job's inputs: an engine, which is the first of `files`, and the rest by their own names."""
    return {"engine": files[0], **{path.name: path for path in files[1:]}}


def load_spec(
    environment: Environment,
    files: Sequence[str],
    dla_core: int | None,
    feeds: Sequence[str] = (),
) -> RunSpec:
    """The load check's job. `files` are the engine and then its plugins, by name under `in/`."""
    engine, *libraries = (f"in/{name}" for name in files)
    return RunSpec(
        generation=environment.generation,
        tensorrt=environment.tensorrt,
        engine=engine,
        libraries=libraries,
        dla=None if dla_core is None else {"core": dla_core, "strict": False},
        feeds=[f"in/{name}" for name in feeds],
    )


def run_engine(
    files: Sequence[Path],
    dla_core: int | None,
    feeds: Sequence[Path],
    runner: Runner,
    context: Context,
    scratch: Path,
    *,
    time_layers: bool = False,
) -> JobResult:
    """Load an engine, the first of `files`, with the plugins that follow it, and run any feeds.

    A failure that says nothing about the engine, such as a missing TensorRT, is raised.
    """
    inputs = engine_inputs([*files, *feeds])
    names = list(inputs)
    spec = load_spec(runner.environment, names[: len(files)], dla_core, names[len(files) :])
    spec = replace(spec, time_layers=time_layers)
    job = Job(job_id("run", spec, inputs, runner, context), "Load an engine", spec, inputs)
    done = run_job(job, runner, context.waiting(), scratch, fresh=True)
    try:
        if done.failure and not _is_engine_fault(done, runner, context):
            raise done.failure
    finally:
        mark_collected(job, runner, context)
    return done


def _is_engine_fault(done: JobResult, runner: Runner, context: Context) -> bool:
    """The device's script decides, since a rollout must apply the same rule with no host."""
    host = runner.target.host
    transport = context.connections.open(context.config.local_host if host.kubernetes else host)
    error = done.result.error and {"stage": done.result.error.stage}
    request = {"error": error, "exit_code": done.status.exit_code}
    reply = reconnecting(lambda: call_script(transport, "load_check.judge", request))
    return reply.get("is_engine_fault") is True
