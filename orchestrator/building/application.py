"""The `application` check: loading an engine in the image that the application runs in."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from orchestrator.building.context import Context
from orchestrator.building.jobs import engine_inputs, job_id, load_spec, mark_collected, run_job
from orchestrator.events import Reporter
from orchestrator.job_format import JobSpec, RunSpec
from orchestrator.platforms.environment import application_environment
from orchestrator.platforms.facts import Environment, Target
from orchestrator.remote.jobs.failures import explain_message
from orchestrator.remote.jobs.job import PYTHON, Job, Launcher
from orchestrator.remote.jobs.queue import JobQueue
from orchestrator.remote.jobs.scripts import parse_reply, read_reply
from orchestrator.remote.runners.docker.runner import DockerRunner, gpu_access
from orchestrator.remote.runners.native import NativeRunner
from orchestrator.text import printable
from orchestrator.values import Check, Record


@dataclass(frozen=True, kw_only=True)
class LoadCheckSpec(JobSpec):
    """The job.json of builders/onboard/load_check.py."""

    task: RunSpec
    container: dict[str, Any] | None


class _LoadResult(Record):
    loader: Literal["python", "trtexec"] | None
    failure: str | None
    is_engine_fault: bool
    not_run: str | None


class _OutsideImageRunner(DockerRunner):
    """Pulls the image, but starts the job natively, since the image may have no Python."""

    def open(self, queue: JobQueue, reporter: Reporter) -> Launcher:
        super().open(queue, reporter)
        return NativeRunner(self.target, self.environment).open(queue, reporter)


def check_application(
    files: Sequence[Path], dla_core: int | None, target: Target, context: Context, scratch: Path
) -> Check:
    """Load an engine, the first of `files`, with the plugins that follow it, in `app_image`.

    A failure that says nothing about the engine, such as a broken Docker, is raised.
    """
    runner = _OutsideImageRunner(target, application_environment(target))
    host, inputs = target.host, engine_inputs(files)
    spec = LoadCheckSpec(
        task=load_spec(runner.environment, list(inputs), dla_core),
        container=application_container(target, runner.environment, context),
    )
    job = Job(
        id=job_id("load", spec, inputs, runner, context),
        title=f"Load an engine in {host.app_image}",
        spec=spec,
        inputs=inputs,
        command=(PYTHON, "-m", "builders.onboard.load_check"),
    )
    done = run_job(job, runner, context.waiting(), scratch, fresh=True)
    mark_collected(job, runner, context)
    if done.failure:
        raise done.failure
    reply = parse_reply(host, (done.folder / "result.json").read_bytes())
    load = read_reply(host, _LoadResult, reply)
    if load.not_run:
        return Check.not_run(printable(load.not_run))
    if load.failure and not load.is_engine_fault:
        raise explain_message(
            f"The engine could not be checked in {host.app_image}: {load.failure}",
            f"Check that image, and run `orchestrate doctor --target {host.name}`.",
        )
    failure = load.failure and printable(load.failure)
    return Check.judged(failure, image=runner.environment.image, loader=load.loader)


def found_bindings(application: Check) -> bool:
    """Whether the image that was checked can run a builder, and so an engine on given inputs."""
    return application.figures.get("loader") == "python"


def application_container(
    target: Target, environment: Environment, context: Context
) -> dict[str, Any] | None:
    """The application's image, if it has one, as builders/onboard/container.py takes it."""
    if not environment.image:
        return None
    access = gpu_access(context.connections.open(target.host), target.facts)
    return {"image": environment.image, **asdict(access)}
