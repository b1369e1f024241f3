"""Caffe-SSD: its rows against OpenCV's, its refusals, and its route to each TensorRT."""

import cv2
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from orchestrator.capabilities import capabilities_of
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.caffe.model import load
from orchestrator.graph.reference import Reference
from orchestrator.heads.matching import ImageOutputs, match_detections
from orchestrator.options import Options, Preprocessing, Size
from tests.support.caffe import declare_input, layer, write_caffe
from tests.support.caffe_layers import opencv_output
from tests.support.caffe_ssd import SHAPE, opencv_rows, ssd_prototxt, write_ssd
from tests.support.data import DATA, needs_data

IMAGE = np.random.default_rng(0).uniform(-1, 1, SHAPE).astype(np.float32)
BLANK = np.zeros((1, 3, 32, 32), np.float32)
ENDING = 'layer { name: "DetectionOutput'
RECTIFIED_PRIORS = layer("ReLU", bottom="priors", top="priors")
VARIANTS = {
    "as MobileNet-SSD": {},
    "no flip": {"priors": {"flip": "false"}, "per_cell": 3},
    "repeated ratios": {"priors": {"aspect_ratio": [2, 1, 3, 2]}, "per_cell": 6},
    "no max_size": {"priors": {"max_size": None}, "per_cell": 3},
    "two sizes": {"priors": {"min_size": [8.5, 16], "max_size": [12, 28]}, "per_cell": 8},
    "clipped priors": {"priors": {"clip": "true"}},
    "step": {"priors": {"step": 7}},
    "step by axis": {"priors": {"step_h": 7, "step_w": 9}},
    "offset": {"priors": {"offset": 0.25}},
    "four variances": {"priors": {"variance": [0.1, 0.2, 0.3, 0.4]}},
    "one variance": {"priors": {"variance": 0.3}},
    "corners": {"detection": {"code_type": "CORNER"}, "priors": {"variance": 0.01}},
    "boxes by class": {"detection": {"share_location": "false"}},
    "boxes by class, no background": {
        "detection": {"share_location": "false", "background_label_id": -1}
    },
    "background in the middle": {"detection": {"background_label_id": 2}},
    "clipped boxes": {"detection": {"clip": "true"}},
    "few kept": {"detection": {"keep_top_k": 7}},
    "few candidates": {"nms": {"top_k": 4}},
    "every candidate": {"nms": {"top_k": None}, "detection": {"confidence_threshold": 0.05}},
    "more rows than priors": {"detection": {"keep_top_k": 400, "confidence_threshold": 0.001}},
    "strict NMS": {"nms": {"nms_threshold": 0.1}},
}


def model_of(folder, options=None, **changes):
    return load(write_ssd(folder, ssd_prototxt(**changes)), options or Options())


def graph_for(model, tensorrt):
    return model.graph(model.route(capabilities_of(tensorrt), Options(route="onnx")))


def used_rows(graph):
    outputs = Reference(graph)({"data": IMAGE})
    assert list(outputs) == ["detection_out", "keep_count"]
    used, unused = np.split(outputs["detection_out"][0, 0], [int(outputs["keep_count"].item())])
    assert (unused == [0, -1, 0, 0, 0, 0, 0]).all()
    return used


def assert_same_rows(actual, expected):
    """In any order, since rounding can swap two scores."""
    assert len(actual) == len(expected) > 5
    gaps = np.abs(actual[:, None] - expected).max(axis=2)
    assert max(gaps.min(axis=0).max(), gaps.min(axis=1).max()) < 1e-4


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_rows_are_opencvs(tmp_path, variant):
    graph = graph_for(model_of(tmp_path, **VARIANTS[variant]), "10.3")
    onnx.checker.check_model(graph.to_proto(), full_check=True)
    rows = used_rows(graph)
    assert_same_rows(rows, opencv_rows(tmp_path / "ssd.prototxt", IMAGE))
    assert (np.diff(rows[:, 2]) <= 0).all()
    if VARIANTS[variant]:
        usual = used_rows(model_of(tmp_path).reference())
        assert rows.shape != usual.shape or np.abs(rows - usual).max() > 1e-2


def test_with_no_background_class_0_is_detected_too(tmp_path):
    """OpenCV fails on -1 with shared boxes, but an id past the last class means the same to it."""
    rows = used_rows(model_of(tmp_path, detection={"background_label_id": -1}).reference())
    (prototxt := tmp_path / "ssd.prototxt").write_text(
        ssd_prototxt(detection={"background_label_id": 9})
    )
    assert_same_rows(rows, opencv_rows(prototxt, IMAGE))
    assert 0 in rows[:, 1]


