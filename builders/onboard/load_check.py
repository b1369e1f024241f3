"""The load check: a builder's `run` task on an engine, and whose fault it is if that fails.

A build, `engines verify` and a rollout all take the verdict from `is_engine_fault`.
"""

import os
import sys
from typing import NamedTuple, Optional

from builders.onboard import command, container, disk
from builders.onboard.disk import Json

LOAD_SECONDS = 600
# SIGILL, TRAP, ABRT, BUS, FPE and SEGV. A container's first process ignores its own SIGABRT, so on
# ARM its abort() ends in SIGTRAP.
CRASHES = {128 + number for number in (4, 5, 6, 7, 8, 11)}


class LoadFailure(NamedTuple):
    message: str
    is_engine_fault: bool


def is_engine_fault(error: Optional[Json], exit_code: Optional[int]) -> bool:
    """Whether a failed check says something about the engine, and not about the machine.

    A missing TensorRT, a failed `docker run` and a kill for lack of memory say nothing.
    """
    return bool(error["stage"] != "starting") if error else exit_code in CRASHES


def judge(request: Json) -> Json:
    """Give the verdict to a host that has run the check as a job."""
    return {"is_engine_fault": is_engine_fault(request["error"], request["exit_code"])}


def run(job: str, release: str, spec: Json, image: Optional[Json]) -> Optional[LoadFailure]:
    """Check an engine of `release` for a rollout step, in the new folder `job`."""
    os.makedirs(os.path.join(job, "out"))
    os.symlink("../builders", os.path.join(job, "builders"))
    os.symlink(release, os.path.join(job, "in"))
    disk.write_json(os.path.join(job, "job.json"), spec)
    if image:
        argv = ["python3", "-m", "builders"]
        ending = container.run(image, argv, job, LOAD_SECONDS, os.path.dirname(job), release)
    else:
        ending = command.run([sys.executable, "-m", "builders"], job, LOAD_SECONDS)
    result = disk.read_json(os.path.join(job, "out", "result.json")) or {}
    if result.get("error"):
        message = str(result["error"]["message"])[: 2 * command.SHOWN_CHARACTERS]
    elif ending.failure or not result.get("loaded"):
        message = "the load test {}".format(ending.failure or "left no result")
    else:
        return None
    has_hung = ending.code is None  # As the application would, with this engine.
    return LoadFailure(message, has_hung or is_engine_fault(result.get("error"), ending.code))
