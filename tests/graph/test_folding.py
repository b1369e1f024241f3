"""Folding, against onnxruntime running the file as it was written."""

import numpy as np
import onnx
import pytest

from orchestrator.errors import InputError
from orchestrator.graph.graph import Graph, Weight
from orchestrator.graph.passes.folding import fix_shapes, fold_constants
from orchestrator.graph.passes.fp16 import to_fp16
from orchestrator.graph.reading import read_onnx
from orchestrator.graph.reference import Reference
from tests.support.data import DATA, needs_data
from tests.support.onnx_models import write_onnx
from tests.support.small_graphs import operators
from tests.support.transformer import write_transformer

INTEGERS = {"zero": np.int64(0), "one": np.int64(1), "two": np.int64(2), "first": [0]}
SHAPE_OPS = {"Shape", "Range", "ConstantOfShape", "Expand"}


def folded(path, shape):
    graph = read_onnx(path)
    return fold_constants(fix_shapes(graph, {graph.inputs[0].name: shape}))


def assert_same_outputs(graph, path, shape):
    feed = {graph.inputs[0].name: np.random.default_rng(0).random(shape, np.float32)}
    expected, actual = Reference(Graph(onnx.load(path)))(feed), Reference(graph)(feed)
    for spec in graph.outputs:
        np.testing.assert_allclose(actual[spec.name], expected[spec.name], rtol=1e-5, atol=1e-5)
        sizes = zip(spec.shape, expected[spec.name].shape, strict=True)
        assert all(declared in (None, size) for declared, size in sizes)


def write(folder, nodes, opset=18, **weights):
    text = f"(float[N,C,H,W] x) => (float[] y) {{ {nodes} }}"
    return write_onnx(folder / "m.onnx", text, opset, **INTEGERS, **weights)


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ("k = Div(a, b)", {"a": [-7, 7, -7, 6], "b": [2, -2, -2, 3]}),
        ("k = Mod(a, b)", {"a": [-7, 7, -7, 6], "b": [2, -2, -2, 3]}),
        ("k = Mod<fmod=1>(a, b)", {"a": [-7, 7, -7, 6], "b": [2, -2, -2, 3]}),
        ("k = Cast<to=7>(a)", {"a": np.float32([-1.7, 1.7])}),
        ("k = Pow(a, b)", {"a": np.float32([2, 3]), "b": [-1, 2]}),
        ("s = Shape<start=-3, end=-1>(x) k = ReduceProd(s)", {}),
        ("k = Size(x)", {}),
        ("s = Shape(x) a, k = Split<num_outputs=2>(s)", {}),
        ("s = Shape(x) k = Slice(s, a, b, first, c)", {"a": [-9], "b": [-99], "c": [-1]}),
        ("s = Shape(x) k = Slice(s, a, b, , c)", {"a": [9], "b": [0], "c": [-2]}),
        ("k = Range(a, zero, b)", {"a": np.int64(7), "b": np.int64(-3)}),
        ("k = Constant<value_ints=[3, 4]>()", {}),
        ("s = Shape(x) k = ConstantOfShape<value=int32[1]{5}>(s)", {}),
        ("t = Transpose(w) k = Tile(t, times)", {"w": (20, 30), "times": [2, 1]}),
    ],
)
def test_a_folded_value_is_the_one_that_would_be_computed(tmp_path, nodes, constants):
    path = write(
        tmp_path,
        f"{nodes} f = Cast<to=1>(k) m = ReduceMax<keepdims=0>(x) y = Mul(f, m)",
        **constants,
    )
    graph = folded(path, (1, 2, 3, 4))
    assert operators(graph) == ["ReduceMax", "Mul"]
    assert_same_outputs(graph, path, (1, 2, 3, 4))


@pytest.mark.parametrize(
    ("node", "opset", "constants"),
    [
        ("Resize(x, , scales)", 13, {"scales": np.float32([1, 1, 0.7, 0.9])}),
        ("MaxPool<kernel_shape=[2,2], strides=[5,5], ceil_mode=1>(x)", 13, {}),
        ("AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)", 11, {}),
    ],
)
def test_sizes_are_rounded_as_at_run_time(tmp_path, node, opset, constants):
    path = write(tmp_path, f"r = {node} s = Shape(r) y = Cast<to=1>(s)", opset, **constants)
    graph = folded(path, (1, 1, 10, 10))
    assert "Shape" not in operators(graph)
    assert_same_outputs(graph, path, (1, 1, 10, 10))


def test_a_transformer_loses_its_shape_arithmetic_and_keeps_its_names(tmp_path):
    path = write_transformer(tmp_path / "m.onnx")
    graph = folded(path, (2, 3, 32, 48))
    assert not {*SHAPE_OPS, "Gather", "Concat", "Sqrt"} & set(operators(graph))
    assert all(node in onnx.load(path).graph.node for node in graph.proto.graph.node)
    assert graph.outputs[0].shape == (2, 6, 32)
    assert_same_outputs(graph, path, (2, 3, 32, 48))


