"""Reporting to the host: events while the job runs, and `out/` at the end."""

import json
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, Optional, Tuple

from builders.log import Log

OUT = Path("out")
EVENTS = Path("events.jsonl")


def write_atomically(path: Path, content: Any) -> None:
    """Write a buffer so that the file is either complete or absent."""
    partial = path.with_name(path.name + ".partial")
    try:
        partial.write_bytes(content)
    except OSError:
        if partial.exists():
            partial.unlink()
        raise
    partial.replace(path)


class Report:
    def __init__(self) -> None:
        OUT.mkdir(exist_ok=True)
        self.log = Log()
        self.result: Dict[str, Any] = {
            "error": None,
            "tensorrt": None,
            "tensors": [],
            "implicit_batch": None,
            "loaded": False,
            "compute_capabilities": None,
            "latency_ms": None,
            "images_per_second": None,
            "device_memory_mib": None,
            "cuda_graph": None,
            "layer_times": [],
            "layers": None,
            "dla_log": [],
            "dla_core_selected": None,
            "dla_whole_sram": False,
            "timing_caches": [],
            "warnings": [],
            "timings": {},
        }
        self._stage = "starting"
        self._since = time.monotonic()
        self._percent = 0

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Run a stage of the job. If it fails, the error includes what TensorRT logged in it."""
        self.log.demote_errors()
        self.announce(name)
        with self.log.capturing():
            yield

    def announce(self, name: str) -> None:
        """Start reporting under a new stage name. Callbacks use this in the middle of a stage."""
        self._stop_clock()
        self._stage, self._percent = name, 0
        self._emit({"stage": name})

    def progress(self, fraction: float) -> None:
        percent = min(int(fraction * 100), 100)
        if percent > self._percent:
            self._percent = percent
            self._emit({"progress": percent / 100})

    def fail(self, reason: str) -> None:
        reason = self.log.relevant(reason)  # The ONNX parser's errors quote the log.
        message = "\n".join([reason, *self.log.take_errors()])
        self.result["error"] = {"stage": self._stage, "message": message}
        print(f"Failed while {self._stage}: {ascii(reason)[1:-1]}", file=sys.stderr)

    def save(self) -> None:
        self._stop_clock()
        self.log.demote_errors()
        self.result.update(warnings=self.log.warnings, dla_log=self.log.dla_lines)
        write_atomically(OUT / "result.json", json.dumps(self.result).encode())

    def _stop_clock(self) -> None:
        now, timings = time.monotonic(), self.result["timings"]
        timings[self._stage] = round(timings.get(self._stage, 0) + now - self._since, 3)
        self._since = now

    def _emit(self, event: Dict[str, Any]) -> None:
        with EVENTS.open("a") as events:
            events.write(json.dumps(event) + "\n")


def progress_monitor(trt: Any, on_progress: Callable[[float], None]) -> Any:
    """Make a monitor that reports TensorRT's nested build phases as one fraction."""

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            # For each open phase: where it began, how much of the whole a step is, and where
            # its current step began.
            self.phases: Dict[Optional[str], Tuple[float, float, float]] = {}

        def phase_start(self, name: str, parent: Optional[str], steps: int) -> None:
            _, share, position = self.phases.get(parent, (0.0, 1.0, 0.0))
            self.phases[name] = (position, share / max(steps, 1), position)

        def step_complete(self, name: str, step: int) -> bool:
            if name in self.phases:
                start, share, _ = self.phases[name]
                position = start + (step + 1) * share
                self.phases[name] = (start, share, position)
                on_progress(position)
            return True

        def phase_finish(self, name: str) -> None:
            self.phases.pop(name, None)

    return Monitor()
