"""Probing a machine's hardware and software, in one round trip that changes nothing there."""

import sys

from pydantic import ValidationError

from orchestrator.errors import Blocked
from orchestrator.locations import bundled, home
from orchestrator.platforms.facts import Facts
from orchestrator.platforms.readings import Readings, interpret
from orchestrator.remote.transports.base import Transport
from orchestrator.text import one_line

MAX_REPLY_BYTES = 4 << 20
DEADLINE = 90.0
"""Longer than the sum of the script's own time-outs."""
SYSTEM_PYTHON = "/usr/bin/python3"
_MARKER = b"\nreadings "
# The working folder comes off the path, so that no file there is taken for a module.
_BOOTSTRAP = "import sys; sys.path[:] = filter(None, sys.path); exec(sys.stdin.read())"


def probe(transport: Transport) -> Facts:
    host = transport.host
    facts = _probe_with(transport, host.python or (sys.executable if host.is_local else "python3"))
    if host.is_local and not host.python and facts.is_jetson and not facts.has_bindings:
        # JetPack installs the bindings for the system's Python, which is rarely this program's.
        try:
            system = _probe_with(transport, SYSTEM_PYTHON)
        except Blocked:
            return facts
        return system if system.has_bindings else facts
    return facts


def _probe_with(transport: Transport, interpreter: str) -> Facts:
    host = transport.host
    reply = bytearray()

    def receive(chunk: bytes) -> None:
        reply.extend(chunk)
        if len(reply) > MAX_REPLY_BYTES:
            raise _garbled(host.name, f"it is longer than {MAX_REPLY_BYTES:,} bytes")

    workdir = host.workdir or (str(home()) if host.is_local else "~")
    done = transport.run(
        [interpreter, "-B", "-c", _BOOTSTRAP, workdir],
        stdin=(bundled("builders") / "onboard" / "probe.py").read_bytes(),
        sink=receive,
        deadline=DEADLINE,
    )
    if done.status in (126, 127):
        raise Blocked(
            f"{host.name} has no Python interpreter {interpreter!r}.",
            "Install one there (`sudo apt-get install python3`), or give its path as the host's "
            "`python` in orchestrate.toml.",
        )
    if done.status:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise Blocked(
            f"The probe failed on {host.name}: {one_line(last_line) or f'status {done.status}'}",
            f"Check that {interpreter!r} there is Python 3.6 or later.",
        )
    # A login script may print before the readings, and after them.
    line = reply.rpartition(_MARKER)[2].partition(b"\n")[0]
    try:
        facts = interpret(Readings.model_validate_json(line), host.board)
    except ValidationError as error:
        raise _garbled(host.name, one_line(error.errors()[0]["msg"])) from error
    return facts.model_copy(update={"interpreter": interpreter})


def _garbled(name: str, why: str) -> Blocked:
    return Blocked(
        f"The probe's reply from {name} cannot be read: {why}.",
        "Check that the account has an ordinary shell, with no forced command.",
    )
