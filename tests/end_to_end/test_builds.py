"""`build --end-to-end` against the TensorRT double, which computes both NMS plugins."""

from pathlib import Path

import numpy as np
import pytest

import orchestrator
from orchestrate_runtime.detections import Detections
from orchestrator import Blocked, InputError
from orchestrator.capabilities import capabilities_of
from orchestrator.end_to_end.interface import EndToEnd
from orchestrator.heads import head_for
from orchestrator.heads.final_matching import HostDetections, match_final_detections
from orchestrator.options import Options
from orchestrator.verification.end_to_end import EndToEndVerifier
from tests.building.conftest import board, project  # noqa: F401
from tests.support.caffe_ssd import write_ssd
from tests.support.cli import orchestrate
from tests.support.detectors import write_detector
from tests.support.gpu_box import build_on, gpu_box
from tests.support.onnx_models import write_classifier
from tests.support.requirements import require_rtx, slow
from tests.support.shapes import SHAPES_CFG, shapes_model, shapes_pictures

PASSED = ("bindings", "accuracy", "detections", "latency")


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return shapes_pictures(tmp_path_factory.mktemp("samples"), 4)


@pytest.mark.parametrize(
    ("version", "layout", "nms", "dtype"),
    [
        ("8.2.1.8", "pose", "BatchedNMSDynamic_TRT", "float32"),
        ("8.5.2.2", "segment", "EfficientNMS_TRT", "uint8"),
        pytest.param("8.4.1.5", "oriented", "Fast NMS", "float32", marks=slow),
        pytest.param("10.3.0", "yolov5", "EfficientNMS_TRT", "uint8", marks=slow),
        pytest.param("10.3.0", "detr_decoded", None, "uint8", marks=slow),
        ("11.1.0.106", "yolov8", "NonMaxSuppression", "uint8"),
    ],
)
def test_each_version_has_its_own_nms_and_input(tmp_path, samples, version, layout, nms, dtype):
    target, _ = gpu_box(tmp_path, version)
    source = write_detector(tmp_path / "net.onnx", layout)
    result = build_on(target, source, tmp_path, end_to_end=True, frame="200x150", samples=samples)

    manifest = result.manifest
    assert result.engine.name == "net-e2e-200x150.engine", result.reason
    assert [manifest.checks[name].status for name in PASSED] == ["passed"] * 4
    assert manifest.checks["detections"].figures["detections"] >= 4
    frame = manifest.engine.tensors[0]
    assert (manifest.end_to_end.nms, frame.dtype, frame.shape) == (nms, dtype, (1, 150, 200, 3))
    assert any("no uint8 input" in text for text in manifest.warnings) == (dtype != "uint8")
    assert not any("obeys" in text for text in manifest.warnings)
    assert manifest.checks["latency"].figures["cuda_graph"] == (nms != "NonMaxSuppression")


def test_from_the_command_to_triton(board, samples):  # noqa: F811
    flags = ("--model", SHAPES_CFG, "--target", "gate", "--samples", samples)
    orchestrate("build", *flags)
    said = orchestrate("build", *flags, "--end-to-end", "--batch", 2, "--dla", 0).stdout
    assert "resized frames to 100 boxes, scores from 0.25, EfficientNMS_TRT at IoU 0.7" in said
    assert "dla placement passed" in said
    on_gpu = " ".join(board.double.builds()[-1]["on_gpu"])
    assert all(name in on_gpu for name in ("preprocess/Transpose", "nms/EfficientNMS"))
    assert "shapes for gate: cached" in orchestrate("build", *flags).stdout

    engine = Path("engines/gate/shapes-dla0-e2e-b2.trt")
    assert {check.status for check in orchestrator.verify(engine).values()} == {"passed"}
    [exported] = orchestrator.export_engines(engine, "triton", "repository")
    config = (exported.folder / "config.pbtxt").read_text()
    assert 'name: "frame"\n  data_type: TYPE_UINT8\n  dims: [2, 128, 128, 3]' in config
    assert 'name: "num_dets"\n  data_type: TYPE_INT32\n  dims: [2, 1]' in config
    assert "BGR frames resized to 128x128 (stretch)" in exported.next_steps[1]
    with pytest.raises(Blocked, match="nvinfer does its own preprocessing"):
        orchestrator.export_engines(engine, "deepstream", "nvinfer")

    board.double.set(wrong_outputs=0.2)
    assert orchestrator.verify(engine)["accuracy"].status == "failed"


