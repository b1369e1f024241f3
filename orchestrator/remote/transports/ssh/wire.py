"""What carries an SSH connection: TCP, a ProxyCommand, or a channel of a jump host."""

import math
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import paramiko

from orchestrator.text import printable

T = TypeVar("T")


class Wire:
    """The socket that paramiko is given.

    paramiko retries a read or write that times out, for ever. This ends that after too long a
    silence, which fails the connection and wakes every thread that waits on it.
    """

    def __init__(self, carrier: socket.socket | paramiko.Channel) -> None:
        self._carrier = carrier
        self._last_heard = time.monotonic()
        self._patience = math.inf
        self._closed = False  # paramiko reads this name.
        self.went_silent = False

    def limit_silence(self, seconds: float) -> None:
        self._last_heard = time.monotonic()
        self._patience = seconds

    def recv(self, size: int) -> bytes:
        data = self._unless_silent(lambda: self._carrier.recv(size))
        self._last_heard = time.monotonic()
        return data

    def send(self, data: bytes) -> int:
        if sent := self._unless_silent(lambda: self._carrier.send(data)):
            return sent
        raise EOFError

    def settimeout(self, seconds: float) -> None:
        self._carrier.settimeout(seconds)

    def close(self) -> None:
        self._closed = True
        with suppress(OSError, EOFError):
            if isinstance(self._carrier, socket.socket):
                with self._carrier:
                    self._carrier.shutdown(socket.SHUT_RDWR)
            else:
                self._carrier.close()

    def complaint(self) -> str:
        """What the carrier itself has to say about a failure."""
        return ""

    def _unless_silent(self, operation: Callable[[], T]) -> T:
        try:
            return operation()
        except TimeoutError:
            if time.monotonic() - self._last_heard > self._patience:
                self.went_silent = True
                raise EOFError from None
            raise


class CommandWire(Wire):
    """A ProxyCommand, run by a shell as OpenSSH runs it, which paramiko's own class does not."""

    def __init__(self, command: str) -> None:
        near, far = socket.socketpair()
        super().__init__(near)
        self._complaint = ""
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        with far:
            self._proxy = subprocess.Popen(
                f"exec {command}",
                shell=True,
                stdin=far.fileno(),
                stdout=far.fileno(),
                stderr=self._errors,
            )

    def close(self) -> None:
        super().close()
        self._proxy.kill()
        self._proxy.wait()
        with suppress(ValueError, OSError), self._errors:  # Closing twice is usual.
            self._complaint = os.pread(self._errors.fileno(), 500, 0).decode(errors="replace")

    def complaint(self) -> str:
        return printable(self._complaint).strip()


def connect_tcp(hostname: str, port: int, seconds: float) -> Wire:
    connection = socket.create_connection((hostname, port), seconds)
    # Otherwise each small message waits for the acknowledgement of the one before.
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Wire(connection)
