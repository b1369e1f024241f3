import numpy as np
import onnx
import pytest

from orchestrator.errors import Blocked
from orchestrator.formats.darknet.model import load
from orchestrator.graph.passes.fp16 import to_fp16
from orchestrator.graph.reading import read_onnx
from orchestrator.graph.reference import Reference
from orchestrator.options import Options
from tests.support.darknet import write_model
from tests.support.onnx_models import write_onnx


def halved(graph):
    """The converted graph, and the types that each kind of operator gives in it."""
    half = to_fp16(graph)
    onnx.checker.check_model(half.to_proto(), full_check=True)
    inferred = onnx.shape_inference.infer_shapes(half.to_proto(), strict_mode=True).graph
    values = (*inferred.value_info, *inferred.output)
    types = {v.name: onnx.TensorProto.DataType.Name(v.type.tensor_type.elem_type) for v in values}
    feed = {s.name: np.random.default_rng(0).random(s.shape, np.float32) for s in graph.inputs}
    expected = Reference(graph)(feed)
    for name, values in Reference(half)(feed).items():
        assert values.dtype == expected[name].dtype
        assert np.mean(np.isclose(values, expected[name], atol=5e-3, rtol=5e-3)) > 0.99
    return half, types


def test_the_body_is_fp16_and_the_decode_is_never_rounded(tmp_path):
    graph = load(write_model(tmp_path), Options()).reference()
    half, types = halved(graph)
    assert {types[name] for name in graph.fp32_tensors} == {"FLOAT"}
    nodes = half.proto.graph.node
    assert {types[node.output[0]] for node in nodes if node.op_type == "Conv"} == {"FLOAT16"}
    assert [node.op_type for node in nodes].count("Cast") == 2
    assert {weight.dtype.name for weight in half.weights.values()} == {"float16"}


def test_shapes_scales_and_extreme_constants_stay_exact(tmp_path):
    text = """(float[1,1,4,4] x) => (float[1,1,8,8] y, float[4] sides, float[1,1,4,4] z) {
        active = Relu(x)
        y = Resize(active, , scales)
        shape = Shape(y)
        real = Cast<to=1>(shape)
        sides = Mul(real, scales)
        safe = Add(active, epsilon)
        z = Min(safe, huge)
    }"""
    constants = {"scales": np.float32([1, 1, 2, 2]), "epsilon": np.float32(1e-12)}
    _, types = halved(
        read_onnx(write_onnx(tmp_path / "m.onnx", text, **constants, huge=np.float32(1e9)))
    )
    assert {name for name, kind in types.items() if kind == "FLOAT16"} == {
        "x.fp16",
        "active.fp16",
        "y.fp16",
    }


def test_a_subgraph_still_finds_the_tensors_that_it_reads(tmp_path):
    text = """(float[4] x) => (float[4] y) {
        active = Relu(x)
        y = If(yes) <
            then_branch = a () => (float[4] t) { t = Neg(active) },
            else_branch = b () => (float[4] e) { e = Abs(active) }>
    }"""
    _, types = halved(read_onnx(write_onnx(tmp_path / "m.onnx", text, yes=np.array(True))))
    assert (types["active.fp16"], types["active"]) == ("FLOAT16", "FLOAT")


def test_weights_beyond_fp16_are_blocked(tmp_path):
    text = "(float[1,300] x) => (float[1,300] y) { y = Mul(x, w) }"
    graph = read_onnx(write_onnx(tmp_path / "m.onnx", text, w=np.full(300, 1e6, np.float32)))
    with pytest.raises(Blocked, match="too large for FP16"):
        to_fp16(graph).save(tmp_path / "half.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