@pytest.mark.parametrize("version", ["8.5.2.2", pytest.param("11.1.0.106", marks=slow)])
def test_int8_is_calibrated_on_the_host_and_gated_on_its_detections(tmp_path, version):
    target, double = gpu_box(tmp_path, version)
    images = shapes_pictures(tmp_path / "images", 40)
    options = {"precision": "int8", "calib": images, "labels": images, "max_drop": 5}
    result = build_on(target, SHAPES_CFG, tmp_path, end_to_end=True, frame="192x144", **options)

    assert result.status == "built", result.reason
    report = result.manifest.checks["int8"].figures
    assert (report["judged_on"], report["calibration"]["source"]) == ("engine", "host")
    assert min(report["accuracy"]["fp32"], report["accuracy"]["int8"]) > 80
    assert report["int8_share"] > 0.5
    assert not double.builds()[-1].get("calibration_batches")


def test_an_ssd_takes_the_onnx_route(tmp_path):
    target, _ = gpu_box(tmp_path, "8.5.2.2")
    options = {"end_to_end": True, "preprocessing": {"mean": 127, "scale": 0.01}}
    manifest = build_on(target, write_ssd(tmp_path), tmp_path, **options).manifest
    assert (manifest.build.route, manifest.checks["accuracy"].status) == ("onnx", "passed")


def test_with_nothing_to_detect_it_is_not_called_checked(tmp_path):
    target, _ = gpu_box(tmp_path, "8.5.2.2")
    manifest = build_on(
        target, SHAPES_CFG, tmp_path, end_to_end=True, score_threshold=0.99
    ).manifest
    assert manifest.checks["accuracy"].status == "not_run"
    assert "give --samples images with objects" in manifest.warnings[-1]


def test_rtx_builds_a_detector_that_needs_no_nms(tmp_path):
    require_rtx()
    results = [
        orchestrator.build(
            write_detector(tmp_path / f"{layout}.onnx", layout),
            "rtx",
            out=tmp_path,
            end_to_end=True,
            frame="640x360",
        )[0]
        for layout in ("rtdetr_scores", "oriented", "yolov8")
    ]
    assert [result.status for result in results] == ["built", "built", "blocked"]
    assert "neither an NMS plugin nor NonMaxSuppression" in results[2].reason


def swapped_sides(outputs):
    outputs["det_boxes"] = outputs["det_boxes"][..., [1, 0, 3, 2]]


def lost_best(outputs):
    for name in ("det_boxes", "det_scores", "det_classes"):
        outputs[name][0] = np.roll(outputs[name][0], -1, axis=0)
        outputs[name][0, -1] = 0
    outputs["num_dets"] = (outputs["num_dets"] - 1).clip(min=0)


def other_classes(outputs):
    outputs["det_classes"] = 2 - outputs["det_classes"]


def miscounted(outputs):
    outputs["num_dets"] //= 2


def repeated_best(outputs):
    if outputs["num_dets"].item():
        for name in ("det_boxes", "det_scores", "det_classes"):
            outputs[name][0] = outputs[name][0, 0]
        outputs["num_dets"][...] = 100


def empty(outputs):
    for values in outputs.values():
        values[...] = 0


def engine_of(**options):
    options = Options(end_to_end=True, **options)
    return EndToEnd(shapes_model(), options, capabilities_of("8.5.2"))


