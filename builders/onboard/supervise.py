"""Runs the job in the current folder and records how it ended, under either runner.

The job is alive exactly as long as this process keeps its lock, so its state can be read from the
folder alone, with no process id to go stale and no runner to ask.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import IO

from builders.onboard.disk import Json, locked, read_json, sync_path, try_lock, write_json
from builders.onboard.layout import TERMINATED, JobFolder, boot_id
from builders.onboard.process_name import rename
from builders.onboard.slots import take_slot

POLL_SECONDS = 0.1
SECONDS_TO_STOP = 5
PR_SET_PDEATHSIG = 1
CANNOT_RUN = 127


def supervise(job: JobFolder) -> int:
    with open(job.claim, "a") as claim:
        if not try_lock(claim.fileno()) or job.state() != "prepared":
            return 0
        with locked(job.alive), open(job.log, "ab", buffering=0) as log:
            try:
                code = _run(job, read_json(job.settings), log)
            except OSError as error:
                log.write("{}\n".format(error).encode("utf-8", "replace"))
                code = CANNOT_RUN
            # After a power cut, a job that is recorded as ended must have complete outputs.
            for path in job.outputs():
                sync_path(path)
            write_json(job.exit, {"code": code})
            return code


def _run(job: JobFolder, settings: Json, log: IO[bytes]) -> int:
    # The slot's descriptor stays open until this process ends.
    slots, locks = settings["slots"], settings["locks"]
    if slots and take_slot(locks, slots) is None:
        write_json(job.progress, {"state": "queued", "boot_id": boot_id()})
        while not os.path.exists(job.cancel) and take_slot(locks, slots) is None:
            time.sleep(POLL_SECONDS)
    if os.path.exists(job.cancel):
        return TERMINATED
    write_json(job.progress, {"state": "running", "boot_id": boot_id()})
    command = subprocess.Popen(
        [sys.executable if word == "{python}" else word for word in settings["command"]],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        env=dict(os.environ, ORCHESTRATE_CACHE=settings["cache"], PYTHONUNBUFFERED="1"),
        start_new_session=True,
        preexec_fn=_die_with_supervisor if sys.platform == "linux" else None,
    )
    try:
        while not os.path.exists(job.cancel):
            with suppress(subprocess.TimeoutExpired):
                code = command.wait(POLL_SECONDS)
                return code if code >= 0 else 128 - code
        return TERMINATED
    finally:
        if command.returncode is None:
            _stop(command)


def _die_with_supervisor() -> None:
    """Keep a job that is recorded as lost from going on using the GPU without a slot."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _stop(command: "subprocess.Popen[bytes]") -> None:
    for request in (signal.SIGTERM, signal.SIGKILL):
        # macOS says PermissionError of a group that has only zombies left.
        with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
            os.killpg(command.pid, request)
            command.wait(SECONDS_TO_STOP)


if __name__ == "__main__":
    rename("job-supervisor")
    # As a container's first process it would otherwise ignore `docker stop`.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(TERMINATED))
    sys.exit(supervise(JobFolder(os.getcwd())))
