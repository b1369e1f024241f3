"""Small jobs, and ways to watch them."""

import time

from orchestrator.events import Reporter
from orchestrator.remote.jobs.job import Job
from orchestrator.remote.runners.native import NativeLauncher

IMPATIENT = {"ServerAliveInterval": 1, "ServerAliveCountMax": 1, "ConnectTimeout": 2}
"""Lines of ssh_config under which a dead link shows within seconds."""


def shell_job(script, job_id="job", **fields):
    return Job(id=job_id, title=f"the {job_id}", command=("sh", "-c", script), **fields)


def until_exists(path):
    """Shell code that waits for a file, though not for ever if a test fails first."""
    return f"for i in $(seq 3000); do [ -e '{path}' ] && break; sleep 0.02; done"


def start(workspace, job, **options):
    return workspace.submit(job, NativeLauncher(workspace.transport), **options)


def run_job(workspace, job, **options):
    start(workspace, job, **options)
    return workspace.wait(job.id)


def eventually(condition, seconds=60):
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.02)
    return value


class Recorder:
    def __init__(self):
        self.events = []
        self.reporter = Reporter(self.events.append)

    def texts(self, kind):
        return [event.text for event in self.events if event.kind == kind]