@pytest.mark.parametrize(
    "spoil", [swapped_sides, lost_best, other_classes, miscounted, repeated_best, empty]
)
def test_verification_finds_wrong_detections(samples, spoil):
    engine = engine_of(frame="200x150")
    verifier = EndToEndVerifier(engine, samples)
    outputs = [engine.reference(feed.tensors) for feed in verifier.feeds]
    assert verifier.check_accuracy(outputs, "fp16").status == "passed"
    for each in outputs:
        spoil(each)
    assert verifier.check_accuracy(outputs, "fp16").status == "failed"


@pytest.mark.parametrize(
    ("asked", "built", "words"),
    [
        ({}, {"iou_threshold": 1}, "NMS should have dropped"),
        ({"max_detections": 5}, {"iou_threshold": 1}, "NMS should have dropped"),
        ({"iou_threshold": 0.95}, {"iou_threshold": 0.5}, "have no match"),
        ({}, {"score_threshold": 0.01, "iou_threshold": 0.95}, "under the threshold"),
        ({}, {"score_threshold": 0.9999}, "have no match"),
    ],
)
def test_verification_finds_another_nms_than_was_asked_for(samples, asked, built, words):
    verifier = EndToEndVerifier(engine_of(**asked), samples)
    outputs = [engine_of(**asked | built).reference(feed.tensors) for feed in verifier.feeds]
    assert words in verifier.check_detections(outputs, "fp32").reason


def test_a_score_on_the_models_own_threshold_may_fall_on_either_side():
    boxes = np.array([[0.1, 0.1, 0.3, 0.3], [0.5, 0.5, 0.9, 0.9]])
    both = Detections(boxes, np.array([0.9, 0.251]), np.array([0, 1]))
    one, options = both.select(slice(1)), Options(end_to_end=True, score_threshold=0.1)
    for host, got in ((one, both), (both, one)):
        images = [(HostDetections(host, host, (0, 0, 1, 1)), got)]
        check = match_final_detections(head_for("end_to_end"), images, options, "fp16")
        assert check.status == "passed"


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"frame": "1920x1080", "end_to_end": False}, InputError, "--frame needs --end-to-end"),
        ({"max_detections": 5, "end_to_end": False}, InputError, "--max-detections needs"),
        ({"score_threshold": 0}, InputError, "--score-threshold"),
        ({"max_detections": 5000}, InputError, "--max-detections"),
        ({"decode": "plugin"}, Blocked, "which --decode plugin rules out"),
        ({"dla": 0, "dla_strict": True}, Blocked, "which --dla-strict rules out"),
        ({"generation": "trt7"}, Blocked, "needs TensorRT 8"),
    ],
)
def test_what_cannot_be_built_says_why(tmp_path, options, error, words):
    with pytest.raises(error, match=words):
        orchestrator.convert(SHAPES_CFG, tmp_path / "m.onnx", **({"end_to_end": True} | options))


def test_it_is_only_for_detectors_of_one_shape_whose_boxes_need_it(tmp_path):
    def refusal(source, **options):
        with pytest.raises(InputError) as caught:
            orchestrator.check(source, end_to_end=True, **options)
        return caught.value.cause

    classifier = write_classifier(tmp_path / "classifier.onnx", "1,3,8,8")
    assert "declares no detector's output layout" in refusal(classifier, preset="imagenet")
    assert "which --raw-outputs" in refusal(write_ssd(tmp_path), raw_outputs=True)
    final = write_detector(tmp_path / "final.onnx", "end_to_end")
    assert "--iou-threshold would do nothing" in refusal(final, iou_threshold=0.5)
    dynamic = write_classifier(tmp_path / "dynamic.onnx", "N,3,8,8")
    options = {"layout": "darknet", "preprocessing": {}, "shape": "x=1x3x8x8:2x3x8x8:4x3x8x8"}
    assert "one input shape" in refusal(dynamic, **options)
