"""An engine's latency, throughput and memory, and the time of each layer. Needs `with gpu:`."""

import time
from typing import Any, Callable, Dict, List, Tuple

import numpy as np

from builders.errors import JobError
from orchestrate_runtime.arrays import Tensors
from orchestrate_runtime.cuda import CudaEvent
from orchestrate_runtime.engine import Engine
from orchestrate_runtime.memory import Slot

WARM_UP_SECONDS, WARM_UP_RUNS = 0.2, 200
TIMING_SECONDS, TIMING_RUNS = 1.5, 200
LAYER_RUNS = 50
MIN_RUNS = 3


def performance(engine: Engine, feed: Tensors) -> Dict[str, Any]:
    """The keys of result.json. Latency is without copies or a CUDA graph, as trtexec's is."""
    engine.infer(feed)
    timer = gpu_timer(engine, engine.enqueue)
    _repeat(timer, WARM_UP_SECONDS, WARM_UP_RUNS)
    times = _repeat(timer, TIMING_SECONDS, TIMING_RUNS)
    median, p95 = (round(float(value), 4) for value in np.percentile(times, [50, 95]))
    return {
        "latency_ms": {"median": median, "p95": p95, "runs": len(times)},
        "images_per_second": round(_throughput(engine, feed), 1),
        "device_memory_mib": round(engine.device_bytes / (1 << 20), 1),
        "cuda_graph": engine.uses_cuda_graph,
    }


def gpu_timer(engine: Engine, run: Callable[[], None]) -> Callable[[], float]:
    """Make a function that gives the milliseconds of one `run`, on the inputs of the last."""
    start, end = CudaEvent(engine.gpu, timed=True), CudaEvent(engine.gpu, timed=True)

    def time_once() -> float:
        engine.stream.record(start)
        run()
        engine.stream.record(end)
        return end.milliseconds_since(start)

    return time_once


def layer_times(trt: Any, engine: Engine, feed: Tensors) -> List[Tuple[str, float]]:
    """Each layer's mean milliseconds, in order. TensorRT keeps the profiler, so do this last."""
    totals: Dict[str, float] = {}

    class Profiler(trt.IProfiler):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProfiler.__init__(self)

        def report_layer_time(self, name: str, milliseconds: float) -> None:
            totals[name] = totals.get(name, 0) + milliseconds

    def run() -> float:
        if not engine.execution.run_profiled(engine.stream.handle):
            raise JobError("TensorRT could not run the engine with its profiler.")
        engine.stream.synchronize()
        return 0

    engine.infer(feed)
    profiler = Profiler()  # The oldest bindings keep no reference of their own.
    engine.execution.context.profiler = profiler
    _repeat(run, WARM_UP_SECONDS, LAYER_RUNS)
    totals.clear()
    runs = len(_repeat(run, TIMING_SECONDS, LAYER_RUNS))
    return [(name, round(total / runs, 6)) for name, total in totals.items()]


def _throughput(engine: Engine, feed: Tensors) -> float:
    """Images a second with both copies, each batch's overlapping the run before it."""
    slots = [Slot(engine.gpu), Slot(engine.gpu)]
    for slot in slots:
        engine.load(slot, feed)
        engine.start(slot, overlap=True)

    def run() -> float:
        slots.reverse()
        engine.finish(slots[1])
        engine.start(slots[1], overlap=True)
        return time.perf_counter()

    ends = _repeat(run, TIMING_SECONDS, TIMING_RUNS)
    engine.stream.synchronize()
    batch = next((len(tensor) for tensor in feed.values() if tensor.ndim), 1)
    return batch * (len(ends) - 1) / (ends[-1] - ends[0])


def _repeat(run: Callable[[], float], seconds: float, runs: int) -> List[float]:
    deadline = time.monotonic() + seconds
    results: List[float] = []
    while len(results) < MIN_RUNS or (len(results) < runs and time.monotonic() < deadline):
        results.append(run())
    return results
