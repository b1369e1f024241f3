"""A loaded engine. Several can share one adapter and one GPU:

adapter, gpu = open_adapter("trt8"), open_gpu()
adapter.register_stock_plugins()
with Engine(adapter, gpu, Path("a.trt")) as engine:
    outputs = engine.infer({"input": images})
    milliseconds = engine.time_once()
"""

import json
import time
from pathlib import Path
from typing import Any, Dict, List, Optional

import numpy as np

from builders.adapters import Adapter
from builders.cuda import Gpu
from builders.errors import JobError
from builders.tensors import Arrays

WARM_UP_SECONDS, WARM_UP_RUNS = 0.2, 200
TIMING_SECONDS, TIMING_RUNS = 1.5, 200
MIN_RUNS = 3


class Engine:
    def __init__(
        self, adapter: Adapter, gpu: Gpu, path: Path, dla_core: Optional[int] = None
    ) -> None:
        self._adapter, self._gpu = adapter, gpu
        self._runtime = adapter.start(adapter.trt.Runtime)
        self.dla_core_selected = (
            None if dla_core is None else adapter.select_dla_core(self._runtime, dla_core)
        )
        self._engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
        if self._engine is None:
            raise JobError(f"{adapter.title} could not load the engine.")
        self._execution = adapter.start_execution(self._engine, gpu)
        self.tensors = self._execution.tensors
        self.implicit_batch = self._execution.implicit_batch

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        """Free the context before its engine, and the engine before its runtime."""
        self._execution.close()
        self._engine = None
        self._runtime = None

    def set_inputs(self, feed: Arrays) -> None:
        """Put the inputs on the GPU, where they stay for any number of runs."""
        for tensor in self.tensors:
            if not tensor.is_input:
                continue
            if tensor.name not in feed:
                raise JobError(f"The engine's input {tensor.name} is not among {sorted(feed)}.")
            array = np.asarray(feed[tensor.name], tensor.numpy_dtype())
            if not self._execution.accept(tensor, array.shape):
                batch = f" in batches of up to {self.implicit_batch}" if self.implicit_batch else ""
                raise JobError(
                    f"The engine takes {tensor.name} as {list(tensor.shape)}{batch}, "
                    f"and refuses {list(array.shape)}."
                )
            self._execution.buffers[tensor.name].write(array)
        self._execution.bind()

    def infer(self, feed: Arrays) -> Arrays:
        self.set_inputs(feed)
        self._enqueue()
        self._gpu.synchronize()
        return {
            tensor.name: self._execution.buffers[tensor.name].read(
                self._execution.output_shape(tensor), tensor.numpy_dtype()
            )
            for tensor in self.tensors
            if not tensor.is_input
        }

    def time_once(self) -> float:
        """The milliseconds of GPU time for one run on the last inputs, without copies."""
        return self._gpu.time(self._enqueue)

    def measure_latency(self) -> Dict[str, float]:
        self._time_runs(WARM_UP_SECONDS, WARM_UP_RUNS)
        times = self._time_runs(TIMING_SECONDS, TIMING_RUNS)
        median, p95 = np.percentile(times, [50, 95])
        return {"median": round(float(median), 4), "p95": round(float(p95), 4), "runs": len(times)}

    def layers(self) -> Optional[List[Any]]:
        """The inspector's layers: objects, or only names for an engine built without detail."""
        text = self._adapter.inspect(self._engine)
        if not text:
            return None
        try:
            return list(json.loads(text, strict=False, parse_constant=str)["Layers"])
        except (ValueError, KeyError) as error:
            self._adapter.log.warn(f"The engine inspector's report cannot be read: {error}")
            return None

    def _time_runs(self, seconds: float, runs: int) -> List[float]:
        deadline = time.monotonic() + seconds
        times: List[float] = []
        while len(times) < MIN_RUNS or (len(times) < runs and time.monotonic() < deadline):
            times.append(self.time_once())
        return times

    def _enqueue(self) -> None:
        if not self._execution.enqueue():
            raise JobError("TensorRT could not run the engine.")
