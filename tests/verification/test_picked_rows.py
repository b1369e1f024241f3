"""End-to-end detectors, whose rows change places when they are rounded."""

import numpy as np
import pytest

import orchestrator
from orchestrator.formats.onnx.model import load
from orchestrator.graph.passes.fp16 import to_fp16
from orchestrator.graph.reference import Reference
from orchestrator.graph.topology import reordered_outputs
from orchestrator.heads import head_for
from orchestrator.heads.rows import compare_rows
from orchestrator.options import Options
from orchestrator.verification.verifier import Verifier
from tests.support.detectors import write_detector
from tests.support.onnx_models import append_best_rows, edit_onnx, write_onnx, write_yolov8
from tests.support.requirements import require_rtx
from tests.support.shapes import shapes_model, shapes_pictures

PREPROCESSING = {"scale": 1 / 255}
BOXES = np.random.default_rng(0).uniform(1, 400, (6, 4)).astype(np.float32)


@pytest.fixture
def detector(tmp_path):
    [converted] = shapes_model().reference().save(tmp_path / "shapes.onnx")
    return append_best_rows(converted, tmp_path / "best.onnx", 300)


def test_fp16_passes_and_wrong_boxes_do_not(detector):
    model = load(detector, Options(preprocessing=PREPROCESSING))
    verifier, half = Verifier(model, None), Reference(to_fp16(model.source))
    outputs = [half(feed.tensors) for feed in verifier.feeds]
    assert head_for(None).compare_tensors(verifier.expected, outputs, "fp16").status == "failed"
    assert verifier.check_accuracy(outputs, "fp16").status == "passed"
    wider = [{"best": each["best"] * [1, 1, 1.2, 1, 1, 1, 1]} for each in outputs]
    assert "best has no match for" in verifier.check_accuracy(wider, "fp16").reason


@pytest.mark.parametrize(
    ("expected", "actual", "status"),
    [
        (BOXES, BOXES[::-1], "passed"),
        (BOXES, BOXES[1:], "passed"),
        (BOXES[:1], BOXES[:2], "passed"),
        (BOXES, BOXES[3:], "failed"),
        (BOXES, BOXES[:, :3], "failed"),
        (BOXES, BOXES * np.nan, "failed"),
        (BOXES[:0], BOXES, "failed"),
        (np.pad(BOXES, [(0, 300), (0, 0)]), np.zeros((306, 4)), "failed"),
        (BOXES[:0], BOXES[:1], "not_run"),
        (BOXES[:1], BOXES[:0], "failed"),
        (np.pad(BOXES[:1], [(0, 9), (0, 0)]), np.zeros((10, 4)), "failed"),
        (np.c_[BOXES, 70:76], np.c_[BOXES, 71:77], "failed"),
        (np.array([[7, 100, 3]]), np.array([[100, 3, 7]]), "passed"),
        (np.array([[7, 100, 3]]), np.array([[7, 101, 3]]), "failed"),
    ],
)
def test_rows_may_move_but_not_change(expected, actual, status):
    assert compare_rows([{"y": expected}], [{"y": actual}], [1], "fp16", [["y"]]).status == status


def test_other_outputs_keep_their_order(tmp_path):
    text = """(float[1,9] x) => (float[1,3] values, int64[1,3] positions, int64[1,3] inner) {
        values, positions = TopK(x, three)
        inner = If(yes) <
            then_branch = a () => (int64[1,3] t) { v, t = TopK(x, three) },
            else_branch = b () => (int64[1,3] e) { e = Cast<to=7>(values) }>
    }"""
    model = load(write_onnx(tmp_path / "m.onnx", text, three=[3], yes=np.array(True)), Options())
    assert reordered_outputs(model.source) == {"positions", "inner"}
    verifier = Verifier(model, None)
    [right] = verifier.expected
    for name, status in (("inner", "passed"), ("positions", "failed"), ("values", "failed")):
        reversed_one = right | {name: right[name][:, ::-1]}
        assert verifier.check_accuracy([reversed_one], "fp32").status == status


def test_outputs_of_the_same_detections_are_matched_together(tmp_path):
    path = write_detector(tmp_path / "m.onnx", "detr_decoded")
    edit_onnx(path, lambda model: model.graph.output.reverse())  # It is then not recognised.
    model = load(path, Options(preprocessing=PREPROCESSING))
    assert model.layout is None
    verifier = Verifier(model, shapes_pictures(tmp_path / "samples", 2))

    def verdict(**changes):
        outputs = [
            {name: changes.get(name, np.copy)(values) for name, values in each.items()}
            for each in verifier.expected
        ]
        return verifier.check_accuracy(outputs, "fp16")

    def swap_two(values):
        return values[:, [*range(48), 49, 48]]

    assert verdict(boxes=swap_two, labels=swap_two, scores=swap_two).status == "passed"
    mixed = verdict(boxes=lambda boxes: boxes[:, ::-1], labels=lambda ids: np.roll(ids, 1))
    assert "scores, boxes, labels has no match for" in mixed.reason


def test_a_preset_is_refused_for_another_layout(detector, tmp_path):
    with pytest.raises(orchestrator.InputError, match="has been through a TopK or NMS"):
        load(detector, Options(preset="yolov5"))
    text = "(float[1,3,40,40] x) => (float[1,6,800] y) { y = Reshape(x, shape) }"
    with pytest.raises(orchestrator.InputError, match="800 values for each of 6 boxes"):
        load(write_onnx(tmp_path / "v8.onnx", text, shape=[1, 6, 800]), Options(preset="yolov5"))
    assert load(write_yolov8(tmp_path / "v8.onnx"), Options(preset="yolov8")).layout == "yolov8"


def test_int8_is_blocked_before_any_build(detector, tmp_path):
    require_rtx()
    calib = shapes_pictures(tmp_path / "calib", 10)
    [result] = orchestrator.build(
        detector, "rtx", precision="int8", calib=calib, preprocessing=PREPROCESSING, out=tmp_path
    )
    assert (result.status, "a TopK or NMS reorders 'best'" in result.reason) == ("blocked", True)


def test_a_count_is_not_joined_to_a_single_box():
    one, two = ({"boxes": BOXES[:n], "count": np.array([1])} for n in (1, 2))
    assert compare_rows([one], [two], [4], "fp16", [["boxes", "count"]]).status == "passed"
