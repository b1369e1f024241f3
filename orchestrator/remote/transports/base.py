"""How commands reach a machine. A transport knows nothing of jobs or models."""

import socket
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from orchestrator.config.hosts import Host
from orchestrator.errors import Unreachable

DEFAULT_DEADLINE = 30.0
RECONNECTIONS = 3

Sink = Callable[[bytes], object]
T = TypeVar("T")


class LinkLost(Unreachable):
    """The connection broke while a command ran. The next call makes a new one."""


@dataclass(frozen=True)
class Completed:
    status: int
    stdout: bytes
    stderr: bytes


class Stream(socket.socket):
    """A socket whose other end is a command's standard input and output."""

    failure = ""
    """Why the command ended, if it ended badly. Set before the socket reaches its end."""


class Transport(Protocol):
    """Safe to use from several threads."""

    host: Host

    def run(
        self,
        argv: Sequence[str],
        *,
        stdin: bytes | Iterable[bytes] = b"",
        sink: Sink | None = None,
        deadline: float = DEFAULT_DEADLINE,
    ) -> Completed:
        """Run a command, streaming its output to `sink` if there is one.

        Raises `Unreachable` once no byte has moved either way for `deadline` seconds. A program
        that is missing gives status 127.
        """

    def open_stream(self, argv: Sequence[str]) -> Stream:
        """Start a command and converse with it. Closing the stream ends its input."""

    def close(self) -> None:
        """End running commands and drop the connection. A later call connects again."""


def reconnecting(action: Callable[[], T]) -> T:
    """Do something that is safe to repeat, again if the link breaks under it."""
    for _ in range(RECONNECTIONS):
        try:
            return action()
        except LinkLost:
            continue
    return action()
