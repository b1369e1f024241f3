"""How the core talks to a user: it emits events, and asks a prompter. Only `cli/` prints."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, Protocol

EventKind = Literal["stage", "progress", "note", "warning", "log", "done"]


@dataclass(frozen=True)
class Event:
    """Something that happened to `subject`: one build, host or download."""

    subject: str
    kind: EventKind
    text: str = ""
    fraction: float | None = None


Listener = Callable[[Event], None]


@dataclass(frozen=True)
class Reporter:
    """Emits events about one subject. The listener may be called from several threads."""

    listener: Listener | None = None
    subject: str = ""

    def about(self, subject: str) -> "Reporter":
        return Reporter(self.listener, subject)

    def stage(self, name: str) -> None:
        """Start a stage, which lasts until the next one or `done`."""
        self._emit("stage", name)

    def progress(self, fraction: float) -> None:
        self._emit("progress", fraction=fraction)

    def note(self, text: str) -> None:
        self._emit("note", text)

    def warn(self, text: str) -> None:
        self._emit("warning", text)

    def log(self, line: str) -> None:
        """Pass on a line of some tool's own output, which only `--verbose` shows."""
        self._emit("log", line)

    def done(self) -> None:
        self._emit("done")

    def _emit(self, kind: EventKind, text: str = "", fraction: float | None = None) -> None:
        if self.listener:
            self.listener(Event(self.subject, kind, text, fraction))


SILENT = Reporter()


class BuildLog:
    """Reports one build's stages and warnings, and keeps them for its manifest."""

    def __init__(self, reporter: Reporter = SILENT, warnings: Iterable[str] = ()) -> None:
        """`warnings` are those that the user has been given already."""
        self.reporter = reporter
        self._started = time.monotonic()
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self.warnings = list(warnings)

    @property
    def timings(self) -> dict[str, float]:
        seconds = {**self._seconds, "total": time.monotonic() - self._started}
        return {stage: round(value, 3) for stage, value in seconds.items()}

    def spent(self, stage: str, seconds: float) -> None:
        self._seconds[stage] += seconds

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.reporter.stage(name)
        with self.timing(name):
            yield

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Count the block's time towards a stage, without announcing one."""
        started = time.monotonic()
        yield
        self.spent(name, time.monotonic() - started)

    def warn(self, *texts: str) -> None:
        for text in texts:
            self.warnings.append(text)
            self.reporter.warn(text)


class Prompter(Protocol):
    def confirm(self, question: str) -> bool: ...

    def secret(self, question: str) -> str | None:
        """A password or passphrase, or `None` when nobody is there to type one."""


class Unattended:
    """Consents to nothing and knows no secret."""

    def confirm(self, question: str) -> bool:
        return False

    def secret(self, question: str) -> str | None:
        return None
