import json

import numpy as np
import onnx
import pytest

from orchestrator.capabilities import capabilities_of
from orchestrator.data.preprocessing import load_image, normalise
from orchestrator.formats.ssd.to_onnx import add_network
from orchestrator.graph.builder import GraphBuilder
from orchestrator.graph.graph import TensorSpec
from orchestrator.graph.passes.fp16 import to_fp16
from orchestrator.graph.reference import Reference
from orchestrator.options import Options
from tests.support.data import DATA, needs_data
from tests.support.ssd import EXPECTED, TRAINED, Draft, feed_of, load_ssd

pytestmark = needs_data

FIRST_FILTER = (
    "Postprocessor/BatchMultiClassNonMaxSuppression/map/while/MultiClassNonMaxSuppression"
    "/FilterGreaterThan/Greater"
)


@pytest.fixture(scope="module")
def model():
    return load_ssd(TRAINED)


@pytest.fixture(scope="module")
def person():
    return feed_of(np.load(EXPECTED)["image_rgb_uint8"])


def graph_for(model, tensorrt):
    return model.graph(model.route(capabilities_of(tensorrt), Options(route="onnx")))


def test_encodings_logits_and_anchors_are_tensorflows(model, person):
    builder = GraphBuilder("network", 13)
    for name in add_network(builder, model.detector):
        builder.output(name, (1, 1278, 4))
    outputs, expected = Reference(builder.finish())(person), np.load(EXPECTED)
    for name in ("box_encodings", "class_logits"):
        np.testing.assert_allclose(outputs[name], expected[name], atol=1e-4)
    np.testing.assert_allclose(model.detector.anchors, expected["anchors"], atol=1e-6)


@pytest.mark.parametrize("image", ["dog.jpg", "person.jpg", "horses.jpg"])
def test_detections_are_tensorflows(model, image):
    found = json.loads((DATA / "expected" / "ssd-person-cat-dog.json").read_text())["images"][image]
    expected = [[0, d["class_id"], d["score"], *d["box_ymin_xmin_ymax_xmax"]] for d in found]
    picture = load_image(DATA / "images" / image, model.preprocessing, (1, 3, 256, 256))
    feed = {"Input": normalise(picture.pixels[np.newaxis], model.preprocessing)}
    rows = Reference(model.reference())(feed)["NMS"][0, 0]
    np.testing.assert_allclose(
        rows[rows[:, 2] >= 0.3][:, [0, 1, 2, 4, 3, 6, 5]], expected, atol=1e-4
    )


@pytest.mark.parametrize(("threshold", "count"), [(0.3, 2), (0.99, 0)])
def test_unused_rows_score_zero_with_class_minus_one(tmp_path, person, threshold, count):
    path = Draft().set_operand(FIRST_FILTER, 1, threshold).save(tmp_path)
    outputs = Reference(load_ssd(path).reference())(person)
    assert outputs["NMS_1"].tolist() == [[[[count]]]]
    assert outputs["NMS"][0, 0, count:].tolist() == [[0, -1, 0, 0, 0, 0, 0]] * (100 - count)


@pytest.mark.parametrize("tensorrt", ["8.0.1", "8.5.2", "10.3.0", "11.1"])
def test_every_generation_gets_the_tensors_that_programs_expect(model, tensorrt):
    graph = graph_for(model, tensorrt)
    onnx.checker.check_model(graph.to_proto(), full_check=True)
    assert graph.inputs == [TensorSpec("Input", (1, 3, 256, 256), "float32")]
    assert graph.outputs == [
        TensorSpec("NMS", (1, 1, 100, 7), "float32"),
        TensorSpec("NMS_1", (1, 1, 1, 1), "float32"),
    ]
    operators = {node.op_type for node in graph.proto.graph.node}
    has_plugin = not tensorrt.startswith("11")
    assert ("BatchedNMSDynamic_TRT" in operators) == has_plugin
    assert ("NonMaxSuppression" in operators) != has_plugin


def test_the_plugin_gets_the_graphs_settings_and_the_shapes_it_asserts(model):
    graph = onnx.shape_inference.infer_shapes(graph_for(model, "8.5.2").without_weights()).graph
    plugin = next(node for node in graph.node if node.domain)
    fields = {field.name: onnx.helper.get_attribute_value(field) for field in plugin.attribute}
    shapes = {v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in graph.value_info}
    assert [shapes[name] for name in plugin.input] == [[1, 1278, 1, 4], [1, 1278, 3]]
    assert (fields["numClasses"], fields["backgroundLabelId"]) == (3, -1)
    assert fields["keepTopK"] == 100 <= fields["topK"]
    assert (fields["scoreThreshold"], fields["iouThreshold"]) == pytest.approx((1e-8, 0.6))


def test_the_decode_stays_in_fp32_when_the_network_does_not(model, person):
    graph = graph_for(model, "11.1")
    convolutions = {node.name for node in graph.proto.graph.node if node.op_type == "Conv"}
    assert {"boxes", "boxes.factors", "scores", "NMS"} <= graph.fp32_tensors
    assert not convolutions & graph.fp32_tensors
    half, full = (Reference(g)(person)["NMS"][0, 0, :2] for g in (to_fp16(graph), graph))
    np.testing.assert_allclose(half, full, atol=0.02)
