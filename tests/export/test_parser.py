"""The exported parser, built by the exported Makefile.

ORCHESTRATE_TEST_DEEPSTREAM names a real DeepStream to use in place of the stand-in header.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from orchestrator.heads import HEADS, head_for
from orchestrator.heads.segment import SegmentHead
from orchestrator.options import Size
from tests.support.exports import PICTURE, export_one
from tests.support.requirements import compile_library, require

HERE = Path(__file__).parent
DEEPSTREAM = os.environ.get("ORCHESTRATE_TEST_DEEPSTREAM", HERE / "deepstream")
SIZE = Size(96, 64)
THRESHOLDS = np.array([0.3, 0.1, 0.5])
LAYOUTS = [layout for layout, head in HEADS.items() if head.deepstream_parser]
MASK_LAYOUTS = [layout for layout in LAYOUTS if isinstance(HEADS[layout], SegmentHead)]
ROWS = 500
# One library serves every test, so a layout's outputs take these names, in order.
OUTPUTS = ('boxes"\\??/\n', "é scores", "labels")
CONSTANTS = {'sizes");': [96, 64], "mask": [1], "scale": [0.25, 1e-7]}
DATA_TYPES = {"float32": 0, "float16": 1, "int32": 3, "int64": 4}
PLUGIN = (
    '#include <stdio.h>\n__attribute__((constructor)) void f(void) { fputs("plugin", stderr); }'
)


@pytest.fixture(scope="module")
def call(tmp_path_factory):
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
            inputs=PICTURE | dict.fromkeys(CONSTANTS, (1, 2)),
            outputs={OUTPUTS[2]: (1, 9), OUTPUTS[1]: (1, 9), OUTPUTS[0]: (1, 9, 4)},
            layout="detr_decoded",
            constants=CONSTANTS,
            plugins={"libyolo_layer.so": plugin.read_bytes()},
        ).folder
    flags = [f"DEEPSTREAM={DEEPSTREAM}", "CXXFLAGS=-O1 -Wall -Wextra -Werror"]
    subprocess.run(["make", "-s", "-C", built, *flags], check=True)
    library = built.rename(folder / "moved") / "libparser.so"

    def call(function, layers, size=SIZE):
        arguments = [*size, ",".join(map(str, THRESHOLDS))]
        for name, layer in layers.items():
            arguments += [name, DATA_TYPES[layer.dtype.name], ",".join(map(str, layer.shape))]
        return subprocess.run(
            [driver, library, function, *map(str, arguments)],
            input=b"".join(layer.tobytes() for layer in layers.values()),
            capture_output=True,
        )

    return call


@pytest.fixture
def parse(call):
    """The outputs are given in another order than the head's, after one that it does not read."""

    def parse(layout, *outputs, size=SIZE):
        typed = [each.astype(np.float32) if each.dtype == float else each for each in outputs]
        layers = dict(reversed(list(zip(OUTPUTS, typed, strict=False))))
        return call(HEADS[layout].deepstream_parser, {"count": np.int32([1]), **layers}, size)

    return parse


def objects_of(done):
    """Class, score and edges; then a mask's height, width and values."""
    assert done.returncode == 0, done.stderr
    return [np.array(line.split(), float) for line in done.stdout.splitlines()]


def random_outputs(layout, rows=ROWS):
    random = np.random.default_rng(0)
    places, sides = random.uniform(-0.3, 1.1, (rows, 2)), random.uniform(0.05, 0.5, (rows, 2))
    scores, classes = random.random((rows, 4)), random.integers(0, 3, (rows, 1))
    score, logits, weights = scores[:, :1], 8 * scores - 5, random.normal(size=(rows, 32))
    fractions, edges = np.hstack([places, sides]), np.hstack([places, places + sides])
    pixels, corners = fractions * (*SIZE, *SIZE), edges * (*SIZE, *SIZE)
    prototypes = random.normal(0, 0.3, (32, 16, 24))
    return {
        "darknet": [np.hstack([fractions, score, classes, scores[:, 1:2]]).reshape(-1, 1, 1)],
        "ssd": [np.hstack([0 * classes, classes, score, edges])[None]],
        "yolov5": [np.hstack([pixels, scores])],
        "yolox": [np.hstack([3 * places, 6 * sides - 1, scores])],
        "yolov8": [np.hstack([pixels, scores[:, :3]]).T],
        "segment": [np.hstack([pixels, scores[:, :3], weights]).T, prototypes],
        "end_to_end": [np.hstack([corners, score, classes])],
        "end_to_end_segment": [np.hstack([corners, score, classes, weights]), prototypes],
        "rtdetr": [np.hstack([fractions, score, classes])],
        "rtdetr_scores": [np.hstack([fractions, scores[:, :3]])],
        "detr": [fractions, logits + 100],  # Too large for a plain exp.
        "detr_sigmoid": [fractions, logits[:, :3]],
        "detr_decoded": [corners, score.ravel(), classes.ravel()],
    }[layout]


def candidates(layout, outputs, size=SIZE):
    found = head_for(layout).candidates(dict(zip(OUTPUTS, outputs, strict=False)), size)
    return found.select(found.scores >= THRESHOLDS[found.classes])


def visible(found, size=SIZE):
    """Those that lie partly inside the input, and their classes, scores and clipped boxes."""
    boxes = found.boxes.clip(0, 1) * (*size, *size)
    kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return found.select(kept), np.column_stack([found.classes, found.scores, boxes])[kept]


