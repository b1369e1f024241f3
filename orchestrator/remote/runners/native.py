"""The runner that needs nothing on the target but Python."""

import sys

from orchestrator.events import Reporter
from orchestrator.remote.jobs.failures import explain_message
from orchestrator.remote.jobs.job import Job, JobStatus, Launcher, supervisor_argv
from orchestrator.remote.jobs.queue import JobQueue
from orchestrator.remote.jobs.scripts import call_script
from orchestrator.remote.jobs.workdir import Workdir
from orchestrator.remote.runners.base import Runner
from orchestrator.remote.transports.base import Transport, reconnecting


class NativeRunner(Runner):
    def open(self, queue: JobQueue, reporter: Reporter) -> Launcher:
        assert isinstance(queue, Workdir)
        return NativeLauncher(queue.transport)


class NativeLauncher:
    image = None

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def start(self, job: Job, folder: str) -> None:
        host = self._transport.host
        python = host.python or (sys.executable if host.is_local else "python3")
        request = {"folder": folder, "argv": supervisor_argv(python), "secrets": job.secrets}
        reply = reconnecting(lambda: call_script(self._transport, "start", request))
        if (error := reply.get("error")) is not None:
            raise explain_message(
                f"{python} could not start the job on {host.name}: {error}",
                "Set the host's `python` to an interpreter of version 3.6 or later.",
            )

    def diagnose(self, status: JobStatus) -> str | None:
        """The supervisor has already recorded all that is known."""
        return None

    def discard(self, job_id: str) -> None:
        """A native job has nothing outside its folder."""
