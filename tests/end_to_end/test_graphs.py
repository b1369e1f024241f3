"""The end-to-end graph on onnxruntime, against `run`: the plain graph with the host's NMS."""

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest

import orchestrator
from orchestrate_runtime.layouts import LAYOUTS
from orchestrator.capabilities import capabilities_of
from orchestrator.end_to_end.assembly import end_to_end_graph
from orchestrator.end_to_end.interface import EndToEnd
from orchestrator.formats.onnx.model import load
from orchestrator.graph.operators import support_of
from orchestrator.graph.refusals import find_refusals
from orchestrator.options import Options
from orchestrator.planning.route import choose_route
from tests.support.caffe_ssd import write_ssd
from tests.support.data import DATA, needs_data
from tests.support.detectors import options_for, write_detector, write_yolox
from tests.support.onnx_models import write_onnx
from tests.support.shapes import SHAPES_CFG, shapes_pictures

FRAME = (320, 180)
STRETCHED = {"resize": "stretch", "color": "rgb", "scale": 1 / 255}


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    folder = shapes_pictures(tmp_path_factory.mktemp("frames"), 3)
    for path in sorted(folder.glob("*.png")):
        cv2.imwrite(str(path), cv2.resize(cv2.imread(str(path)), FRAME))
    return sorted(folder.glob("*.png"))


def model_in(layout, folder):
    if layout == "darknet":
        return SHAPES_CFG, {}
    if layout == "ssd":
        return write_ssd(folder), {"preprocessing": {"color": "bgr", "mean": 127, "scale": 0.01}}
    if layout == "yolox":
        return write_yolox(folder / "yolox.onnx"), {"layout": "yolox", "preprocessing": STRETCHED}
    return write_detector(folder / "model.onnx", layout), options_for(layout)


def outputs_of(source, images, folder, **options):
    [path] = orchestrator.convert(
        source, folder / "e2e.onnx", generation="trt11", end_to_end=True, **options
    )
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    [frame] = session.get_inputs()
    names = [output.name for output in session.get_outputs()]
    assert (frame.type, names[:4]) == (
        "tensor(uint8)",
        ["num_dets", "det_boxes", "det_scores", "det_classes"],
    )
    return dict(zip(names, session.run(None, {frame.name: np.stack(images)}), strict=True))


def assert_same(outputs, index, detections, score_error=0.01, pixels=0.5):
    count = outputs["num_dets"][index, 0]
    assert count == len(detections)
    assert not any(outputs[name][index, count:].any() for name in ("det_boxes", "det_scores"))
    for each in detections:
        gaps = np.abs(outputs["det_boxes"][index] - each.box).max(axis=1)
        row = np.argmin(gaps + (outputs["det_classes"][index] != each.class_id) * 1e3)
        assert (outputs["det_classes"][index, row], gaps[row] < pixels) == (each.class_id, True)
        assert outputs["det_scores"][index, row] == pytest.approx(each.score, abs=score_error)
        for name, points in (("det_keypoints", each.keypoints), ("det_corners", each.corners)):
            if points is not None:
                assert outputs[name][index, row] == pytest.approx(points, abs=pixels)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_head_gives_the_plain_graphs_detections(tmp_path, frames, layout):
    source, options = model_in(layout, tmp_path)
    threshold = 0.58  # No score is so near it that a grey level of the resize decides.
    wanted = orchestrator.run(source, frames, threshold=threshold, **options).images
    assert sum(len(image.detections) for image in wanted) >= 3
    for path, image in zip(frames, wanted, strict=True):
        outputs = outputs_of(
            source,
            [cv2.imread(str(path))],
            tmp_path,
            frame=FRAME,
            score_threshold=threshold,
            **options,
        )
        if "segment" in layout:  # `run` drops a detection whose mask is empty.
            count = outputs["num_dets"][0, 0]
            assert (outputs["det_coefficients"][0, :count] == [4, -2, 1]).all()
            assert outputs["prototypes"].shape == (1, 3, 32, 32)
            plain = write_detector(
                tmp_path / "boxes.onnx", layout.replace("_segment", "").replace("segment", "yolov8")
            )
            [image] = orchestrator.run(plain, path, threshold=threshold).images
        assert_same(outputs, 0, image.detections)


@pytest.mark.parametrize("resize", ["stretch", "letterbox", "pad", "crop"])
def test_each_resize_in_a_batch(tmp_path, frames, resize):
    plain = orchestrator.convert(SHAPES_CFG, tmp_path / "three.onnx", batch=3)
    source, options = (
        plain[0],
        {"layout": "darknet", "preprocessing": STRETCHED | {"resize": resize}},
    )
    wanted = orchestrator.run(source, frames, threshold=0.5, **options).images
    images = [cv2.imread(str(path)) for path in frames]
    outputs = outputs_of(source, images, tmp_path, frame=FRAME, score_threshold=0.5, **options)
    for index, image in enumerate(wanted):
        assert_same(outputs, index, image.detections)
    assert outputs["num_dets"].sum() >= 3