def test_variances_that_are_encoded_in_the_target_count_as_1(tmp_path):
    encoded = model_of(tmp_path, detection={"variance_encoded_in_target": "true"}).reference()
    prototxt = write_ssd(tmp_path, ssd_prototxt(priors={"variance": 1}))
    assert_same_rows(used_rows(encoded), opencv_rows(prototxt, IMAGE))


def run_with_plugin(graph):
    """BatchedNMSDynamic_TRT as its README describes it, with OpenCV's NMS."""
    proto = graph.to_proto()
    (node,) = (node for node in proto.graph.node if node.domain)
    fields = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    del proto.graph.node[list(proto.graph.node).index(node) :], proto.graph.output[:]
    del proto.graph.value_info[:]
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, node.input))
    [boxes], [scores] = ReferenceEvaluator(proto).run(None, {"data": IMAGE})
    assert fields["keepTopK"] <= fields["topK"] <= len(boxes)
    assert boxes.shape[1] == (1 if fields["shareLocation"] else fields["numClasses"])
    assert (fields["clipBoxes"], fields["backgroundLabelId"]) == (0, -1)
    found = []
    for column in range(fields["numClasses"]):
        corners = boxes[:, 0 if fields["shareLocation"] else column]
        limits = fields["scoreThreshold"], fields["iouThreshold"]
        sized = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
        kept = cv2.dnn.NMSBoxes(sized.tolist(), scores[:, column], *limits, top_k=fields["topK"])
        found += [[0, column + 1, scores[i, column], *corners[i]] for i in kept]
    return np.array(sorted(found, key=lambda row: -row[2])[: fields["keepTopK"]])


@pytest.mark.parametrize(
    "variant", ["as MobileNet-SSD", "boxes by class", "few candidates", "more rows than priors"]
)
def test_tensorrt_8s_plugin_is_given_what_it_needs_for_those_rows(tmp_path, variant):
    rows = run_with_plugin(graph_for(model_of(tmp_path, **VARIANTS[variant]), "8.2.1"))
    assert_same_rows(rows, opencv_rows(tmp_path / "ssd.prototxt", IMAGE))


@pytest.mark.parametrize("variant", ["as MobileNet-SSD", "one variance", "repeated ratios", "step"])
def test_the_files_for_tensorrts_caffe_parser_mean_the_same(tmp_path, variant):
    model = model_of(tmp_path, **VARIANTS[variant])
    source = model.native_source(model.route(capabilities_of("7.1.3"), Options()), tmp_path)
    handed = source.files["model.prototxt"]
    text = handed.read_text()
    assert source.source.outputs == ["detection_out", "keep_count"]
    assert text.count("variance: ") == 8
    assert 'type: "Flatten"' not in text
    handed.write_text(text.replace('top: "keep_count"', ""))  # OpenCV takes only one top.
    assert_same_rows(opencv_rows(handed, IMAGE), opencv_rows(tmp_path / "ssd.prototxt", IMAGE))


def test_the_native_routes_clipped_boxes_match_the_reference(tmp_path):
    model = model_of(tmp_path, priors={"min_size": 100, "max_size": 120})
    rows = used_rows(model.reference())
    clipped = np.hstack([rows[:, :3], rows[:, 3:].clip(0, 1)])
    image = ImageOutputs({"rows": rows}, {"rows": clipped}, Size(64, 48))
    assert match_detections(model.head, [image], "fp32").status == "passed"


def test_a_prototxt_that_was_adapted_for_tensorrt_keeps_its_second_top(tmp_path):
    text = ssd_prototxt().replace('top: "detection_out"', 'top: "detection_out" top: "count"')
    outputs = load(write_ssd(tmp_path, text), Options()).reference().outputs
    assert [(spec.name, spec.shape) for spec in outputs] == [
        ("detection_out", (1, 1, 100, 7)),
        ("count", (1, 1, 1, 1)),
    ]


@pytest.mark.parametrize("tensorrt", ["5.1.6", "7.1.3", "10.3"])
def test_raw_outputs_hold_every_detection(tmp_path, tensorrt):
    model = model_of(tmp_path, Options(raw_outputs=True))
    [boxes], [scores] = Reference(graph_for(model, tensorrt))({"data": IMAGE}).values()
    assert (boxes.shape, scores.shape, model.layout) == ((240, 4), (240, 3), None)
    rows = opencv_rows(tmp_path / "ssd.prototxt", IMAGE)
    priors = np.abs(rows[:, None, 3:] - boxes).max(axis=2).argmin(axis=1)
    np.testing.assert_allclose(boxes[priors], rows[:, 3:], atol=1e-5)
    np.testing.assert_allclose(scores[priors, rows[:, 1].astype(int) - 1], rows[:, 2], atol=1e-5)


