"""A model that comes with Q/DQ nodes builds as INT8, with no calibration."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime.quantization import QuantType

import orchestrator
from orchestrator.files import sha256_of
from orchestrator.heads.tensors import TOLERANCES
from orchestrator.verification.verifier import Verifier
from tests.building.conftest import board, project  # noqa: F401
from tests.support.data import DATA, needs_data
from tests.support.detectors import write_detector
from tests.support.onnx_models import write_onnx
from tests.support.quantised import quantise, write_quantised
from tests.support.requirements import require_rtx, slow
from tests.support.shapes import shapes_model, shapes_pictures

ADVISED = {"activation_type": QuantType.QInt8, "extra_options": {"ActivationSymmetric": True}}


@pytest.fixture(autouse=True)
def model(project):  # noqa: F811
    return write_quantised(Path("q.onnx"))


def build(target, model="q.onnx", **options):
    [result] = orchestrator.build(model, target, **options)
    return result


def plan(target, model="q.onnx", **options):
    return build(target, model, dry_run=True, **options)


def test_it_builds_with_the_int8_flag_and_no_calibrator(board):  # noqa: F811
    result = build("gate")
    [job] = board.double.builds()
    assert (job["flags"], "calibration_batches" in job) == (["FP16", "INT8"], False)
    assert result.engine.name == "q.engine"
    assert result.plan.summary()["precision"] == result.manifest.build.precision == "int8"
    accuracy = result.manifest.checks["accuracy"]
    assert (accuracy.status, accuracy.figures["tolerance"]) == ("passed", 0.4)

    asked = build("gate", precision="int8")
    assert (asked.status, asked.engine.name, asked.plan.warnings) == ("cached", "q-int8.engine", ())


@slow
def test_an_error_that_calibrated_int8_may_have_fails(board):  # noqa: F811
    board.double.set(wrong_outputs=0.28)
    error = re.search(r"RMS error of (\S+), over 0.4", build("gate").reason)
    assert 0.4 < float(error[1]) < TOLERANCES["int8"].error


@slow
def test_fp32_is_for_the_other_layers(board):  # noqa: F811
    result = build("gate", precision="fp32")
    assert board.double.builds()[0]["flags"] == ["INT8"]
    assert (result.engine.name, result.manifest.build.precision) == ("q-fp32.engine", "int8")
    assert "applies only to its other layers" in result.manifest.warnings[0]


@slow
def test_a_detector_is_judged_by_its_detections(board):  # noqa: F811
    shapes, samples = shapes_model(), shapes_pictures(Path("samples"), 4)
    onnx.save(shapes.reference().to_proto(), "float.onnx")
    feeds = [feed.tensors for feed in Verifier(shapes, samples).feeds]
    quantise("float.onnx", "shapes.onnx", feeds, op_types_to_quantize=["Conv"], **ADVISED)
    declared = {"layout": "darknet", "preprocessing": shapes.preprocessing.model_dump()}
    result = build("gate", "shapes.onnx", samples=samples, **declared)
    assert result.manifest.checks["detections"].status == "passed"

    board.double.set(wrong_outputs=0.2)
    assert orchestrator.verify(result.engine)["detections"].status == "failed"


def test_real_tensorrt_builds_it_under_the_key_that_it_always_had(model):
    require_rtx()
    manifest = build("rtx", precision="int8").manifest
    assert manifest.build.precision == "int8"
    assert manifest.identity["files"] == {"onnx": sha256_of(model)}
    assert (manifest.identity["options"], manifest.identity["data"]) == ({"precision": "fp16"}, {})
    assert build("rtx").engine.name == "q.engine"


@needs_data
@pytest.mark.parametrize("options", [{}, {"precision": "int8"}])
def test_the_reported_file_is_planned_as_int8(options):
    summary = plan(
        "xavier-nx", DATA / "onnx-cases/already_quantised.onnx", **options
    ).plan.summary()
    assert (summary["precision"], summary["engine_name"]) == (
        "int8",
        "already_quantised-int8.engine" if options else "already_quantised.engine",
    )


@pytest.mark.parametrize(
    ("target", "options", "cause", "remedy"),
    [
        ("nano", {}, "no fast INT8", "the float model"),
        ("xavier-nx@4.5", {}, "need TensorRT 8", "JetPack 4.6"),
        ("xavier-nx", {"dla": 0}, "a DLA does not take", "Leave out --dla"),
        (
            "xavier-nx",
            {"precision": "int8", "calib": "."},
            "already quantised",
            "Leave out --calib",
        ),
    ],
)
def test_what_cannot_work_is_blocked(target, options, cause, remedy):
    result = plan(target, **options)
    assert result.status == "blocked"
    assert cause in result.error.cause
    assert remedy in result.error.remedy


def test_calib_alone_is_said_to_do_nothing():
    events = []
    assert plan("xavier-nx", calib=".", listener=events.append).status == "planned"
    [warning] = [event.text for event in events if event.kind == "warning"]
    assert warning.startswith("--calib does nothing for a model with Q/DQ nodes")


def test_onnxruntimes_defaults_are_blocked_and_the_advice_mends_them():
    graph = "(float[1,3,8,8] x) => (float[1,4,8,8] y) { y = Conv<kernel_shape=[1,1]>(x, w, b) }"
    source = write_onnx(Path("float.onnx"), graph, w=(4, 3, 1, 1), b=(4,))
    feeds = [{"x": np.random.default_rng(0).random((1, 3, 8, 8), np.float32)}]
    error = plan("xavier-nx", quantise(source, "q.onnx", feeds)).error
    assert "a zero point other than 0" in error.cause
    assert str(ADVISED["extra_options"]) in error.remedy

    advised = quantise(source, "q.onnx", feeds, **ADVISED)
    [sent] = orchestrator.convert(advised, "sent.onnx", target="xavier-nx")
    kernels = [t for t in onnx.load(sent).graph.initializer if len(t.dims) == 4]
    assert [tensor.data_type for tensor in kernels] == [onnx.TensorProto.FLOAT]
    before, after = (
        ReferenceEvaluator(for_reference(p)).run(None, feeds[0])[0] for p in (advised, sent)
    )
    assert after == pytest.approx(before, abs=1e-6)


def for_reference(path):
    """onnx's evaluator has Q/DQ only from opset 19."""
    return onnx.version_converter.convert_version(onnx.load(path), 19)


