"""The transport to this machine."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO

from orchestrator.remote.transports.base import READ_BYTES, Process, Transport


class LocalTransport(Transport):
    def _spawn(self, argv: Sequence[str], deadline: float) -> Process:
        return _LocalProcess(argv)


class _LocalProcess:
    def __init__(self, argv: Sequence[str]) -> None:
        self._child = subprocess.Popen(
            # A shell reports a missing program just as it does on a remote host.
            ["/bin/sh", "-c", 'exec "$@"', "sh", *argv],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def write(self, data: bytes) -> int:
        assert self._child.stdin
        try:
            return self._child.stdin.write(data)
        except BrokenPipeError:
            return 0

    def end_input(self) -> None:
        assert self._child.stdin
        self._child.stdin.close()

    def output(self) -> Iterator[bytes]:
        return _chunks(self._child.stdout)

    def errors(self) -> Iterator[bytes]:
        return _chunks(self._child.stderr)

    def wait(self) -> int:
        status = self._child.wait()
        return status if status >= 0 else 128 - status

    def close(self) -> None:
        if self._child.returncode is None:
            with suppress(OSError, subprocess.TimeoutExpired):
                os.killpg(self._child.pid, signal.SIGKILL)
                self._child.wait(timeout=1)


def _chunks(pipe: IO[bytes] | None) -> Iterator[bytes]:
    assert pipe
    with pipe:
        while chunk := pipe.read(READ_BYTES):
            yield chunk