def test_corner_size_offsets_count_in_the_priors_own_size(tmp_path):
    """OpenCV lacks this `code_type`. With square priors of 16 pixels, it is CORNER scaled down."""
    square = {"max_size": None, "aspect_ratio": None}
    variances = {"CORNER_SIZE": 0.1, "CORNER": [0.1 * 16 / 64, 0.1 * 16 / 48] * 2}
    ours, _ = (
        used_rows(
            model_of(
                tmp_path,
                priors=square | {"variance": variance},
                detection={"code_type": code},
                per_cell=1,
            ).reference()
        )
        for code, variance in variances.items()
    )
    assert_same_rows(ours, opencv_rows(tmp_path / "ssd.prototxt", IMAGE))


def priors_alone(folder, parameters):
    text = declare_input(1, 3, 32, 32)
    text += layer("Pooling", "pooling_param { kernel_size: 8 stride: 8 }", top="map")
    text += layer("PriorBox", f"prior_box_param {{ {parameters} }}", "map data")
    return write_caffe(folder, text)


def priors_of(prototxt):
    (priors,) = Reference(graph_for(load(prototxt, Options()), "10.3"))({"data": BLANK}).values()
    return priors[..., 0]


def test_priors_can_be_the_output(tmp_path):
    prototxt = priors_alone(tmp_path, "min_size: 8 aspect_ratio: 3 clip: true variance: 0.2")
    np.testing.assert_allclose(priors_of(prototxt), opencv_output(prototxt, BLANK), atol=1e-6)


def test_img_size_replaces_the_inputs_size_and_priors_are_not_clipped_by_default(tmp_path):
    priors = priors_of(priors_alone(tmp_path, "min_size: 32 img_size: 64"))
    assert priors[0, 0, :4].tolist() == [-0.125, -0.125, 0.375, 0.375]


@needs_data
def test_the_shared_case_matches_opencv(tmp_path):
    # OpenCV lacks Caffe's default variance.
    expected = opencv_output(priors_alone(tmp_path, "min_size: 8 variance: 0.1"), BLANK)
    priors = priors_of(DATA / "onnx-cases" / "caffe_ssd.prototxt")
    np.testing.assert_allclose(priors, expected, atol=1e-6)


def test_opencvs_fp16_caffemodels_are_read(tmp_path):
    prototxt = write_ssd(tmp_path)
    weights = prototxt.with_suffix(".caffemodel")
    whole = tmp_path / "whole.caffemodel"
    whole.write_bytes(weights.read_bytes())
    # It takes the types of layer to shrink, and generated layers have none.
    cv2.dnn.shrinkCaffeModel(str(whole), str(weights), [""])
    assert weights.stat().st_size < 0.7 * whole.stat().st_size
    assert_same_rows(used_rows(load(prototxt, Options()).reference()), opencv_rows(prototxt, IMAGE))


def test_statistics_scores_and_boxes_stay_in_fp32(tmp_path):
    graph = model_of(tmp_path).reference()
    unpinned = {n.op_type for n in graph.proto.graph.node if n.output[0] not in graph.fp32_tensors}
    assert unpinned == {"Conv", "Relu", "Mul", "Transpose", "Reshape", "Concat"}
    assert {"fine.step1", "b", "c", "detection_out"} <= graph.fp32_tensors


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (ssd_prototxt(priors={"min_size": None}), "`min_size` is missing"),
        (ssd_prototxt(priors={"max_size": 16}), "one larger `max_size`"),
        (ssd_prototxt(priors={"variance": [0.1, 0.2]}), "one value or four"),
        (ssd_prototxt(priors={"aspect_ratio": 0}), "`aspect_ratio` must be above 0"),
        (ssd_prototxt(priors={"step": 8, "step_h": 8}), "give one `step`"),
        (ssd_prototxt(priors={"density": 2}), "`density` is not supported"),
        (ssd_prototxt(per_cell=3), "240 priors need 960 box offsets, but there are 720"),
        (ssd_prototxt().replace("num_classes: 4", "num_classes: 5"), "need 1,200 scores"),
        (ssd_prototxt(detection={"background_label_id": 4}), "does not suit `num_classes: 4`"),
        (ssd_prototxt(detection={"keep_top_k": 5000}), "`keep_top_k` must be from 1 to 3840"),
        (ssd_prototxt(detection={"normalized_bbox": "false"}), "`normalized_bbox` is not"),
        (ssd_prototxt(detection={"code_type": 0}), "`code_type` cannot be '0'"),
        (ssd_prototxt(nms={"eta": 0.9}), "adaptive NMS"),
        (ssd_prototxt() + layer("ReLU", bottom="detection_out"), "follows a DetectionOutput"),
        (ssd_prototxt().replace('"b"', '"rows"'), "a blob named 'rows'"),
        (
            ssd_prototxt().replace(ENDING, RECTIFIED_PRIORS + ENDING),
            "priors that are not supported",
        ),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_refusals_name_the_line_and_cause(tmp_path, text, words):
    prototxt = write_ssd(tmp_path)
    prototxt.write_text(text)
    with pytest.raises(InputError, match=r"ssd.prototxt:\d+") as refusal:
        load(prototxt, Options())
    assert words in refusal.value.cause


