"""The load check: whether an engine loads where the application runs, and whose fault it is if not.

A rollout step calls `run`. A build and `engines verify` start this module as a job.
"""

import os
import re
import signal
import sys
from typing import List, NamedTuple, Optional

from builders.onboard import command, container, disk, trtexec
from builders.onboard.disk import Json
from builders.onboard.layout import TERMINATED, announce

LOAD_SECONDS = 600
# SIGILL, TRAP, ABRT, BUS, FPE and SEGV. A container's first process ignores its own SIGABRT, so on
# ARM its abort() ends in SIGTRAP.
CRASHES = {128 + number for number in (4, 5, 6, 7, 8, 11)}
MAX_MESSAGE_CHARACTERS = 2 * command.SHOWN_CHARACTERS

_NO_BINDINGS = 3
# It only looks for the modules. One that is there and cannot be imported is a fault to report.
_FIND_BINDINGS = (
    "import sys; from importlib.util import find_spec; "
    "sys.exit(0 if sys.version_info >= (3, 6) and all(map(find_spec, sys.argv[1:])) else {})"
).format(_NO_BINDINGS)


class Load(NamedTuple):
    loader: Optional[str]  # `python` or `trtexec`.
    failure: Optional[str] = None
    is_engine_fault: bool = False
    not_run: Optional[str] = None  # Why, if there is no loader.


def is_engine_fault(error: Optional[Json], exit_code: Optional[int]) -> bool:
    """Whether a failed check says something about the engine, and not about the machine.

    A missing TensorRT, a failed `docker run` and a kill for lack of memory say nothing.
    """
    return bool(error["stage"] != "starting") if error else exit_code in CRASHES


def judge(request: Json) -> Json:
    """Give the verdict to a host that has run a builder's `run` task as a job."""
    return {"is_engine_fault": is_engine_fault(request["error"], request["exit_code"])}


def run(job: str, release: str, spec: Json, image: Optional[Json]) -> Load:
    """Load an engine of the folder `release`, working in the new folder `job`."""
    os.makedirs(os.path.join(job, "out"))
    for package in ("builders", "orchestrate_runtime"):
        os.symlink("../" + package, os.path.join(job, package))
    os.symlink(release, os.path.join(job, "in"))
    disk.write_json(os.path.join(job, "job.json"), spec)
    if not image:
        return _by_python(job, command.run([sys.executable, "-m", "builders"], job, LOAD_SECONDS))
    return _in_image(job, release, spec, image)


def _in_image(job: str, release: str, spec: Json, image: Json) -> Load:
    def start(argv: List[str], **variables: str) -> command.CommandResult:
        place = dict(image, variables=dict(image["variables"], **variables))
        return container.run(place, argv, job, LOAD_SECONDS, os.path.dirname(job), release)

    is_rtx = spec["generation"] == "rtx"
    search = start(["python3", "-c", _FIND_BINDINGS, "numpy", "tensorrt" + "_rtx" * is_rtx])
    if not search.failure:
        return _by_python(job, start(["python3", "-m", "builders"]))
    if search.code != _NO_BINDINGS and not _is_missing("python3", search):
        return Load("python", "the load test " + search.failure)
    for program in () if is_rtx else trtexec.PROGRAMS:  # trtexec cannot read TensorRT-RTX's plans.
        ending = start([program, *trtexec.arguments(spec, job)], **trtexec.variables(spec))
        if not _is_missing(program, ending):
            return _by_trtexec(spec, ending)
    return _without_loader(job, spec, image)


def _is_missing(program: str, ending: command.CommandResult) -> bool:
    """Docker's status alone would be the same for a missing library, or a missing runtime."""
    said = re.search(r'exec: \\*"{}\\*"'.format(re.escape(program)), ending.output)
    return bool(ending.failure and said)


def _by_python(job: str, ending: command.CommandResult) -> Load:
    result = disk.read_json(os.path.join(job, "out", "result.json")) or {}
    if result.get("error"):
        message = str(result["error"]["message"])[:MAX_MESSAGE_CHARACTERS]
    elif ending.failure or not result.get("loaded"):
        message = "the load test {}".format(ending.failure or "left no result")
    else:
        return Load("python")
    return Load("python", message, _is_to_blame(result.get("error"), ending))


def _by_trtexec(spec: Json, ending: command.CommandResult) -> Load:
    message = trtexec.failure(spec, ending)
    if not message:
        return Load("trtexec")
    has_crashed = _is_to_blame(None, ending) and not trtexec.has_no_gpu(ending)
    is_to_blame = trtexec.has_refused(ending) or has_crashed
    return Load("trtexec", message[:MAX_MESSAGE_CHARACTERS], is_to_blame)


def _without_loader(job: str, spec: Json, image: Json) -> Load:
    """A release's manifest still tells an engine from before an upgrade, which would not load."""
    manifest = disk.read_json(os.path.join(job, spec["engine"] + ".json"))
    built, wanted = manifest["build"]["tensorrt"] if manifest else "", spec["tensorrt"]
    if any(a != b for a, b in zip(re.findall(r"\d+", built), wanted.split("."))):
        return Load(None, "it is for TensorRT {}, not {}".format(built, wanted), True)
    lacks = "has no Python with numpy and TensorRT's bindings, and no trtexec to load it with"
    return Load(None, not_run="{} {}".format(image["image"], lacks))


def _is_to_blame(error: Optional[Json], ending: command.CommandResult) -> bool:
    has_hung = ending.code is None  # As the application would, with this engine.
    return has_hung or is_engine_fault(error, ending.code)


def main() -> None:
    # Otherwise a cancelled job would leave its container behind.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(TERMINATED))
    announce("loading")
    spec = disk.read_json("job.json")
    load = run(os.path.abspath("load"), os.path.abspath("in"), spec["task"], spec["container"])
    os.makedirs("out", exist_ok=True)
    disk.write_json(os.path.join("out", "result.json"), load._asdict())


if __name__ == "__main__":
    main()
