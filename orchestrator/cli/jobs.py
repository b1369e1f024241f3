"""`orchestrate jobs`: the detached work on targets."""

from __future__ import annotations

import shlex
import time
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli import flags
from orchestrator.cli.common import command, subcommands
from orchestrator.cli.console import Console, table
from orchestrator.errors import BuildFailed, OrchestrateError

if TYPE_CHECKING:
    from orchestrator.remote.jobs.listing import FoundJob, JobListing
    from orchestrator.remote.jobs.queue import JobQueue

app = subcommands("List, follow and cancel the jobs on targets.")

JobId = Annotated[str, typer.Argument(metavar="JOB", help="The job's id, or its start.")]


@app.command("list")
@command
def list_(
    console: Console,
    target: flags.Targets = None,
    everything: Annotated[bool, typer.Option("--all", help="Include collected jobs.")] = False,
) -> int:
    """List the jobs that are under way, or have ended and not been collected.

    Every `jobs` command looks on this machine and on every host, unless --target is given.

    \b
    Examples:
      orchestrate jobs list
      orchestrate jobs list --target gates --all --json
    """
    found = _list_jobs(console, target)
    jobs = [job for job in found.jobs if everything or not job.status.collected]
    rows = [_row(job) for job in jobs]
    failures = [{"host": name, "reason": str(error)} for name, error in found.failures.items()]
    for name, error in found.failures.items():
        console.reporter.about(name).warn(error.cause)
    console.show(
        {"jobs": [job.to_json() for job in jobs], "unavailable": failures},
        table(("job", "host", "state", "created", "title"), rows) if rows else "No jobs.",
    )
    return max((error.exit_code for error in found.failures.values()), default=0)


@app.command()
@command
def logs(console: Console, job_id: JobId, target: flags.Targets = None) -> None:
    """Print what a job has written so far. `jobs wait --verbose` follows it.

    \b
    Examples:
      orchestrate jobs logs 3fa9
    """
    job, queue = _find(console, job_id, target)
    log = queue.logs(job.status.id)
    console.show({"job": job.to_json(), "log": log}, log.splitlines())


@app.command()
@command
def wait(console: Console, job_id: JobId, target: flags.Targets = None) -> None:
    """Follow a job to its end, and say how to collect it.

    \b
    Examples:
      orchestrate jobs wait 3fa9 --target gate-1 --verbose
    """
    from orchestrator.remote.jobs.failures import explain

    job, queue = _find(console, job_id, target)
    reporter = console.reporter.about(job.status.title or job.status.id)
    try:
        job = replace(job, status=queue.wait(job.status.id, reporter))
    except KeyboardInterrupt:
        where = job.host.name if job.host.name in console.config.hosts else job.host.ssh or "local"
        stop = shlex.join(["orchestrate", "jobs", "cancel", job.status.id, "--target", where])
        raise KeyboardInterrupt(f"The job goes on. To stop it: {stop}") from None
    if job.status.state != "succeeded":
        from orchestrator.remote.runners.docker.launcher import Containers

        console.on_failure = {"job": job.to_json()}
        containers = None if job.host.kubernetes else Containers(console.workdir(job.host))
        raise explain(job.status, containers)
    lines = [f"Job {job.status.id} on {job.host.name} succeeded."]
    lines += [f"Collect it with: {job.collect_with}"] if job.collect_with else []
    console.show({"job": job.to_json()}, lines)


@app.command()
@command
def cancel(console: Console, job_id: JobId, target: flags.Targets = None) -> None:
    """Stop a job that is queued or running.

    \b
    Examples:
      orchestrate jobs cancel 3fa9
    """
    from orchestrator.remote.runners.docker.launcher import discard_container

    job, queue = _find(console, job_id, target)
    job = replace(job, status=queue.cancel(job.status.id))
    name = f"Job {job.status.id} on {job.host.name}"
    if job.status.is_active:
        raise BuildFailed(
            f"{name} was told to stop, but has not yet.",
            "It may be stuck in the GPU's driver; if it stays so, restart the device.",
        )
    if job.status.cancelled and not job.host.kubernetes:
        with suppress(OrchestrateError):  # The job has stopped, whatever Docker now says.
            discard_container(console.workdir(job.host), job.status.id)
    outcome = "is cancelled" if job.status.cancelled else f"had already ended: {job.status.state}"
    console.show({"job": job.to_json()}, f"{name} {outcome}.")


def _list_jobs(console: Console, targets: list[str] | None) -> JobListing:
    from orchestrator.config.load import LOCAL
    from orchestrator.remote.jobs.listing import list_jobs
    from orchestrator.remote.targets import hosts_named

    config = console.config
    return list_jobs(hosts_named(targets or [LOCAL, *config.hosts], config), console.connections)


def _find(console: Console, prefix: str, targets: list[str] | None) -> tuple[FoundJob, JobQueue]:
    from orchestrator.remote.jobs.queue import open_queue

    job = _list_jobs(console, targets).only(prefix)
    return job, open_queue(job.host, console.connections)


def _row(job: FoundJob) -> tuple[object, ...]:
    status, created = job.status, None
    state: str = "collected" if status.collected and status.state == "succeeded" else status.state
    if status.cancelled:
        state = "cancelled"
    if status.created is not None:
        created = time.strftime("%Y-%m-%d %H:%M", time.localtime(status.created))
    return status.id, job.host.name, state, created, status.title
