"""Running the scripts of `builders/onboard/` on a target that has nothing of ours installed.

A script is a module with `main(request) -> dict`. It travels on standard input with the siblings
that it imports, and may read a payload that follows it there.
"""

import errno
import json
import re
import sys
from collections.abc import Iterable
from functools import cache
from itertools import chain
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from orchestrator.config.hosts import Host
from orchestrator.errors import Blocked, BuildFailed, OrchestrateError
from orchestrator.locations import bundled
from orchestrator.remote.transports.base import (
    DEFAULT_DEADLINE,
    Completed,
    ScriptKilled,
    Sink,
    Transport,
)
from orchestrator.text import printable

# One line with no quotes or backslashes, which every kind of login shell passes on unchanged.
_BOOTSTRAP = (
    "import sys; sys.path = list(filter(None, sys.path)); import json; "
    "launcher, script = json.loads(sys.stdin.buffer.readline().decode()); "
    "exec(launcher); launch(**script)"
)
_SIBLING_IMPORT = re.compile(r"^from builders\.onboard(?:\.(\w+) import| import ([\w, ]+))", re.M)
_NOT_RUNNABLE = (126, 127)
_FIRST_SIGNAL_STATUS = 129

Reply = TypeVar("Reply", bound=BaseModel)


def call_script(
    transport: Transport,
    name: str,
    request: dict[str, Any],
    *,
    payload: Iterable[bytes] = (),
    deadline: float = DEFAULT_DEADLINE,
) -> dict[str, Any]:
    """Call `main(request)` on the target for its reply. `name` may also be `module.function`."""
    done = run_script(transport, name, request, payload=payload, deadline=deadline)
    return parse_reply(transport.host, done.stdout.rstrip().rpartition(b"\n")[2])


def run_script(
    transport: Transport,
    name: str,
    request: dict[str, Any],
    *,
    payload: Iterable[bytes] = (),
    sink: Sink | None = None,
    deadline: float = DEFAULT_DEADLINE,
) -> Completed:
    """Run a script to its end, streaming its output to `sink` if there is one."""
    host = transport.host
    python = sys.executable if host.is_local else host.python or "python3"
    module, _, function = name.partition(".")
    script = {
        "sources": list(_with_siblings(module).items()),
        "function": function or "main",
        "request": request,
    }
    header = json.dumps([_source("launcher"), script]).encode() + b"\n"
    done = transport.run(
        [python, "-c", _BOOTSTRAP], stdin=chain([header], payload), sink=sink, deadline=deadline
    )
    if done.status in _NOT_RUNNABLE:
        raise Blocked(
            f"{host.name} cannot run {python}.",
            "Install Python there (`sudo apt install python3`), or set the host's `python`.",
        )
    if done.status:
        raise _failure(host, name, done)
    return done


def parse_reply(host: Host, line: bytes) -> dict[str, Any]:
    try:
        reply = json.loads(line)
    except (ValueError, RecursionError):
        reply = None
    if not isinstance(reply, dict):
        raise bad_reply(host, repr(line[:80]))
    return reply


def read_reply(host: Host, kind: type[Reply], reply: object) -> Reply:
    """Validate a reply against a model."""
    try:
        return kind.model_validate(reply)
    except ValidationError as error:
        first = error.errors()[0]
        raise bad_reply(host, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error


def bad_reply(host: Host, problem: str) -> BuildFailed:
    return BuildFailed(
        f"{host.name} sent a reply that makes no sense: {printable(problem[:300])}",
        "Check the device's storage and its Python, then try again.",
    )


def _failure(host: Host, name: str, done: Completed) -> OrchestrateError:
    said = printable(done.stderr.decode(errors="replace")).strip()[-1500:]
    # Before 3.8, Python exits with 1 on SIGINT.
    if done.status >= _FIRST_SIGNAL_STATUS or said.endswith("KeyboardInterrupt"):
        return ScriptKilled(
            f"The step {name} was killed on {host.name}.\n{said}".strip(),
            "Check its free memory, and whether something there keeps killing Python.",
        )
    number = re.match(r"\[Errno (\d+)\] (.*)", said.rpartition("\n")[2])
    if number and int(number[1]) == errno.ENOSPC:
        return BuildFailed(
            f"The disk of {host.name} is full: {number[2]}.",
            "Free some space there, lower the host's `cache_gib`, or move its `workdir`.",
        )
    if number and int(number[1]) in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
        return BuildFailed(
            f"{host.name} refused access to a file: {number[2]}",
            "Check its owner and mode, or set the host's `workdir` to a folder of your own.",
        )
    return BuildFailed(f"The step {name} failed on {host.name} with status {done.status}.\n{said}")


@cache
def _source(module: str) -> str:
    return (bundled("builders") / "onboard" / f"{module}.py").read_text(encoding="utf-8")


def _with_siblings(module: str) -> dict[str, str]:
    """Sources by name, each after those that it imports."""
    sources: dict[str, str] = {}
    for single, several in _SIBLING_IMPORT.findall(_source(module)):
        for sibling in (single or several).split(","):
            sources |= _with_siblings(sibling.strip())
    return sources | {module: _source(module)}
