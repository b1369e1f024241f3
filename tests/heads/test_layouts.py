"""One trained network in every layout: each must give the detections of its darknet form."""

import numpy as np
import pytest
from onnx import helper

import orchestrator
from orchestrate_runtime.detections import Detections
from orchestrate_runtime.nms import probiou
from orchestrator.formats.onnx.model import load
from orchestrator.heads import HEADS, head_for
from orchestrator.heads.matching import ImageOutputs, match_detections
from orchestrator.options import Options, Size
from orchestrator.verification.verifier import Verifier
from tests.support.detectors import ANGLE, BEST, NAMES, SIDE, TAILS, options_for, write_detector
from tests.support.onnx_models import edit_onnx
from tests.support.requirements import require_rtx, slow
from tests.support.shapes import SHAPES_CFG, shapes_pictures


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return shapes_pictures(tmp_path_factory.mktemp("images"), 4)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {layout: write_detector(folder / f"{layout}.onnx", layout) for layout in TAILS}


def loaded(files, layout):
    return load(files[layout], Options(**options_for(layout)))


def test_every_layout_of_an_onnx_detector_is_tried():
    assert set(HEADS) - set(TAILS) == {"darknet", "ssd", "classes", "yolox"}


@pytest.mark.parametrize("layout", TAILS)
def test_the_layout_is_recognised_and_decoded(files, images, layout):
    assert loaded(files, layout).layout == layout
    # With an IoU of 1 nothing is suppressed, as in the layouts that have no NMS.
    wanted = orchestrator.run(SHAPES_CFG, images, threshold=0.5, iou=1).images
    found = orchestrator.run(files[layout], images, threshold=0.5, iou=1, **options_for(layout))
    compared = 0
    for ours, theirs in zip(found.images, wanted, strict=True):
        if "segment" not in layout:  # A detection whose mask is empty is dropped.
            assert len(ours.detections) == len(theirs.detections)
        for each in ours.detections:
            same = min(theirs.detections, key=lambda other: np.abs(other.box - each.box).max())
            if each.corners is not None:
                same = min(theirs.detections, key=lambda other: abs(other.score - each.score))
                along = each.corners[0] - each.corners[3]
                assert np.arctan2(along[1], along[0]) == pytest.approx(ANGLE, abs=1e-3)
            else:
                assert each.box == pytest.approx(same.box, abs=0.01)
            if each.keypoints is not None:
                assert each.keypoints[:, :2].ravel() == pytest.approx(same.box, abs=0.01)
            assert (each.class_id, each.score) == pytest.approx(
                (same.class_id, same.score), abs=1e-3
            )
            assert each.name == (
                NAMES[each.class_id] if TAILS[layout][2] is not None else str(each.class_id)
            )
            compared += 1
    assert compared >= 8


def spoiled(outputs, name, change):
    return [each | {name: change(each[name].copy())} for each in outputs]


def scaled(axis, part, factor):
    def change(values):
        np.moveaxis(values, axis, 0)[part] *= factor
        return values

    return change


FAULTS = [
    ("segment", "output1", np.negative),
    ("segment", "output0", scaled(1, slice(7, None), -1)),
    ("pose", "output0", scaled(1, slice(7, 9), 0.5)),
    ("pose", "output0", scaled(1, 9, 0)),
    ("oriented", "output0", scaled(1, 7, 3)),
    ("end_to_end", "output0", scaled(2, 4, 0.8)),
    ("end_to_end", "output0", scaled(2, 5, 0)),
    ("end_to_end_segment", "output0", scaled(2, slice(6, None), -1)),
    ("end_to_end_pose", "output0", scaled(2, slice(6, 8), 0.5)),
    ("end_to_end_oriented", "output0", scaled(2, 6, 3)),
    ("rtdetr", "output0", scaled(2, 2, 2)),
    ("rtdetr_scores", "output0", scaled(2, 4, 0)),
    ("detr", "pred_boxes", scaled(2, 0, 0.5)),
    ("detr_sigmoid", "labels", np.negative),
    ("detr_decoded", "boxes", lambda boxes: boxes[:, ::-1]),
    ("detr_decoded", "labels", lambda labels: np.roll(labels, 1)),
]


@pytest.mark.parametrize(("layout", "output", "change"), FAULTS)
def test_a_fault_in_any_part_fails_the_detections_and_costs_map(
    files, images, layout, output, change
):
    model = loaded(files, layout)
    verifier = Verifier(model, images)
    right = verifier.expected
    assert verifier.check_detections(right, "fp16").status == "passed"
    assert verifier.check_accuracy(right, "fp16").status == "passed"
    wrong = spoiled(right, output, change)
    assert verifier.check_detections(wrong, "fp16").status == "failed"

    fp32, int8 = ([{k: v[0] for k, v in each.items()} for each in side] for side in (right, wrong))
    size = Size(SIDE, SIDE)
    assert model.head.score(zip(fp32, fp32, strict=True), size).drop == 0
    assert model.head.distortion(fp32[1], fp32[1], size) == pytest.approx(0, abs=1e-6)
    if change.__name__ != "change" or layout != "end_to_end":  # mAP ranks, so it ignores a scale.
        accuracy = model.head.score(zip(fp32, int8, strict=True), size)
        assert max(figure.drop for figure in (accuracy, *accuracy.figures.values())) > 5


