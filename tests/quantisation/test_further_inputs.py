"""INT8 for a model that takes the image's size before the image, as DETR exports do."""

from dataclasses import replace

import numpy as np
import pytest

from orchestrator.capabilities import capabilities_of
from orchestrator.data.batches import Batcher
from orchestrator.formats.onnx.model import load
from orchestrator.options import Options, Preprocessing
from orchestrator.strategies.base import BuildInputs
from orchestrator.strategies.int8 import Int8Strategy
from tests.support.onnx_models import write_onnx
from tests.support.shapes import shapes_pictures

SIZES = np.array([[16, 16], [16, 16]], np.int64)


@pytest.fixture
def start(tmp_path, monkeypatch):
    path = write_onnx(
        tmp_path / "sized.onnx",
        """(int64[2,2] sizes, float[2,3,16,16] images) => (float[2,2] points) {
            features = Conv<kernel_shape=[16,16]>(images, kernel)
            active = Relu(features)
            flat = Flatten(active)
            fractions = Gemm<transB=1>(flat, matrix)
            sides = Cast<to=1>(sizes)
            points = Mul(fractions, sides)
        }""",
        kernel=(16, 3, 16, 16),
        matrix=(2, 16),
    )
    preprocessing = Preprocessing(scale=1 / 255)
    model = replace(load(path, Options()), preprocessing=preprocessing)
    batcher = Batcher("images", (2, 3, 16, 16), "float32", preprocessing, {"sizes": SIZES})
    monkeypatch.setattr(type(model), "batcher", lambda *_: batcher)

    def start(tensorrt, max_drop):
        calib = shapes_pictures(tmp_path / "calib", 20)
        options = Options(precision="int8", calib=calib, max_drop=max_drop)
        route = model.route(tensorrt, options)
        inputs = BuildInputs(model, route, model.graph(route), tmp_path, tmp_path / "store")
        return Int8Strategy(options).start(inputs)

    return start


def test_the_job_carries_the_constants(start):
    build = start(capabilities_of("8.5.2"), max_drop=50)
    attempt = build.first()
    constants = attempt.inputs[attempt.calibration["constants"].removeprefix("in/")]
    for file in (constants, *build.feeds()):
        np.testing.assert_array_equal(np.load(file)["sizes"], SIZES)


def test_the_host_calibrates_simulates_and_judges_with_them(start, tmp_path):
    build = start(capabilities_of("1.7", rtx=True), max_drop=0)
    report = build.judge(build.first(), tmp_path, None, None)
    assert len(report.fp16_layers) == 1
    assert (report.judged_on, report.accuracy.pictures) == ("onnxruntime", 4)
    assert 50 < report.accuracy.int8 < 100