def test_only_the_dynamic_batch_is_still_read(tmp_path):
    path = write_transformer(tmp_path / "m.onnx")
    graph = folded(path, (None, 3, 32, 48))
    assert (operators(graph).count("Shape"), graph.outputs[0].shape) == (2, (None, 6, 32))
    for batch in (1, 3):
        assert_same_outputs(graph, path, (batch, 3, 32, 48))


def test_a_token_expanded_to_a_dynamic_batch_keeps_its_fixed_axes(tmp_path):
    nodes = """s = Shape<end=1>(x) asked = Concat<axis=0>(s, rest) kept = Equal(asked, minus)
        shape = Where(kept, one, asked) token = Expand(w, shape) y = Concat<axis=2>(token, x)"""
    path = write(tmp_path, nodes, rest=[-1, -1, -1], minus=np.int64(-1), w=(1, 2, 1, 4))
    graph = folded(path, (None, 2, 3, 4))
    assert graph.outputs[0].shape == (None, 2, 4, 4)
    assert_same_outputs(graph, path, (3, 2, 3, 4))


def test_a_shape_that_depends_on_data_is_not_folded(tmp_path):
    nodes = "b = Greater(x, half) i = NonZero(b) s = Shape(i) n = Gather(s, one) y = Cast<to=1>(n)"
    path = write(tmp_path, nodes, half=np.float32(0.5))
    graph = folded(path, (1, 2, 3, 4))
    assert operators(graph) == ["Greater", "NonZero", "Shape", "Gather", "Cast"]
    assert_same_outputs(graph, path, (1, 2, 3, 4))


@pytest.mark.parametrize(("channels", "left"), [(1, "Relu"), (2, "Neg"), (None, "If")])
def test_an_if_on_a_fixed_axis_becomes_its_branch(tmp_path, channels, left):
    def choice(source):
        return f"""If(single) <
            then_branch = a () => (float[] r) {{ r = Relu({source}) }},
            else_branch = b () => (float[] r) {{ r = Neg({source}) }}>"""

    nodes = "s = Shape(x) c = Gather(s, one) single = Equal(c, one)"
    path = write(tmp_path, f"{nodes} t = {choice('x')} y = {choice('t')}")
    graph = folded(path, (1, channels, 3, 4))
    assert [op for op in operators(graph) if op in ("Relu", "Neg", "If")] == [left] * 2
    assert_same_outputs(graph, path, (1, channels or 2, 3, 4))


def test_a_constant_that_only_a_subgraph_or_the_user_reads_is_kept(tmp_path):
    text = """(float[N] x) => (float[N] y, int64[1] s) {
        s = Shape(x) f = Cast<to=1>(s) m = ReduceMax<keepdims=0>(x) c = Greater(m, half)
        y = If(c) <then_branch = a () => (float[] r) { r = Add(x, f) },
                   else_branch = b () => (float[] r) { r = Sub(x, f) }> }"""
    path = write_onnx(tmp_path / "m.onnx", text, half=np.float32(0.5))
    graph = folded(path, (5,))
    assert "Cast" not in operators(graph)
    assert_same_outputs(graph, path, (5,))


@pytest.mark.parametrize(
    "nodes",
    [
        "q = QuantizeLinear(w, scale) k = DequantizeLinear(q, scale)",
        "k = RandomNormalLike(w)",
        "k = RandomUniform<shape=[4]>()",
        "k = house.Relu(w)",
        "k = HouseWarp(w)",
    ],
)
def test_quantisers_random_operators_and_plugins_stay(tmp_path, nodes):
    path = write(tmp_path, f"{nodes} y = Add(x, k)", w=(4,), scale=np.float32(0.1))
    assert folded(path, (1, 2, 3, 4)).proto.graph.node == onnx.load(path).graph.node


def test_the_file_does_not_grow_by_a_large_constant(tmp_path):
    path = write(tmp_path, "s = Shape(x) k = ConstantOfShape(s) y = Add(x, k)")
    graph = folded(path, (1, 3, 1024, 1024))
    assert operators(graph) == ["ConstantOfShape", "Add"]
    assert graph.save(tmp_path / "out.onnx")[0].stat().st_size < 1000


def test_a_computed_kernel_is_read_only_when_it_is_written(tmp_path):
    path = write(tmp_path, "k = Mul(w, gain) y = Conv(x, k)", w=(32, 2, 3, 3), gain=np.float32(2))
    graph, reads = read_onnx(path), []
    weight = graph.weights["w"]
    graph.weights["w"] = Weight(weight.shape, lambda: reads.append("w") or weight.read())
    graph = fold_constants(fix_shapes(graph, {"x": (1, 2, 3, 4)}))
    assert (operators(graph), list(graph.weights), reads) == (["Conv"], ["k"], [])
    assert_same_outputs(graph, path, (1, 2, 3, 4))


