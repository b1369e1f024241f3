"""Where a host's jobs are kept: a machine's work folder, or a pool's namespace."""

from pathlib import Path
from typing import Protocol

from orchestrator.config.hosts import Host
from orchestrator.events import SILENT, Reporter
from orchestrator.remote.jobs.job import Job, JobStatus, Launcher
from orchestrator.remote.jobs.transfer import Bandwidth
from orchestrator.remote.jobs.workdir import Workdir
from orchestrator.remote.transports.connections import Connections


class JobQueue(Protocol):
    """`Workdir` documents each method."""

    def status(self, job_id: str) -> JobStatus: ...

    def submit(
        self, job: Job, launcher: Launcher, reporter: Reporter = SILENT, *, fresh: bool = False
    ) -> JobStatus: ...

    def await_start(self, job_id: str, reporter: Reporter = SILENT) -> None: ...

    def wait(self, job_id: str, reporter: Reporter = SILENT) -> JobStatus: ...

    def collect(self, job_id: str, destination: Path, reporter: Reporter = SILENT) -> None: ...

    def mark_collected(self, job_id: str) -> None: ...

    def cancel(self, job_id: str) -> JobStatus: ...

    def logs(self, job_id: str) -> str: ...

    def list(self) -> list[JobStatus]: ...


def open_queue(host: Host, connections: Connections, limit: Bandwidth | None = None) -> JobQueue:
    if not host.kubernetes:
        return Workdir(connections.open(host), limit)
    from orchestrator.remote.kubernetes.pool import PoolQueue

    return PoolQueue(connections.cluster(host))
