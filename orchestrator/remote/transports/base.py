"""Running a command on a machine under a deadline. A transport knows nothing of jobs or models."""

import math
import queue
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol, TypeVar

from orchestrator.config.hosts import Host
from orchestrator.errors import BuildFailed, OrchestrateError, Unreachable
from orchestrator.text import format_bytes, printable

DEFAULT_DEADLINE = 30.0
RECONNECTIONS = 3
SECONDS_BETWEEN_KILLS = 1.0
READ_BYTES = 256 << 10
WRITE_BYTES = 32 << 10
MAX_OUTPUT_BYTES = 16 << 20
KEPT_ERROR_BYTES = 64 << 10

Sink = Callable[[bytes], object]
T = TypeVar("T")


class LinkLost(Unreachable):
    """The connection broke while a command ran. The next call makes a new one."""


class ScriptKilled(BuildFailed):
    """A signal ended a script while the link stayed up, as `pkill python3` does."""


@dataclass(frozen=True)
class Completed:
    status: int
    stdout: bytes
    stderr: bytes


class Stream(socket.socket):
    """A socket whose other end is a command's standard input and output."""

    failure = ""
    """Why the command ended, if it ended badly. Set before the socket reaches its end."""


def reconnecting(action: Callable[[], T], progress: Callable[[], int] = lambda: 0) -> T:
    """Run an action that is safe to repeat, and retry it if the link breaks or it is killed.

    For an action that resumes, `progress` says how far it has got. It is asked after each failure,
    and only failures in a row that got no further count towards the limit.
    """
    furthest = stalls = 0
    while True:
        try:
            return action()
        except (LinkLost, ScriptKilled) as error:
            reached = progress()
            stalls = 0 if reached > furthest else stalls + 1
            furthest = max(furthest, reached)
            if stalls > RECONNECTIONS:
                raise
            if isinstance(error, ScriptKilled) and stalls > 1:  # The killer is still at work.
                time.sleep(SECONDS_BETWEEN_KILLS)


class Process(Protocol):
    """A running command. Each method may block, and is called from a thread of its own."""

    def write(self, data: bytes) -> int:
        """Send some of `data`, and return how many bytes: 0 if the command has stopped reading."""

    def end_input(self) -> None: ...

    def output(self) -> Iterator[bytes]: ...

    def errors(self) -> Iterator[bytes]: ...

    def wait(self) -> int: ...

    def close(self) -> None:
        """Free its resources, and stop it if it has not ended."""


class Transport(ABC):
    """Runs commands on one host, from any thread. A subclass only has to start them."""

    def __init__(self, host: Host, shut_down: threading.Event) -> None:
        self.host = host
        self._shut_down = shut_down
        self._running: set[_Exchange] = set()

    @abstractmethod
    def _spawn(self, argv: Sequence[str], deadline: float) -> Process: ...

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
        chunks = [stdin] if isinstance(stdin, bytes) else stdin
        return self._finish(self._begin(argv, deadline), chunks, sink, deadline)

    def open_stream(self, argv: Sequence[str]) -> Stream:
        """Start a command and talk to it through a socket. Closing that ends its input."""
        exchange = self._begin(argv, DEFAULT_DEADLINE)
        near, far = socket.socketpair()
        stream = Stream(fileno=near.detach())

        def relay() -> None:
            with far, suppress(OSError):
                try:
                    requests = iter(lambda: far.recv(READ_BYTES), b"")
                    done = self._finish(exchange, requests, far.sendall, math.inf)
                    if done.status:
                        stream.failure = printable(done.stderr.decode(errors="replace")).strip()
                except OrchestrateError as error:
                    stream.failure = error.cause
                finally:
                    far.shutdown(socket.SHUT_RDWR)

        threading.Thread(target=relay, daemon=True).start()
        return stream

    def close(self) -> None:
        """End running commands and drop the connection. A later call connects again."""
        for exchange in self._running.copy():
            exchange.interrupt(self._closed_error())

    def _begin(self, argv: Sequence[str], deadline: float) -> "_Exchange":
        if self._shut_down.is_set():
            raise self._closed_error()
        exchange = _Exchange(self.host.name, self._spawn(argv, deadline))
        self._running.add(exchange)
        if self._shut_down.is_set():
            self.close()
        return exchange

    def _finish(
        self, exchange: "_Exchange", stdin: Iterable[bytes], sink: Sink | None, deadline: float
    ) -> Completed:
        try:
            return exchange.complete(stdin, sink, deadline)
        finally:
            self._running.discard(exchange)

    def _closed_error(self) -> Unreachable:
        return Unreachable(f"The connection to {self.host.name} was closed.")


class _Exchange:
    """One command's I/O. Threads do it, so that the caller only watches the deadline."""

    def __init__(self, host_name: str, process: Process) -> None:
        self._host_name = host_name
        self._process = process
        self._outcomes: queue.SimpleQueue[int | Exception] = queue.SimpleQueue()
        self._last_moved = time.monotonic()
        self._in_sink = self._over = False
        self._stdout = bytearray()
        self._stderr = b""

    def interrupt(self, error: Exception) -> None:
        self._outcomes.put(error)

    def complete(self, stdin: Iterable[bytes], sink: Sink | None, deadline: float) -> Completed:
        try:
            self._in_background(lambda: self._feed(stdin))
            self._in_background(lambda: self._drain(sink or self._keep))
            return Completed(self._await_status(deadline), bytes(self._stdout), self._stderr)
        finally:
            self._over = True
            self._process.close()

    def _await_status(self, deadline: float) -> int:
        while (left := self._last_moved + deadline - time.monotonic()) > 0:
            try:
                outcome = self._outcomes.get(timeout=min(left, DEFAULT_DEADLINE))
            except queue.Empty:
                if self._in_sink:  # The delay is ours, such as a cap on bandwidth.
                    self._last_moved = time.monotonic()
                continue
            if isinstance(outcome, Exception):
                raise outcome
            return outcome
        raise Unreachable(
            f"{self._host_name} did not answer for {deadline:g} s.",
            "Check its network and its load, then run the same command again.",
        )

    def _in_background(self, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self.interrupt(error)

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def _feed(self, chunks: Iterable[bytes]) -> None:
        try:
            for chunk in chunks:
                position = 0
                while position < len(chunk):
                    sent = self._process.write(chunk[position : position + WRITE_BYTES])
                    if self._over or not sent:
                        return
                    position += sent
                    self._last_moved = time.monotonic()
        except Exception as error:  # Reported first, or the command's early end would hide it.
            self.interrupt(error)
        finally:
            self._process.end_input()

    def _drain(self, sink: Sink) -> None:
        errors = self._in_background(self._drain_errors)
        for chunk in self._process.output():
            if self._over:
                return
            self._in_sink = True
            sink(chunk)
            self._last_moved = time.monotonic()
            self._in_sink = False
        errors.join()
        self._outcomes.put(self._process.wait())

    def _drain_errors(self) -> None:
        for chunk in self._process.errors():
            self._stderr = (self._stderr + chunk)[-KEPT_ERROR_BYTES:]
            self._last_moved = time.monotonic()

    def _keep(self, chunk: bytes) -> None:
        self._stdout += chunk
        if len(self._stdout) > MAX_OUTPUT_BYTES:
            limit = format_bytes(MAX_OUTPUT_BYTES)
            raise BuildFailed(f"A command on {self._host_name} printed more than {limit}.")