def test_a_long_chain_on_a_weight_is_folded_as_far_as_is_cheap(tmp_path):
    chain = " ".join(f"w{n + 1} = Max(w{n}, w{n})" for n in range(60))
    path = write(tmp_path, f"{chain} y = Add(x, w60)", w0=(1, 300))
    assert_same_outputs(folded(path, (1, 1, 1, 300)), path, (1, 1, 1, 300))


def test_a_mask_beyond_fp16_still_converts_to_fp16(tmp_path):
    nodes = "s = Shape(x) k = ConstantOfShape<value=float[1]{-1e30}>(s) y = Max(x, k)"
    path = write(tmp_path, nodes)
    assert_same_outputs(to_fp16(folded(path, (1, 2, 64, 64))), path, (1, 2, 64, 64))


@pytest.mark.parametrize(
    ("nodes", "constants", "words"),
    [
        ("y = Reshape(x, s)", {"s": [1, 24]}, "Reshape 'y' cannot turn 2x2x3x4 into 1x24"),
        ("y = Reshape(x, s)", {"s": [-1, 5]}, "Reshape 'y' cannot turn"),
        ("y = Add(x, w)", {"w": (8, 8)}, "Add 'y' cannot take 2x2x3x4 and 8x8"),
        ("y = Concat<axis=1>(x, w)", {"w": (1, 1, 3, 4)}, "Concat 'y'"),
        ("y = MatMul(x, w)", {"w": (8, 8)}, "MatMul 'y'"),
        ("f = Flatten(x) y = Gemm<transB=1>(f, w)", {"w": (24, 8)}, "Gemm 'y'"),
        ("f = Reshape(x, s) y = Gemm(f, w)", {"s": [1, -1], "w": (24, 8)}, "Reshape 'f' fixes"),
        ("y = Conv(x, w)", {"w": (1, 2, 5, 5)}, "Conv 'y' .* too small"),
        ("y = Conv(x, w)", {"w": (1, 3, 1, 1)}, "Conv 'y' takes 3 channels"),
        ("y = Squeeze(x, first)", {}, "Squeeze 'y'"),
        ("y, z = Split<axis=3>(x, s)", {"s": [4, 4]}, "Split 'y'"),
        ("y, z = Split<axis=2>(x)", {}, "Split 'y'"),
        ("y, i = TopK(x, k)", {"k": [300]}, "TopK 'y'"),
        ("y = Gather(x, two)", {}, "Gather 'y' reads past the end"),
        ("y = Expand(x, s)", {"s": [1, 2, 8, 8]}, "Expand 'y'"),
        ("y = SpaceToDepth<blocksize=2>(x)", {}, "SpaceToDepth 'y'"),
        ("y = LayerNormalization(x, w)", {"w": (8,)}, "LayerNormalization 'y'"),
    ],
)
def test_a_node_that_cannot_run_is_named(tmp_path, nodes, constants, words):
    path = write(tmp_path, nodes, 17, **constants)
    with pytest.raises(InputError, match="onnxruntime cannot run"):
        Reference(Graph(onnx.load(path)))({"x": np.zeros((2, 2, 3, 4), np.float32)})
    with pytest.raises(InputError, match=words):
        folded(path, (2, 2, 3, 4))


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ("y = Reshape(x, s)", {"s": [1, -1]}),
        ("e = Slice(x, first, first) y = Reshape<allowzero=1>(e, s)", {"s": [0, 7]}),
        ("s = Shape<end=1>(x) k = Range(zero, s, one) y = Cast<to=1>(k)", {}),
    ],
)
def test_what_runs_is_not_refused(tmp_path, nodes, constants):
    path = write(tmp_path, nodes, **constants)
    assert_same_outputs(folded(path, (2, 2, 3, 4)), path, (2, 2, 3, 4))


def test_a_fault_that_is_not_one_of_shapes_is_left_to_the_parser(tmp_path):
    path = write(tmp_path, "y = Pad(x, pads, , axes)", pads=[1, 1], axes=np.int32([2]))
    assert operators(folded(path, (2, 2, 3, 4))) == ["Pad"]


@needs_data
@pytest.mark.parametrize(("side", "anchors"), [(192, 756), (640, 8400)])
def test_yolo11_at_a_fixed_size_has_constant_anchors(side, anchors):
    path = DATA / "ultralytics/yolo11-dynamic.onnx"
    graph = folded(path, (1, 3, side, side))
    assert (SHAPE_OPS & set(operators(graph)), graph.outputs[0].shape) == (set(), (1, 7, anchors))
    assert_same_outputs(graph, path, (1, 3, side, side))


@needs_data
def test_yolo11_keeps_the_shapes_that_its_nms_decides():
    path = DATA / "ultralytics/yolo11-nms.onnx"
    graph = folded(path, (1, 3, 192, 192))
    assert (operators(graph).count("Shape"), graph.outputs[0].shape) == (2, (1, 300, 6))
    assert_same_outputs(graph, path, (1, 3, 192, 192))
