"""Starts a job's supervisor on the host itself, detached so that it outlives the SSH session."""

import os
import subprocess
import time
from typing import Dict

from builders.onboard.disk import Json
from builders.onboard.layout import JobFolder

SECONDS_TO_START = 20


def main(request: Json) -> Json:
    job = JobFolder(request["folder"])
    try:
        with open(job.log, "ab") as log:
            supervisor = subprocess.Popen(
                request["argv"],
                cwd=job.path,
                env=dict(_environment(), **request["secrets"]),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
    except (FileNotFoundError, PermissionError) as error:
        return {"error": str(error)}
    give_up = time.monotonic() + SECONDS_TO_START
    while supervisor.poll() is None and job.state() == "prepared" and time.monotonic() < give_up:
        time.sleep(0.01)
    if supervisor.returncode and job.state() == "prepared":
        return {"error": job.log_tail(2000)}
    return {"error": None}


def _environment() -> Dict[str, str]:
    # Python 3.6 is ASCII-only without a locale, and a session over SSH often has none.
    environment = dict(os.environ, LC_ALL="C.UTF-8")
    environment.pop("PYTHONSAFEPATH", None)  # It would hide the job's own builders/.
    if os.uname().machine == "aarch64":
        # The OpenBLAS in numpy 1.19.5 dies of an illegal instruction while it detects the CPU.
        environment.setdefault("OPENBLAS_CORETYPE", "ARMV8")
    return environment