def test_uint8_is_blocked_before_10_and_draws_a_warning_after(model):
    write_quantised(model, np.uint8(0))
    assert "UINT8 activations (xq" in plan("xavier-nx").reason
    assert "cuts off the upper half" in plan("rtx").plan.warnings[0]


def test_quantised_weights_alone_draw_a_warning(model):
    graph = """(float[1,3,8,8] x) => (float[1,4,8,8] y) {
        wd = DequantizeLinear(w, step, zero) y = Conv<kernel_shape=[1,1]>(x, wd) }"""
    write_onnx(model, graph, w=np.ones((4, 3, 1, 1), np.int8), step=np.float32(1), zero=np.int8(0))
    planned = plan("rtx").plan
    assert "computes in floating point" in planned.warnings[0]
    assert planned.strategy.tolerance == TOLERANCES["fp16"].error


def test_a_detectors_qdq_nodes_are_not_pinned_with_its_decode():
    source = write_detector(Path("float.onnx"), "yolov8")
    feeds = [{"images": np.random.default_rng(0).random((1, 3, 128, 128), np.float32)}]
    path = quantise(source, "detector.onnx", feeds, op_types_to_quantize=["Conv"], **ADVISED)
    planned = plan("xavier-nx", path).plan
    graph = planned.model.graph(planned.route)
    pinned = {n.op_type for n in graph.proto.graph.node if n.output[0] in graph.fp32_tensors}
    assert "Sigmoid" in pinned
    assert not pinned & {"QuantizeLinear", "DequantizeLinear", "Conv"}


def test_fp8_is_not_called_int8(model):
    write_quantised(model, np.zeros((), ml_dtypes.float8_e4m3fn), opset=19)
    assert plan("rtx").plan.summary()["precision"] == "fp16"


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_convert_keeps_the_nodes(model, precision):
    [path] = orchestrator.convert(model, "out.onnx", precision=precision)
    assert [node.op_type for node in onnx.load(path).graph.node].count("DequantizeLinear") == 2
