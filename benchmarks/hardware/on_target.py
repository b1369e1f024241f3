"""What the runtime's cases run beside TensorRT, as a job. This runs on Python 3.6."""

import gc
import json
import os
import sys
import time
from ctypes import byref, c_size_t
from functools import partial
from pathlib import Path

import numpy as np

from builders.measuring import gpu_timer
from orchestrate_runtime import FrameError, Model
from orchestrate_runtime.cuda import open_gpu
from orchestrate_runtime.frames import resize

ROUNDS, CALLS_IN_A_ROUND = 30, 32
COPIES = 8
"""Of the frame, taken in turn, since a camera's is never in the processor's cache."""
IN = Path("in").absolute()


def engine(name):
    return str(IN / name / "model.trt")


def frame_to_boxes(frame, threshold, iou, peer):
    """Median milliseconds for a frame, by each way. The ways take turns."""
    frames = [frame.copy() for _ in range(COPIES)]
    plain = Model(engine("plain"), threshold=threshold, iou=iou)
    resized, framed = Model(engine("resized")), Model(engine("framed"))
    size = resized._pipeline.manifest.format.size
    small = resize(frame, size)
    ways = {"plain": plain, "end_to_end": resized, "with_frame": framed}
    found = {name: len(model(frame)) for name, model in ways.items()}
    calls = {name: timed(model, frames) for name, model in ways.items()}
    calls["resize_alone"] = timed(lambda each: resize(each, size, small), frames)
    for name, model in ways.items():
        calls[name + "_streamed"] = streamed(model, frames)
        if model.frame_buffer is not None:  # It holds the frame already.
            calls[name + "_from_its_buffer"] = timed(model, [model.frame_buffer] * COPIES)
        loaded = model._pipeline.engine
        calls[name + "_gpu"] = on_the_gpu(loaded, loaded.launch)
        calls[name + "_gpu_and_copies"] = on_the_gpu(loaded, partial(loaded.start, loaded.slot))
    if peer:
        detect = peer_detector(peer, threshold)
        found["tensorrt_demos"] = len(detect(frame)[0])
        calls["tensorrt_demos"] = timed(detect, frames)

    rounds = [{name: call() for name, call in calls.items()} for _ in range(1 + ROUNDS)][1:]
    candidates = len(Model(engine("plain"), threshold=threshold, iou=1)(frame))
    return {
        "ms": {n: round(float(np.median([each[n] for each in rounds])), 4) for n in calls},
        "candidates": candidates,
        "detections": found,
        "cuda_graph": [model.uses_cuda_graph for model in ways.values()],
    }


def timed(call, frames):
    def one_round():
        times = []
        for number in range(CALLS_IN_A_ROUND):
            started = time.perf_counter()
            call(frames[number % COPIES])
            times.append(1e3 * (time.perf_counter() - started))
        return times

    return one_round


def streamed(model, frames):
    def one_round():
        ends = [time.perf_counter() for _ in model.stream(frames * (CALLS_IN_A_ROUND // COPIES))]
        return 1e3 * np.diff(ends[:-1])  # The last result waits for no next frame.

    return one_round


def on_the_gpu(loaded, run):
    with loaded.gpu:
        timer = gpu_timer(loaded, run)

    def one_round():
        with loaded.gpu:
            return [timer() for _ in range(CALLS_IN_A_ROUND)]

    return one_round


def peer_detector(checkout, threshold):
    """tensorrt_demos' own class, on our plain engine. It finds its files from its own folder."""
    import pycuda.driver as cuda

    cuda.init()
    cuda.Device(0).retain_primary_context().push()
    here = os.getcwd()
    os.chdir(checkout)
    sys.path.insert(0, checkout)
    from utils.yolo_with_plugins import TrtYOLO

    detector = TrtYOLO(os.path.relpath(engine("plain")[: -len(".trt")], "yolo"))
    os.chdir(here)
    return lambda frame: detector.detect(frame, threshold)


def detect(frame):
    """The detections of a call and of a stream, and the error for a frame of floats."""
    with Model(engine("model")) as model:
        results = [model(frame), *(found for _, found in model.stream([frame] * 3))]
        rows = [
            [[each.class_id, each.score, *each.box.tolist()] for each in found] for found in results
        ]
        try:
            model(frame / 255)
        except FrameError as error:
            return {"rows": rows, "cuda_graph": model.uses_cuda_graph, "refusal": str(error)}
    return {"rows": rows, "refusal": None}


def leaks(frame, frames, changes):
    """The growth of memory in MiB, after a shorter run in which TensorRT sets itself up."""

    def switch(name):
        os.symlink(str(IN / name), "next")
        os.replace("next", "current")

    def run(frames, changes):
        for number in range(changes):
            switch(("second", "first")[number % 2])
            assert model.reload()
            half = frames // changes // 2
            counts = {len(model(frame)) for _ in range(half)}
            counts |= {len(found) for _, found in model.stream([frame] * half)}
            assert len(counts) == 1, counts
        gc.collect()
        free, total = c_size_t(), c_size_t()
        with open_gpu() as gpu:
            gpu.call("cuMemGetInfo_v2", byref(free), byref(total))
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        return np.array([resident, -free.value]) / (1 << 20)

    switch("first")
    with Model("current/model.trt") as model:
        before = run(frames // 5, changes // 5)
        host, device = run(frames, changes) - before
    return {"host_mib": round(host, 2), "device_mib": round(device, 2)}


def main():
    settings = json.loads((IN / "settings.json").read_text())
    figures = globals()[sys.argv[1]](np.load(IN / "frame.npy"), **settings)
    Path("out").mkdir(exist_ok=True)
    Path("out/figures.json").write_text(json.dumps(figures))
    Path("out/result.json").write_text("{}")
    sys.stdout.flush()
    if settings.get("peer"):  # pycuda aborts if Python ends with its context still current.
        os._exit(0)


if __name__ == "__main__":
    main()