@pytest.mark.parametrize("layout", sorted({*LAYOUTS} - {*MASK_LAYOUTS, "yolox"}))
def test_it_gives_the_boxes_that_engines_are_verified_by(parse, layout):
    outputs = random_outputs(layout)
    _, expected = visible(candidates(layout, outputs))
    assert 100 < len(expected) < ROWS
    np.testing.assert_allclose(objects_of(parse(layout, *outputs)), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("size", "rows"), [(Size(96, 64), 126), (Size(192, 128), 510), (Size(100, 70), 126)]
)
def test_yolox_boxes_are_decoded_on_three_or_four_grids(parse, size, rows):
    outputs = random_outputs("yolox", rows)
    _, expected = visible(candidates("yolox", outputs, size), size)
    assert rows / 4 < len(expected) < rows
    np.testing.assert_allclose(objects_of(parse("yolox", *outputs, size=size)), expected, atol=1e-3)
    for wrong in (rows - 1, rows + 2):
        assert parse("yolox", *random_outputs("yolox", wrong), size=size).returncode == 1


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32"])
def test_labels_may_have_any_of_three_types(parse, dtype):
    boxes, labels = np.tile([1.0, 2, 3, 4], (3, 1)), np.array([[2], [0], [1]], dtype)
    objects = objects_of(parse("detr_decoded", boxes, np.ones(3), labels))
    assert [each[0] for each in objects] == [2, 0, 1]


@pytest.mark.parametrize("rows", [200, 1000])  # The second has more than nvinfer's `topk`.
@pytest.mark.parametrize("layout", MASK_LAYOUTS)
def test_it_gives_a_segmenters_detections_and_masks(parse, layout, rows):
    head, outputs = head_for(layout), random_outputs(layout, rows)
    found = candidates(layout, outputs).best_first()
    found = (
        found.select(slice(300)) if head.includes_nms else head.decoder.suppress(found, 0.5, 300)
    )
    found, expected = visible(found)
    objects = objects_of(parse(layout, *outputs))
    assert len(objects) > 50
    np.testing.assert_allclose([each[:6] for each in objects], expected, atol=1e-4)

    for each, logits in zip(objects, found.mask_logits(), strict=True):
        left, top, right, bottom = each[2:6] / 4
        mask = each[8:].reshape(each[6:8].astype(int))
        assert mask.shape == pytest.approx(each[[5, 4]] - each[[3, 2]] + 0.5, abs=0.51)
        xs = np.linspace(left, right, 2 * mask.shape[1] + 1, dtype=np.float32)[1::2] - 0.5
        ys = np.linspace(top, bottom, 2 * mask.shape[0] + 1, dtype=np.float32)[1::2] - 0.5
        inside = cv2.remap(
            logits, *np.meshgrid(xs, ys), cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
        )
        # OpenCV rounds places to 1/32 of a pixel.
        np.testing.assert_allclose(mask, 1 / (1 + np.exp(-inside)), atol=0.05)


def test_it_drops_unknown_classes_and_nans(parse):
    rows = np.tile([0, 1, 0.9, 0.25, 0.25, 0.5, 0.5], (10, 1))
    rows[range(6), range(1, 7)] = np.nan
    rows[6:9, 1] = -1, 3, 1e30
    np.testing.assert_equal(objects_of(parse("ssd", rows)), [[1, 0.9, 24, 16, 48, 32]])


def test_a_mask_stays_inside_the_prototypes_whatever_its_box(parse):
    boxes = [[np.nan, 0, 9, 9], [-np.inf, -np.inf, np.inf, np.inf], [95.9, 63.9, 1e30, 1e30]]
    rows = np.hstack([boxes, np.ones((3, 3))])
    objects = objects_of(parse("end_to_end_segment", rows, np.zeros((1, 16, 24))))
    assert [(*each[6:8], *{*each[8:]}) for each in objects] == [(64, 96, 0.5), (1, 1, 0.5)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_refuses_outputs_of_another_shape_or_type(parse, layout):
    outputs = random_outputs(layout, 126)
    shapes, types = [np.ones((4, 3)), *outputs[1:]], [each.astype(np.float16) for each in outputs]
    for wrong in (shapes, types, outputs[:-1]):
        done = parse(layout, *wrong)
        assert done.returncode == 1
        assert b"do not fit this parser" in done.stderr


def test_constants_fill_their_inputs_for_the_whole_batch(call):
    layers = [np.zeros(2, np.int64), np.zeros((3, 5), np.int32), np.zeros(2, np.float32)]
    done = call("NvDsInferInitializeInputLayers", dict(zip(CONSTANTS, layers, strict=True)))
    filled = np.int64([96, 64] * 2), np.ones(30, np.int32), np.float32([0.25, 1e-7] * 2)
    assert (done.returncode, done.stdout) == (0, b"".join(each.tobytes() for each in filled))


@pytest.mark.parametrize(("name", "dtype"), [("other", "float32"), ("mask", "float16")])
def test_an_input_that_it_cannot_fill_is_named(call, name, dtype):
    done = call("NvDsInferInitializeInputLayers", {name: np.zeros(2, dtype)})
    assert done.returncode == 1
    assert f"cannot fill the input {name}".encode() in done.stderr


def test_opening_it_loads_the_engines_plugin(parse):
    assert parse("darknet", np.zeros(7)).stderr == b"plugin"
