"""Running a command with a time limit, and saying in one line how it failed."""

import os
import re
import signal
import subprocess
import tempfile
from contextlib import suppress
from typing import IO, List, NamedTuple, Optional

SHOWN_CHARACTERS = 300
READ_BYTES = 16 << 10
# A failed `curl` may print credentials, which must not reach the history or the report.
CREDENTIALS = re.compile(
    r"(?i)(://)[^/\s]+(?=@)|(\b(?:bearer|basic) |(?:token|password|secret|key)=)[^\s&'\")]+"
)


class CommandResult(NamedTuple):
    code: Optional[int]  # As a shell gives it; None if the command ran out of time.
    failure: Optional[str]


def run(argv: List[str], folder: str, seconds: float) -> CommandResult:
    with _output_file() as output:
        process = subprocess.Popen(
            argv,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            failure = process.wait(seconds) and "gave status {}".format(process.returncode)
        except subprocess.TimeoutExpired:
            failure = "did not end in {:g} s".format(seconds)
        finally:
            if process.returncode is None:
                with suppress(OSError):  # What runs under sudo is not ours to kill.
                    os.killpg(process.pid, signal.SIGKILL)
        said = _tail(output)
    code = process.returncode
    return CommandResult(
        128 - code if code and code < 0 else code,
        "{}{}".format(failure, said and ": " + said) if failure else None,
    )


def _tail(output: IO[bytes]) -> str:
    output.seek(max(0, os.fstat(output.fileno()).st_size - READ_BYTES))
    text = " ".join(output.read(READ_BYTES).decode("utf-8", "replace").split())
    return CREDENTIALS.sub(r"\1\2...", text)[-SHOWN_CHARACTERS:]


def _output_file() -> IO[bytes]:
    """Use a file, since a daemon that the command starts would keep a pipe open."""
    try:
        return tempfile.TemporaryFile()
    except OSError:  # Even with the disk full, the application must be started.
        return open(os.devnull, "r+b")
