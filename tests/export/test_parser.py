"""The exported parser, built by the exported Makefile.

ORCHESTRATE_TEST_DEEPSTREAM names a real DeepStream to use in place of the stand-in header.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from orchestrator.heads import HEADS, head_for
from orchestrator.options import Size
from tests.support.exports import DETECTIONS, export_one
from tests.support.requirements import compile_library, require

HERE = Path(__file__).parent
DEEPSTREAM = os.environ.get("ORCHESTRATE_TEST_DEEPSTREAM", HERE / "deepstream")
SIZE = Size(96, 64)
THRESHOLDS = np.array([0.3, 0.1, 0.5])
DETECTOR_LAYOUTS = [layout for layout, head in HEADS.items() if head.deepstream_parser]
ROWS = 500
PLUGIN = (
    '#include <stdio.h>\n__attribute__((constructor)) void f(void) { fputs("plugin", stderr); }'
)


@pytest.fixture(scope="module")
def call_parser(tmp_path_factory):
    require(
        sys.platform == "linux" and shutil.which("g++") and shutil.which("make"), "g++ and make"
    )
    folder = tmp_path_factory.mktemp("parser")
    plugin, driver = folder / "plugin.so", folder / "driver"
    compile_library("-xc", "-", "-o", plugin, input=PLUGIN, text=True)
    includes = [f"-I{DEEPSTREAM}/sources/includes", "-I/usr/local/cuda/include"]
    source = HERE / "parser_driver.cpp"
    subprocess.run(["g++", "-w", *includes, source, "-o", driver, "-ldl"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORCHESTRATE_HOME", str(folder / "home"))
        built = export_one(
            folder,
            "deepstream",
            file="my nét.trt",
            outputs={"count": (1, 1), **DETECTIONS},
            plugins={"libyolo_layer.so": plugin.read_bytes()},
        ).folder
    flags = [f"DEEPSTREAM={DEEPSTREAM}", "CXXFLAGS=-O1 -Wall -Wextra -Werror"]
    subprocess.run(["make", "-s", "-C", built, *flags], check=True)
    library = built.rename(folder / "moved") / "libparser.so"

    def call(layout, output):
        arguments = [*SIZE, ",".join(map(str, THRESHOLDS)), *output.shape]
        return subprocess.run(
            [driver, library, f"parse_{layout}", *map(str, arguments)],
            input=output.astype(np.float32).tobytes(),
            capture_output=True,
        )

    return call


def objects_of(done):
    assert done.returncode == 0, done.stderr
    return np.array(done.stdout.split(), float).reshape(-1, 6)


def random_output(layout):
    random = np.random.default_rng(0)
    places, sides = random.uniform(-0.3, 1.1, (ROWS, 2)), random.uniform(0.05, 0.5, (ROWS, 2))
    scores, classes = random.random((ROWS, 4)), random.integers(0, 3, (ROWS, 1))
    if layout == "darknet":
        return np.hstack([places, sides, scores[:, :1], classes, scores[:, 1:2]]).reshape(-1, 1, 1)
    if layout == "ssd":
        return np.hstack([0 * classes, classes, scores[:, :1], places, places + sides])[None]
    rows = np.hstack([places * SIZE, sides * SIZE, scores])
    return rows if layout == "yolov5" else rows[:, :-1].T


@pytest.mark.parametrize("layout", DETECTOR_LAYOUTS)
def test_it_gives_the_boxes_that_engines_are_verified_by(call_parser, layout):
    output = random_output(layout)
    found = head_for(layout).candidates({"y": output}, SIZE)
    boxes = found.boxes.clip(0, 1) * (*SIZE, *SIZE)
    kept = (found.scores >= THRESHOLDS[found.classes]) & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    assert 100 < kept.sum() < ROWS

    expected = np.column_stack([found.classes, found.scores, boxes])[kept]
    np.testing.assert_allclose(objects_of(call_parser(layout, output)), expected, atol=1e-4)


def test_it_drops_unknown_classes_and_nans(call_parser):
    rows = np.tile([0, 1, 0.9, 0.25, 0.25, 0.5, 0.5], (10, 1))
    rows[range(6), range(1, 7)] = np.nan
    rows[6:9, 1] = -1, 3, 1e30
    assert objects_of(call_parser("ssd", rows)).tolist() == [[1, 0.9, 24, 16, 48, 32]]


@pytest.mark.parametrize("layout", DETECTOR_LAYOUTS)
def test_it_refuses_an_output_of_another_shape(call_parser, layout):
    done = call_parser(layout, np.ones((4, 5)))
    assert done.returncode == 1
    assert b"does not fit this parser" in done.stderr


def test_opening_it_loads_the_engines_plugin(call_parser):
    assert call_parser("darknet", np.zeros(7)).stderr == b"plugin"
