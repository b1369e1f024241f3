"""Time engines against each other, taking turns in one process. Run it beside TensorRT:

    python3 -m benchmarks.hardware.race --library libyolo_layer.so theirs.trt ours.trt

Each line gives an engine's speed as a multiple of the first's. This runs on Python 3.6.
"""

import argparse
import ctypes
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from builders.adapters import open_adapter
from builders.measuring import gpu_timer, performance
from orchestrate_runtime.cuda import open_gpu
from orchestrate_runtime.engine import Engine

ROUNDS, RUNS_IN_A_ROUND = 40, 25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engines", nargs="+", type=Path)
    parser.add_argument("--library", action="append", default=[], help="a plugin to load first")
    parser.add_argument("--generation", default="trt8")
    arguments = parser.parse_args()
    adapter = open_adapter(arguments.generation)
    for library in arguments.library:
        ctypes.CDLL(str(Path(library).resolve()))
    adapter.register_stock_plugins()

    with open_gpu(), ExitStack() as stack:
        timers = []
        for path in arguments.engines:
            engine = stack.enter_context(
                Engine(adapter.trt, adapter.logger, path.read_bytes(), cuda_graph=False)
            )
            random = np.random.RandomState(0)
            feed = {
                t.name: random.rand(*t.shape).astype(t.dtype) for t in engine.tensors if t.is_input
            }
            performance(engine, feed)  # As a warm-up.
            timers.append(gpu_timer(engine, engine.enqueue))
        times = [
            [[timer() for _ in range(RUNS_IN_A_ROUND)] for timer in timers] for _ in range(ROUNDS)
        ]
    medians = np.median(times, axis=(0, 2))
    for path, median in zip(arguments.engines, medians):
        print(f"{path}: {median:.4f} ms, {medians[0] / median:.3f} times as fast", flush=True)


if __name__ == "__main__":
    main()
