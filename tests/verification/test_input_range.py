"""Models that do not say how they are fed, and the tolerance. onnx's evaluator computes FP16."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from orchestrator.formats.onnx.model import load
from orchestrator.graph.passes.fp16 import to_fp16
from orchestrator.options import Options
from orchestrator.verification.verifier import Verifier, accuracy_warnings
from tests.support.data import DATA, needs_data
from tests.support.onnx_models import write_onnx

EDGE = np.float32([[[[1, -1]]]])


def verifier_of(path, tolerance=None, **options):
    model = load(path, Options(**options))
    verifier = Verifier(model, None, tolerance=tolerance)
    half = ReferenceEvaluator(to_fp16(model.reference()).to_proto())
    return verifier, [{"y": half.run(None, feed.tensors)[0]} for feed in verifier.feeds]


def edge_detector(folder, grey):
    text = """(float[1,1,32,32] x) => (float[1,1,32,31] y) {
        centred = Sub(x, grey)
        y = Conv(centred, edge)
    }"""
    return write_onnx(folder / "m.onnx", text, grey=np.float32(grey), edge=EDGE)


@pytest.mark.parametrize("shared", [False, pytest.param(True, marks=needs_data)])
def test_a_model_of_raw_pixels_is_not_failed_on_values_from_0_to_1(tmp_path, shared):
    path = DATA / "onnx-cases" / "raw_pixels.onnx" if shared else edge_detector(tmp_path, 200)
    verifier, outputs = verifier_of(path)
    check = verifier.check_accuracy(outputs, "fp16")
    assert (check.status, check.figures["input_range"]) == ("passed", [0, 255])
    assert "declare its preprocessing" in accuracy_warnings({"accuracy": check})[0]
    assert (
        verifier.check_accuracy([{"y": o["y"] * 1.2} for o in outputs], "fp16").status == "failed"
    )


def test_large_pixels_do_not_hide_a_fault_that_is_not_rounding(tmp_path):
    verifier, outputs = verifier_of(edge_detector(tmp_path, 0))
    assert "input_range" not in verifier.check_accuracy(outputs, "fp16").figures
    shifted = [{"y": each["y"] + 0.2} for each in outputs]
    assert verifier.check_accuracy(shifted, "fp16").status == "failed"


def test_pixels_that_saturate_a_model_are_no_pass(tmp_path):
    text = """(float[1,1,32,32] x) => (float[1,1,32,32] y) {
        up = Add(x, far)
        down = Sub(up, far)
        y = Tanh(down)
    }"""
    verifier, outputs = verifier_of(write_onnx(tmp_path / "m.onnx", text, far=np.float32(600)))
    assert verifier.check_accuracy(outputs, "fp16").status == "failed"


def test_declared_preprocessing_settles_the_range_and_the_tolerance_can_be_set(tmp_path):
    path, scaled = edge_detector(tmp_path, 200), {"preprocessing": {"scale": 1 / 255}}
    for tolerance, status in ((None, "failed"), (1, "passed")):
        verifier, outputs = verifier_of(path, tolerance, **scaled)
        assert verifier.check_accuracy(outputs, "fp16").status == status
    verifier, outputs = verifier_of(edge_detector(tmp_path, 0), 1e-6, **scaled)
    assert "over 1e-06" in verifier.check_accuracy(outputs, "fp16").reason
