"""Programs that use the runtime, on Python 3.6 and later: scenarios.py NAME ARGUMENT..."""

import ctypes
import gc
import json
import logging
import os
import sys
import threading
import tracemalloc

import numpy as np

from orchestrate_runtime import EngineError, FrameError, Model
from orchestrate_runtime import model as model_module

FRAMES = np.load("frames.npy")
with open("expected.json") as file:
    EXPECTED = json.load(file)


def driver():
    return ctypes.CDLL("libcuda.so.1")


def assert_expected(results, numbers=None):
    """Without OpenCV, and in the engine, some resized pixels differ by a grey level."""
    numbers = range(len(FRAMES)) if numbers is None else numbers
    assert len(results) == len(numbers)
    for found, number in zip(results, numbers):
        wanted = EXPECTED[number]["detections"]
        found = [each for each in found if not each.mask or each.mask.area]  # As `run` does.
        assert len(found) == len(wanted) > 0, (found, wanted)
        for theirs in wanted:
            ours = min(found, key=lambda each: np.abs(each.box - theirs["box"]).max())
            assert (ours.class_id, ours.name) == (theirs["class"], theirs["name"])
            np.testing.assert_allclose(ours.score, theirs["score"], atol=0.01)
            np.testing.assert_allclose(ours.box, theirs["box"], atol=0.5)
            for name in {"keypoints", "corners"} & set(theirs):
                np.testing.assert_allclose(getattr(ours, name), theirs[name], atol=0.5)
            if "mask_area" in theirs:
                np.testing.assert_allclose(ours.mask.area, theirs["mask_area"], rtol=0.03)


def failure(kind, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except kind as error:
        return str(error)
    raise AssertionError("nothing was raised")


def switch(release):
    os.symlink(os.path.dirname(release), "next")
    os.replace("next", "current")
    return os.path.join("current", os.path.basename(release))


def detect(engine, threshold=None):
    """Every way to run frames gives the same, and none allocates after the first."""
    with Model(engine, threshold=threshold and float(threshold)) as model:
        allocations = driver().double_allocations()
        kept = [model(frame) for frame in FRAMES]
        assert_expected(model.batch(FRAMES))
        assert_expected(model.batch([FRAMES[2], FRAMES[0]]), [2, 0])
        assert model.batch([]) == []
        assert driver().double_allocations() == allocations
        streamed = []
        for frame, found in model.stream(FRAMES[[0, 1, 2, 1, 0]]):
            streamed.append(found)
            assert_expected([model(frame)], [[0, 1, 2, 1, 0][len(streamed) - 1]])
        assert_expected(streamed, [0, 1, 2, 1, 0])
        next(model.stream(FRAMES))  # One that is left with a frame in flight.
        thread = threading.Thread(target=lambda: streamed.append(model(FRAMES[1])))
        thread.start()
        thread.join()
        assert_expected(streamed[5:], [1])
        replays = driver().double_replays()
        model(FRAMES[0])
        assert driver().double_replays() - replays == model.uses_cuda_graph
        print(json.dumps({"cuda_graph": model.uses_cuda_graph}))
    assert_expected(kept)  # Results do not point into the engine's memory.
    assert "has been closed" in failure(EngineError, model, FRAMES[0])
    gc.collect()
    assert (driver().double_live_objects(), driver().double_has_context()) == (0, 0)


def classify(engine):
    with Model(engine) as model:
        for frame, wanted in zip(FRAMES, EXPECTED):
            np.testing.assert_allclose(model(frame), wanted["probabilities"], atol=1e-3)


def give_tensors(engine):
    with Model(engine) as model:
        assert "does not say how a frame" in failure(EngineError, model, FRAMES[0])
        assert model.infer({"x": np.ones((3, 3, 8, 8))})["y"].shape == (3, 10)


def capture_into_the_buffer(engine):
    model = Model(engine)
    buffer = model.frame_buffer
    buffer[...] = FRAMES[1]
    assert_expected([model(buffer)], [1])
    assert_expected(model.batch(iter([FRAMES[0], buffer])), [0, 1])
    found = model(buffer)
    assert (found[-1].score, found[0].score) == (found.scores[-1], found.scores[0])
    del model
    gc.collect()
    assert (buffer == FRAMES[1]).all()  # It outlives its model.


def give_wrong_frames(plain, framed):
    model, frame = Model(plain), FRAMES[0]
    wrong = [None, frame.tolist(), frame / 255, frame[..., 0], frame.T, FRAMES, frame[:0]]
    said = [failure(FrameError, model, each) for each in wrong]
    said.append(failure(FrameError, Model(framed), frame[:100]))
    said.append(failure(EngineError, Model, framed, threshold=0.1))
    said.append(failure(EngineError, Model, framed, iou=0.4))
    said.append(failure(ValueError, Model, plain, threshold=30))
    said.append(failure(EngineError, Model(framed).infer, {"frame": frame[None] / 255}))
    said.append(failure(TypeError, model.infer, frame))
    stream = model.stream([frame, frame, None])
    assert_expected([next(stream)[1], next(stream)[1]], [0, 0])
    failure(FrameError, next, stream)
    os.symlink(plain, "link.trt")
    assert Model("link.trt").path == plain
    assert_expected([model(frame), model(frame[:, ::-1][:, ::-1])], [0, 0])
    assert all(Model(path, threshold=0.9999)(frame).scores.size == 0 for path in (plain, framed))
    print(json.dumps(said))


def fail_to_load(engine):
    print(failure(EngineError, Model, engine))


def follow(first, second, broken, unfit):
    logging.basicConfig(stream=sys.stdout, format="%(levelname)s %(message)s")
    model_module.FOLLOW_SECONDS = 0
    fixed, model = Model(switch(first)), Model(switch(first), follow=True)

    def frames():
        for release in (first, second, second, broken, unfit, unfit, first):
            switch(release)
            yield FRAMES[0]

    paths = []
    for _, found in model.stream(frames()):
        assert_expected([found], [0])
        paths.append(model.path)
    assert paths == [second] * 5 + [first] * 2, paths
    switch(second)
    assert (fixed.path, fixed.reload(), fixed.reload(), fixed.path) == (first, True, False, second)
    switch(broken)
    assert "hash" in failure(EngineError, fixed.reload)
    assert_expected([fixed(FRAMES[0])], [0])


def change_plugin(first, second):
    model = Model(switch(first))
    switch(second)
    print(failure(EngineError, model.reload))


def last_long(first, second, frames, changes):
    """After one round, no more memory or CUDA objects are held, however many follow."""
    model = Model(switch(first))

    def run(frames, changes):
        for number in range(changes):
            switch((second, first)[number % 2])
            assert model.reload()
            count = frames // changes // 2
            results = [model(FRAMES[0]) for _ in range(count)]
            results += [found for _, found in model.stream([FRAMES[0]] * count)]
            assert_expected(results[-1:], [0])
        del results
        gc.collect()
        return tracemalloc.get_traced_memory()[0], driver().double_live_objects()

    tracemalloc.start()
    before, after = run(40, 4), run(int(frames), int(changes))
    print(json.dumps({"bytes": after[0] - before[0], "objects": after[1] - before[1]}))


globals()[sys.argv[1]](*sys.argv[2:])
