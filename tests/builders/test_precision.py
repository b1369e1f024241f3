import numpy as np
import pytest
from onnx import TensorProto

from builders.precision import group_by_node, node_outputs
from tests.builders.jobs import Job, classifier, make_model, node
from tests.support.requirements import require_rtx

DECODE = ["scores", "best_output", "label"]


@pytest.mark.parametrize(
    ("version", "flag"),
    [
        ("5.1.6.1", "STRICT_TYPES"),
        ("8.0.1.6", "STRICT_TYPES"),
        ("8.2.1.8", "PREFER_PRECISION_CONSTRAINTS"),
        ("10.3.0", "PREFER_PRECISION_CONSTRAINTS"),
    ],
)
def test_every_float_layer_of_a_held_node_is_held(tmp_path, version, flag):
    job = Job(tmp_path, version)

    job.succeed(precision="fp16", fp32_tensors=DECODE)

    build = job.last_build()
    assert build["flags"] == ["FP16", flag]
    # The constant, the sum, and ArgMax's helper; not ArgMax's integers.
    constant, total, helper = build["fp32"]
    assert (total, "3" in constant, "5" in helper) == ("scores", True, True)
    assert build["fp32_outputs"] == [*build["fp32"], "label"]


def test_without_held_nodes_tensorrt_is_not_constrained(tmp_path):
    job = Job(tmp_path, "8.5.2.2")
    result = job.succeed(precision="fp16", fp32_tensors=["misspelt"])
    assert job.last_build()["flags"] == ["FP16"]
    assert result["warnings"] == ["No node makes these tensors, so none is held: misspelt"]


def test_a_strongly_typed_generation_takes_no_flags(tmp_path):
    job = Job(tmp_path, "11.1.0.106")
    job.succeed(precision="int8", fp32_tensors=DECODE, fp16_tensors=["first_output"])
    assert job.last_build()["flags"] == []


def test_shape_arithmetic_is_left_alone(tmp_path):
    job = Job(tmp_path, "8.5.2.2")
    nodes = [
        node("Shape", ["input"], "dims"),
        node("Cast", ["dims"], "floats", to=TensorProto.FLOAT),
        node("Floor", ["floats"], "whole"),
        node("Cast", ["whole"], "again", to=TensorProto.INT64),
        node("Reshape", ["input", "again"], "output"),
    ]
    job.use(make_model(nodes, {"input": [1, 4]}, {"output": [1, 4]}))
    job.succeed(precision="fp16", fp32_tensors=[each.output[0] for each in nodes])
    assert job.last_build()["fp32"] == ["output"]


def test_an_int8_engine_holds_each_list_at_its_precision(tmp_path):
    job = Job(tmp_path, "8.5.2.2")
    np.save(job.folder / "in" / "pixels.npy", np.ones((1, 3, 8, 8), np.uint8))

    result = job.succeed(
        precision="int8",
        calibration={"pixels": "in/pixels.npy", "mean": 0, "scale": 1},
        fp32_tensors=DECODE,
        fp16_tensors=["first_output", "scores"],
        int8_tensors=["first_output", "relu_output", "second_output"],
    )

    build = job.last_build()
    assert (build["fp16"], build["int8"]) == (["first"], ["second"])
    assert "second" in build["fp32_outputs"]  # The decode gets its logits unrounded.
    types = [layer["Weights"]["Type"] for layer in result["layers"] if "Weights" in layer]
    assert types == ["Half", "Int8"]


def test_names_are_read_from_models_written_in_pieces(tmp_path):
    extra = make_model([node("Relu", ["label"], "naïve")], {}, {}, {"big": np.zeros(99999)})
    path = tmp_path / "model.onnx"
    path.write_bytes(classifier().SerializeToString() + extra.SerializeToString())
    assert node_outputs(path) == {"first_output", "relu_output", "second_output", "naïve", *DECODE}


def test_a_real_parsers_layers_are_assigned_to_their_nodes():
    require_rtx()
    import tensorrt_rtx as trt

    model, logger = classifier(opset=13), trt.Logger()
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(model.SerializeToString())
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    names = [each.output[0] for each in model.graph.node]

    groups = list(group_by_node(trt, layers, set(names)))

    assert [made for made, _ in groups] == [{name} for name in names]
    types = {made.pop(): [layer.type.name for layer in members] for made, members in groups}
    assert types["second_output"] == ["CONVOLUTION"]
    assert {"CONSTANT", "ELEMENTWISE"} <= set(types["scores"])
    assert "TOPK" in types["best_output"]
    assert types["label"] == ["CAST"]
