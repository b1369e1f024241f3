"""Rendering events: a live view on a terminal, timestamped lines in a log."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from orchestrator.events import Event
from orchestrator.text import format_duration, printable

if TYPE_CHECKING:
    from rich.live import Live
    from rich.table import Table


@dataclass
class _Stage:
    name: str
    started: float = field(default_factory=time.monotonic)
    fraction: float | None = None

    def __str__(self) -> str:
        share = "" if self.fraction is None else f" {self.fraction:.0%}"
        return f"{self.name}{share} ({format_duration(time.monotonic() - self.started)})"


class LogView:
    """A line for each stage, and a heartbeat so that CI does not take a long build for a hang."""

    def __init__(self, *, verbose: bool = False, interval: float = 30.0) -> None:
        self._verbose = verbose
        self._interval = interval
        self._started = time.monotonic()
        self._stages: dict[str, _Stage] = {}
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._ticker = threading.Thread(target=self._keep_ticking, daemon=True)

    def handle(self, event: Event) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            if event.kind == "stage":
                self._stages[event.subject] = _Stage(event.text)
                self._stage_began(event)
                if not self._ticker.is_alive():
                    self._ticker.start()
            elif event.kind == "progress" and event.subject in self._stages:
                self._stages[event.subject].fraction = event.fraction
            elif event.kind == "done":
                self._stages.pop(event.subject, None)
            elif event.kind == "warning":
                self._write(event.subject, f"warning: {event.text}")
            elif event.kind == "note" or (event.kind == "log" and self._verbose):
                self._write(event.subject, event.text)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep the screen still while a question is asked."""
        with self._lock:
            yield

    def close(self) -> None:
        self._closed.set()

    def _keep_ticking(self) -> None:
        while not self._closed.wait(self._interval):
            with self._lock:
                self._tick()

    def _stage_began(self, event: Event) -> None:
        self._write(event.subject, event.text)

    def _tick(self) -> None:
        for subject, stage in self._stages.items():
            self._write(subject, f"still {stage}")

    def _write(self, subject: str, text: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        line = f"[{minutes:02d}:{seconds:02d}] {_labelled(subject, text)}"
        print(line, file=sys.stderr, flush=True)


class TerminalView(LogView):
    """One animated row for each active subject. Work that ends within a tick draws nothing."""

    _SPINNER = "|/-\\"

    def __init__(self, *, verbose: bool = False) -> None:
        super().__init__(verbose=verbose, interval=0.25)
        self._live: Live | None = None
        self._frame = 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        with self._lock:
            self._erase()
            yield

    def close(self) -> None:
        super().close()
        # A question that was interrupted may still have the lock, in another thread.
        if self._lock.acquire(timeout=1):
            self._erase()
            self._lock.release()

    def _stage_began(self, event: Event) -> None:
        pass

    def _tick(self) -> None:
        from rich.console import Console
        from rich.live import Live

        if self._closed.is_set():
            return
        if self._live is None:
            console = Console(stderr=True)
            self._live = Live(
                console=console, auto_refresh=False, transient=True, redirect_stdout=False
            )
            self._live.start()
        self._frame += 1
        self._live.update(self._rows(), refresh=True)

    def _rows(self) -> Table:
        from rich.table import Table
        from rich.text import Text

        rows = Table.grid(padding=(0, 1))
        spinner = Text(self._SPINNER[self._frame % len(self._SPINNER)], "cyan")
        for subject, stage in self._stages.items():
            rows.add_row(spinner, Text(printable(subject), "bold"), Text(printable(str(stage))))
        return rows

    def _write(self, subject: str, text: str) -> None:
        self._erase()
        print(_labelled(subject, text), file=sys.stderr, flush=True)

    def _erase(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None


def open_view(*, verbose: bool) -> LogView:
    return TerminalView(verbose=verbose) if sys.stderr.isatty() else LogView(verbose=verbose)


def _labelled(subject: str, text: str) -> str:
    return printable(f"{subject}: {text}" if subject else text)
