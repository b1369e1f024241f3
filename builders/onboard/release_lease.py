"""A lease that keeps an application stopped only while a client or a build needs that."""

import os
import select
import sys
import time

from builders.onboard import disk
from builders.onboard.disk import Json
from builders.onboard.heartbeat import heartbeat
from builders.onboard.layout import ACTIVE, JobFolder, WorkFolder

LEASE, STOPPED = "lease", "stopped"
SECONDS_OF_SILENCE = 60
POLL_SECONDS = 0.1


def keep_alive(request: Json) -> Json:
    """Keep the lease for as long as the client keeps sending."""
    with disk.locked(os.path.join(request["folder"], LEASE)):
        while select.select([sys.stdin], [], [], SECONDS_OF_SILENCE)[0] and os.read(0, 4096):
            pass
    return {}


def await_stop(request: Json) -> Json:
    """Wait until the job has stopped the application, or has ended."""
    job = JobFolder(request["folder"])
    with heartbeat():
        while job.state() in ACTIVE:
            if os.path.exists(os.path.join(job.path, STOPPED)):
                return {"stopped": True}
            time.sleep(POLL_SECONDS)
    return {"stopped": False}


def await_client() -> bool:
    """In the job: wait for a client to take the lease, and return whether one did."""
    give_up = time.monotonic() + SECONDS_OF_SILENCE
    while not disk.is_locked(LEASE) and time.monotonic() < give_up:
        time.sleep(POLL_SECONDS)
    return disk.is_locked(LEASE)


def await_builds() -> None:
    """In the job: wait for the client, and for any build that it leaves behind."""
    disk.touch(STOPPED)
    work = WorkFolder(os.path.abspath(os.path.join(os.pardir, os.pardir)))
    while disk.is_locked(LEASE) or any(map(_uses_gpu, work.all_jobs())):
        time.sleep(5 * POLL_SECONDS)


def _uses_gpu(job: JobFolder) -> bool:
    return job.state() in ACTIVE and bool((disk.read_json(job.settings) or {}).get("slots"))
