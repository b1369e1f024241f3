"""Finding jobs across hosts, some of which may be off."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.config.hosts import Host
from orchestrator.errors import InputError, OrchestrateError
from orchestrator.remote.fanout import map_by_host
from orchestrator.remote.jobs.job import JobStatus
from orchestrator.remote.jobs.queue import open_queue
from orchestrator.remote.transports.connections import Connections


@dataclass(frozen=True)
class FoundJob:
    host: Host
    status: JobStatus

    def to_json(self) -> dict[str, Any]:
        return {
            "host": self.host.name,
            **self.status.model_dump(exclude={"ticket", "log_tail"}),
            "collect_with": self.collect_with,
        }

    @property
    def collect_with(self) -> str | None:
        command = self.status.ticket.get("collect_with")
        return command if isinstance(command, str) else None


@dataclass(frozen=True)
class JobListing:
    jobs: list[FoundJob]
    failures: dict[str, OrchestrateError]
    """For each host that could not be asked, why."""

    def only(self, prefix: str) -> FoundJob:
        """The one job whose id is `prefix`, or else starts with it."""
        found = [job for job in self.jobs if job.status.id == prefix] or [
            job for job in self.jobs if prefix and job.status.id.startswith(prefix)
        ]
        if len(found) == 1:
            return found[0]
        if found:
            some = ", ".join(f"{job.status.id} on {job.host.name}" for job in found[:5])
            raise InputError(
                f"{prefix!r} could be any of {len(found)} jobs: {some}.",
                "Give more of the id, or the host with --target.",
            )
        if self.failures:
            name, error = next(iter(self.failures.items()))
            raise type(error)(f"Job {prefix!r} may be on {name}. {error.cause}", error.remedy)
        raise InputError(
            f"There is no job {prefix!r}.",
            "See `orchestrate jobs list --all`. A host that is not in orchestrate.toml "
            "needs --target.",
        )


def list_jobs(hosts: Sequence[Host], connections: Connections) -> JobListing:
    def ask(host: Host) -> list[JobStatus] | OrchestrateError:
        try:
            jobs = open_queue(host, connections).list()
        except OrchestrateError as error:
            return error
        if not (jobs or host.kubernetes):
            connections.open(host).close()
        return jobs

    answers = map_by_host(ask, hosts, lambda host: host.name)
    result = JobListing([], {})
    for host, answer in zip(hosts, answers, strict=True):
        if isinstance(answer, OrchestrateError):
            result.failures[host.name] = answer
        else:
            result.jobs.extend(FoundJob(host, status) for status in answer)
    return result
