import zipfile

import numpy as np
import pytest

from orchestrator.data.npz import read_tensors, write_tensors
from orchestrator.errors import BuildFailed
from orchestrator.formats.onnx.model import load
from orchestrator.graph.graph import TensorSpec
from orchestrator.heads import head_for
from orchestrator.heads.matching import ImageOutputs, match_detections
from orchestrator.options import Options, Size
from orchestrator.values import Tensor
from orchestrator.verification.verifier import Verifier, compare_bindings
from tests.support.onnx_models import write_onnx

ROWS = np.random.default_rng(0).uniform(0.05, 0.9, (200, 7)).astype(np.float32)
ROWS[:, 5] = np.arange(200) % 80


def changed(column, change):
    rows = ROWS.copy()
    rows[:, column] = change(rows[:, column])
    return rows


@pytest.mark.parametrize(
    ("rows", "precision", "words"),
    [
        (changed(0, lambda x: x + 5e-4), "fp32", None),
        (changed(0, lambda x: x + 2e-3), "fp32", "out (left) has a largest error of 0.002"),
        (ROWS.astype(np.float16), "fp16", None),
        (changed(1, lambda y: y + ROWS[:, 3] / 2), "fp16", "out (top)"),
        (changed(4, lambda x: x * 0.9), "fp16", "out (objectness)"),
        (changed(5, lambda ids: ids + 1), "fp16", "out (class) differs in 100%"),
        (changed(2, lambda x: x * np.nan), "int8", "NaN"),
        (ROWS * 0, "int8", "relative RMS error of 1"),
        (ROWS[1:], "fp16", "should hold 1,400 values, but has 1,393"),
    ],
)
def test_raw_tensors(rows, precision, words):
    check = head_for("darknet").compare_tensors([{"out": ROWS}], [{"out": rows}], precision)
    assert check.status == ("failed" if words else "passed")
    assert (words or "") in (check.reason or "")


def test_boxes_in_pixels_do_not_hide_wrong_scores():
    expected = np.concatenate([np.full((1, 4, 9), 300.0), np.full((1, 3, 9), 0.5)], axis=1)
    wrong = expected * np.reshape([1, 1, 1, 1, 0, 0, 0], (1, 7, 1))
    assert (
        "scores"
        in head_for("yolov8").compare_tensors([{"y": expected}], [{"y": wrong}], "fp16").reason
    )


@pytest.mark.parametrize(
    ("expected", "actual", "status"),
    [
        (ROWS, changed(4, lambda x: x + 0.01), "passed"),
        (ROWS, ROWS[::-1], "passed"),
        (ROWS, changed(4, lambda x: x + 0.1), "failed"),
        (ROWS, changed(5, lambda ids: ids + 1), "failed"),
        (ROWS, changed(2, lambda width: width * 2), "failed"),
        (ROWS, ROWS * 0, "failed"),
        (ROWS * 0, ROWS, "failed"),
        (ROWS * 0, ROWS * 0, "not_run"),
    ],
)
def test_detections(expected, actual, status):
    image = ImageOutputs({"y": expected}, {"y": actual}, Size(1, 1))
    assert match_detections(head_for("darknet"), [image], "fp16").status == status


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "implicit", "status"),
    [
        ("y", (1, 10), "float32", False, "passed"),
        ("y", (10, 1, 1), "float32", True, "passed"),
        ("z", (1, 10), "float32", False, "failed"),
        ("y", (1, 11), "float32", False, "failed"),
        ("y", (1, 10, 1), "float32", False, "failed"),
        ("y", (1, 10), "float16", False, "failed"),
    ],
)
def test_bindings(name, shape, dtype, implicit, status):
    tensors = [Tensor(name=name, direction="output", dtype=dtype, shape=shape)]
    wanted = [TensorSpec("y", (1, 10), "float32")]
    assert compare_bindings([], wanted, tensors, implicit_batch=implicit).status == status


def test_tensors_may_have_any_name_but_no_pickles(tmp_path):
    path = tmp_path / "a.npz"
    write_tensors(path, {"file": ROWS, "a/b:0": ROWS[0]})
    assert list(read_tensors(path)) == ["file", "a/b:0"]
    with zipfile.ZipFile(path, "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array(member, np.array([{}]))
    with pytest.raises(BuildFailed, match="cannot be read"):
        read_tensors(path)


def test_a_reference_with_no_finite_value_is_no_pass():
    check = head_for(None).compare_tensors([{"out": ROWS * np.nan}], [{"out": ROWS}], "fp16")
    assert check.status == "not_run"


def test_background_scores_may_be_rounded_as_fp16_rounds_them():
    logits = np.random.default_rng(0).normal(-11, 1.2, (1, 80, 300))
    boxes, half = np.full((1, 4, 300), 100.0), np.float16(0.5)
    expected, actual = (
        [{"y": np.concatenate([boxes, half * np.tanh(half * values) + half], axis=1)}]
        for values in (logits, logits.astype(np.float16))
    )
    assert head_for("yolov8").compare_tensors(expected, actual, "fp16").status == "passed"


@pytest.fixture
def blind_ssd(tmp_path):
    """The exam for a model that finds nothing in any picture."""
    path = write_onnx(
        tmp_path / "ssd.onnx",
        """(float[1,3,8,8] x) => (float[1,1,2,7] y) <int64[4] s = {1, 1, 2, 7}> {
            m = ReduceMean(x)
            zero = Sub(m, m)
            y = Expand(zero, s)
        }""",
    )
    return Verifier(load(path, Options(layout="ssd", preprocessing={})), None)


def test_nan_fails_an_ssd_even_where_there_is_nothing_to_find(blind_ssd):
    nothing = np.zeros((1, 1, 2, 7), np.float32)
    assert blind_ssd.check_accuracy([{"y": nothing}], "fp16").status == "not_run"
    assert blind_ssd.check_accuracy([{"y": nothing * np.nan}], "fp16").status == "failed"


@pytest.mark.parametrize("outputs", [{}, {"y": np.zeros(5)}])
def test_the_int8_gate_is_given_no_outputs_that_it_cannot_read(blind_ssd, outputs):
    with pytest.raises(BuildFailed, match="y does not have the model's shape"):
        blind_ssd.as_reference(outputs)
