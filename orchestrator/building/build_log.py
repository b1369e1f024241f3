"""What one build reports as it goes, and keeps for its manifest."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from orchestrator.events import Reporter


class BuildLog:
    def __init__(self, reporter: Reporter, warnings: Iterable[str]) -> None:
        """`warnings` are those that the user has been given already."""
        self._reporter = reporter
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
        self._reporter.stage(name)
        started = time.monotonic()
        yield
        self.spent(name, time.monotonic() - started)

    def warn(self, *texts: str) -> None:
        for text in texts:
            self.warnings.append(text)
            self._reporter.warn(text)