def test_options_that_do_not_apply_are_refused(tmp_path):
    with pytest.raises(InputError, match="built for batch 1"):
        model_of(tmp_path, Options(batch=2))
    with pytest.raises(InputError, match="has no DetectionOutput"):
        load(priors_alone(tmp_path, "min_size: 8"), Options(raw_outputs=True))


def test_names_and_labels_leave_out_only_a_background_that_is_class_0(tmp_path):
    (names := tmp_path / "names.txt").write_text("cat\ndog\nbird\n")
    options, tensorrt = Options(names=names, labels=tmp_path), capabilities_of("10.3")
    usual = model_of(tmp_path)
    assert usual.class_names(options) == ("cat", "dog", "bird")
    assert usual.route(tensorrt, options).name == "onnx"
    other = model_of(tmp_path, detection={"background_label_id": -1})
    with pytest.raises(InputError, match=r"3 names, but .* 4 classes"):
        other.class_names(options)
    with pytest.raises(Blocked, match="--labels needs class 0 to be the background"):
        other.route(tensorrt, options)


@pytest.mark.parametrize(
    ("name", "mean"),
    [("MobileNet-SSD", 127.5), ("VGG_coco_SSD_512x512_deploy", (104, 117, 123)), ("mine", None)],
)
def test_preprocessing_goes_by_the_networks_name_unless_it_is_declared(tmp_path, name, mean):
    prototxt = write_ssd(tmp_path, ssd_prototxt().replace("MobileNet-SSD", name))
    model = load(prototxt, Options())
    assert (model.layout, model.describe()["classes"]) == ("ssd", 4)
    assert (model.preprocessing and model.preprocessing.mean) == mean
    declared = Preprocessing(mean=1)
    assert load(prototxt, Options(preprocessing=declared)).preprocessing == declared


@pytest.mark.parametrize(
    ("variant", "tensorrt", "asked", "remedy"),
    [
        ("step", "7.1.3", "onnx", "Use --route native, or --generation trt8.*, or --raw-outputs"),
        ("step", "rtx", None, "Use --generation trt8 on a target that has it, or --raw-outputs"),
        ("few candidates", "8.5.2", None, "Use --route onnx, or"),
        ("few candidates", "7.1.3", None, "onnx with --generation trt8.*onnx with --raw-outputs"),
    ],
)
def test_a_blocked_route_names_one_that_works(tmp_path, variant, tensorrt, asked, remedy):
    tensorrt = capabilities_of("1.7", rtx=True) if tensorrt == "rtx" else capabilities_of(tensorrt)
    model = model_of(tmp_path, **VARIANTS[variant])
    with pytest.raises(Blocked, match=remedy):
        model.route(tensorrt, Options(route=asked))
    assert model.route(capabilities_of("8.0"), Options(route="onnx")).name == "onnx"
    raw = model_of(tmp_path, Options(raw_outputs=True), **VARIANTS[variant])
    assert raw.route(tensorrt, Options()).name == "onnx"


def test_the_native_route_says_that_it_clips_later(tmp_path):
    model = model_of(tmp_path, **VARIANTS["clipped boxes"])
    route = model.route(capabilities_of("7.1.3"), Options())
    assert "clipped after NMS" in route.warnings[0]
    text = model.native_source(route, tmp_path).files["model.prototxt"].read_text()
    assert "clip" not in text.partition("detection_output_param")[2]
