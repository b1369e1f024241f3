"""Standard streams that cannot stop a command, whether they are closed, full or no longer read."""

import errno
import io
import os
import select
import sys
from collections.abc import Callable
from typing import Any, TextIO

from orchestrator.errors import BuildFailed

_NO_READER = (errno.EPIPE, errno.ECONNRESET, errno.EBADF)


def run_with_safe_streams(work: Callable[[], int]) -> int:
    """Return the exit code of `work`, unless it succeeds and its result cannot be written."""
    _fill_closed_descriptors()
    stdout = _Output(1)
    sys.stdin = sys.stdin or open(0, closefd=False)  # noqa: SIM115
    # A program that calls `main` may have redirected them.
    if sys.stdout is sys.__stdout__:
        sys.stdout = stdout.as_text(sys.stdout)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _Output(2).as_text(sys.stderr)
    try:
        code = work()
    except SystemExit as ending:  # Typer's shell completion ends this way.
        code = int(ending.code or 0)
    sys.stdout.flush()
    if stdout.failure:
        print(f"error: Cannot write the result to stdout: {stdout.failure}.", file=sys.stderr)
        return code or BuildFailed.exit_code
    return code


def _fill_closed_descriptors() -> None:
    """Otherwise the next file or socket would take the number, and get what is printed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


class _Output(io.FileIO):
    """Drops what it cannot write. `failure` says why, unless nobody was reading."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self.failure: str | None = None
        self._is_terminal = self.isatty()  # One that has hung up no longer says so.

    def as_text(self, original: TextIO | None) -> TextIO:
        encoding = original.encoding if original else "utf-8"
        return io.TextIOWrapper(self, encoding, "backslashreplace", line_buffering=True)

    def write(self, data: Any) -> int:
        left = memoryview(data)
        try:
            while left:
                if (count := super().write(left)) is None:  # The parent made it non-blocking.
                    select.select([], [self], [])
                left = left[count or 0 :]
        except OSError as error:
            if error.errno not in _NO_READER and not self._is_terminal:
                self.failure = error.strerror
        return len(data)