@pytest.mark.parametrize("layout", ["end_to_end", "detr_decoded"])
def test_selected_rows_may_change_places_together(files, images, layout):
    verifier = Verifier(loaded(files, layout), images)
    moved = [{name: values[:, ::-1] for name, values in each.items()} for each in verifier.expected]
    assert verifier.check_detections(moved, "fp32").status == "passed"


@pytest.mark.parametrize(("precision", "shift"), [("fp32", 0.05), ("fp16", 0.15)])
def test_boxes_that_all_lie_a_little_aside_fail(files, images, precision, shift):
    def aside(rows):
        rows[..., 0:3:2] += shift * (rows[..., 2:3] - rows[..., :1])
        return rows

    verifier = Verifier(loaded(files, "end_to_end"), images)
    check = verifier.check_detections(spoiled(verifier.expected, "output0", aside), precision)
    assert "median IoU" in check.reason


def test_a_box_with_no_area_matches_itself():
    rows = {"y": np.float32([[60, 60, 40, 40, 0.9, 0], [9, 9, 9, 30, 0.8, 1]])}
    head, size = head_for("end_to_end"), Size(100, 100)
    assert match_detections(head, [ImageOutputs(rows, rows, size)], "fp32").status == "passed"
    assert head.score([(rows, rows)], size).fp32 == 100


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_rows_out_of_nothing_fail(files, precision):
    verifier = Verifier(loaded(files, "end_to_end"), None)
    verifier.expected = spoiled(verifier.expected, "output0", np.zeros_like)
    invented = spoiled(verifier.expected, "output0", lambda rows: rows + 0.1)
    assert verifier.check_accuracy(invented, precision).status == "failed"


def test_selected_outputs_that_the_head_does_not_read_are_compared_too(tmp_path, images):
    def add_embeddings(model):
        model.graph.node.append(helper.make_node("Neg", ["output0"], ["embeddings"]))
        model.graph.output.append(helper.make_tensor_value_info("embeddings", 1, [1, BEST, 6]))

    edit_onnx(path := write_detector(tmp_path / "m.onnx", "end_to_end"), add_embeddings)
    verifier = Verifier(load(path, Options()), images)
    assert verifier.check_accuracy(verifier.expected, "fp16").status == "passed"
    lost = spoiled(verifier.expected, "embeddings", np.zeros_like)
    assert "embeddings has no match" in verifier.check_accuracy(lost, "fp16").reason


def test_with_nothing_to_detect_the_best_rows_are_still_compared(files):
    verifier = Verifier(loaded(files, "end_to_end"), None)
    faint = spoiled(verifier.expected, "output0", scaled(2, 4, 0.1))
    verifier.expected = faint
    assert "best rows match" in verifier.check_accuracy(faint, "fp16").figures["summary"]
    moved = spoiled(faint, "output0", scaled(2, slice(0, 4), 0.3))
    assert verifier.check_accuracy(moved, "fp16").status == "failed"


@slow
@pytest.mark.parametrize(
    ("layout", "measure"),
    [
        ("end_to_end_segment", "mask mAP@0.5"),
        ("pose", "keypoints mAP@0.5"),
        ("oriented", "oriented box mAP@0.5"),
        ("detr_decoded", "mAP@0.5"),
    ],
)
def test_int8_is_judged_by_the_tasks_own_measure(files, tmp_path, layout, measure):
    require_rtx()
    calib = shapes_pictures(tmp_path / "calib", 12)
    options = {"precision": "int8", "calib": calib, "max_drop": 100, **options_for(layout)}
    [result] = orchestrator.build(files[layout], "rtx", out=tmp_path, **options)
    assert result.status == "built", result.reason
    accuracy = result.manifest.check("int8").figures["accuracy"]
    assert f"{measure} against FP32's detections" in [accuracy["measure"], *accuracy["figures"]]
    assert accuracy["int8"] > 50


def test_yolox_boxes_are_offsets_from_their_cells():
    rows = np.zeros((8 * 4 + 4 * 2 + 2 * 1, 7), np.float32)
    rows[8 + 3] = [0.5, 0.25, np.log(2), 0, 0.9, 0.1, 0.8]  # Stride 8: row 1, column 3.
    rows[-1] = [0.25, 0.5, 0, np.log(0.5), 1, 0.5, 0]  # Stride 32: row 0, column 1.
    found = head_for("yolox").detect({"output": rows}, Size(64, 32))
    assert found.boxes * [64, 32, 64, 32] == pytest.approx(
        np.array([[20, 6, 36, 14], [24, 8, 56, 24]])
    )
    assert (found.classes.tolist(), found.scores) == ([1, 0], pytest.approx([0.72, 0.5]))


def test_overlaps_of_oriented_boxes():
    """Unit squares half a side apart: variance 1/12, so the Bhattacharyya distance is 3/8."""
    square = np.array([[1.0, 1], [1, 0], [0, 0], [0, 1]])
    both = Detections(
        np.ones((2, 1)) * [0, 0, 1.5, 1],
        np.ones(2),
        np.zeros(2),
        corners=np.stack([square, np.add(square, (0.5, 0))]),
    )
    apart = 1 - np.sqrt(1 - np.exp(-3 / 8))
    assert probiou(both, both) == pytest.approx(np.array([[1, apart], [apart, 1]]))
    assert head_for("oriented").similarity(both, both)[0] == pytest.approx([1, 1 / 3])