def test_the_threshold_the_iou_and_the_count_are_built_in(tmp_path, frames):
    image = cv2.resize(cv2.imread(str(frames[0])), (128, 128))
    cv2.imwrite(str(path := tmp_path / "small.png"), image)
    [wanted] = orchestrator.run(SHAPES_CFG, path, threshold=0.02, iou=0.95).images
    assert len(wanted.detections) > 5
    options = {"score_threshold": 0.02, "iou_threshold": 0.95, "max_detections": 5}
    outputs = outputs_of(SHAPES_CFG, [image], tmp_path, **options)
    assert outputs["det_boxes"].shape == (1, 5, 4)
    assert_same(outputs, 0, wanted.detections[:5], score_error=1e-5, pixels=1e-3)


def test_a_grey_channels_last_fp16_model_of_opset_9_with_the_engines_names(tmp_path):
    """Its one row has the mean of the pixels as its score."""
    text = """(float16[1,4,4,1] frame) => (float16[1,1,6] det_boxes) {
        mean = ReduceMean(frame)
        score = Reshape(mean, shape)
        det_boxes = Concat<axis=2>(box, score, kind) }"""
    weights = {"box": np.float16([[[1, 1, 3, 9]]]), "kind": np.float16([[[2]]])}
    source = write_onnx(tmp_path / "m.onnx", text, opset=9, shape=np.array([1, 1, 1]), **weights)
    options = {"layout": "end_to_end", "preprocessing": {"axes": "nhwc", "scale": 1 / 255}}
    outputs = outputs_of(source, [np.full((4, 4, 3), (10, 200, 90), np.uint8)], tmp_path, **options)
    grey = cv2.cvtColor(np.uint8([[[10, 200, 90]]]), cv2.COLOR_BGR2GRAY).item()
    assert outputs["det_scores"].item() == pytest.approx(grey / 255, abs=1e-3)
    assert (outputs["det_boxes"].tolist(), outputs["det_classes"].item()) == ([[[1, 1, 3, 4]]], 2)


@pytest.mark.parametrize("version", ["8.0.1", "8.2.1", "8.4.1", "8.5.2", "10.3.0", "11.1.0"])
@pytest.mark.parametrize("layout", ["pose", "oriented", "detr", "detr_decoded"])
def test_each_parser_has_the_operators(tmp_path, layout, version):
    options = Options(end_to_end=True, frame=FRAME, **options_for(layout))
    model = load(write_detector(tmp_path / "model.onnx", layout), options)
    tensorrt = capabilities_of(version)
    plain = model.graph(choose_route(model, options, tensorrt))
    graph = end_to_end_graph(plain, EndToEnd(model, options, tensorrt))
    assert find_refusals(graph, support_of(tensorrt)) == []
    assert graph.inputs[0].dtype == ("uint8" if tensorrt.at_least(8, 5) else "float32")


@needs_data
def test_yolo_fastest_gives_darknets_detections(tmp_path):
    rows = np.load(DATA / "expected/yolo-fastest-1.1-320.dog.rows.npy")
    scores = rows[:, 4] * rows[:, 6]
    kept = cv2.dnn.NMSBoxesBatched(rows[:, :4].tolist(), scores, rows[:, 5].astype(int), 0.3, 0.5)
    outputs = outputs_of(
        DATA / "darknet/trained/yolo-fastest-1.1.cfg",
        [cv2.imread(str(DATA / "expected/dog-320x320.png"))],
        tmp_path,
        score_threshold=0.3,
        iou_threshold=0.5,
    )
    assert outputs["num_dets"].item() == len(kept) == 7
    corners = np.hstack([rows[kept, :2], rows[kept, :2] + rows[kept, 2:4]]).clip(0, 1)
    assert outputs["det_classes"][0, :7].tolist() == rows[kept, 5].tolist()
    assert outputs["det_scores"][0, :7] == pytest.approx(scores[kept], abs=1e-4)
    assert outputs["det_boxes"][0, :7] / 320 == pytest.approx(corners, abs=1e-4)


@needs_data
@pytest.mark.parametrize(
    "name", ["yolo11-seg", "yolo11-pose", "yolo11-obb", "yolo11-nms", "yolo26-end2end"]
)
def test_ultralytics_own_exports(tmp_path, name):
    source, path = DATA / f"ultralytics/{name}.onnx", DATA / "ultralytics/pictures/wide.png"
    image = cv2.imread(str(path))
    [wanted] = orchestrator.run(source, path).images
    outputs = outputs_of(source, [image], tmp_path, frame=image.shape[1::-1])
    assert wanted.detections
    assert_same(outputs, 0, wanted.detections, score_error=0.02, pixels=1)
