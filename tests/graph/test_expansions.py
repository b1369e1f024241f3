"""Operators that are written out must give what onnxruntime gives for the original."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from orchestrator.capabilities import capabilities_of
from orchestrator.errors import Blocked
from orchestrator.graph.graph import Graph
from orchestrator.graph.reference import Reference
from orchestrator.graph.scopes import nodes_within
from tests.support.onnx_models import write_onnx
from tests.support.parser_cases import ParserCase

IMAGE = "(float[2,4,3,5] x) => (float[2,4,3,5] y)"


@pytest.fixture
def fit(tmp_path):
    """Write a graph, and give it as it was and as one TensorRT gets it."""

    def fit(text, opset, tensorrt, options=None, **constants):
        path = write_onnx(tmp_path / "m.onnx", text, opset, **constants)
        fitted = ParserCase("m", path, options or {}).fitted(capabilities_of(tensorrt))
        onnx.checker.check_model(fitted.to_proto(), full_check=True)
        return Graph(onnx.load(path)), fitted

    return fit


def operators(graph):
    return {node.op_type for node in nodes_within(graph.proto.graph)}


def noise(*shape):
    return np.random.default_rng(0).normal(0.5, 2, shape).astype(np.float32)


def assert_same(original, fitted, tolerance=1e-5, **feed):
    expected = Reference(original)(feed)
    for name, values in Reference(fitted)(feed).items():
        np.testing.assert_allclose(values, expected[name], tolerance, tolerance, strict=True)


@pytest.mark.parametrize(
    ("op", "nodes", "opset", "tensorrt", "constants"),
    [
        ("LayerNormalization", "y = {}(x, a, b)", 17, "8.5.2", {"a": (5,), "b": (5,)}),
        ("LayerNormalization", "y = {}<axis=2, epsilon=0.5>(x, a)", 18, "6.0.1", {"a": (3, 5)}),
        ("LayerNormalization", "n, m, r = {}(x, a) y = Sum(n, m, r)", 17, "10.3.0", {"a": (5,)}),
        ("GroupNormalization", "y = {}<num_groups=2>(x, a, b)", 21, "7.1.3",
         {"a": (4,), "b": (4,)}),
        ("GroupNormalization", "y = {}<num_groups=2>(x, a, a)", 21, "10.13.3", {"a": (4,)}),
        ("RMSNormalization", "y = {}<axis=-2>(x, a)", 23, "10.3.0", {"a": (3, 5)}),
        ("Swish", "y = {}<alpha=1.5>(x)", 24, "8.2.1", {}),
        ("Celu", "y = {}<alpha=2.0>(x)", 12, "7.2.3", {}),
        ("Sign", "r = Floor(x) y = {}(r)", 13, "8.0.1", {}),
        ("CastLike", "i = Cast<to=6>(x) y = {}(i, x)", 15, "8.5.2", {}),
        ("Xor", "a = Less(x, c) b = Less(d, x) e = {}(a, b) y = Cast<to=1>(e)", 13, "8.2.1",
         {"c": np.float32(1), "d": np.float32(0)}),
    ],
)  # fmt: skip
def test_the_values_are_the_same(fit, op, nodes, opset, tensorrt, constants):
    original, fitted = fit(f"{IMAGE} {{ {nodes.format(op)} }}", opset, tensorrt, **constants)
    assert op not in operators(fitted)
    assert_same(original, fitted, x=noise(2, 4, 3, 5))


def test_a_group_norm_of_opset_18_scales_each_group(fit):
    text = f"{IMAGE} {{ y = GroupNormalization<num_groups=2>(x, a, b) }}"
    original, fitted = fit(text, 18, "8.6.1", a=np.float32([2, -1]), b=np.float32([0, 3]))
    assert "GroupNormalization" not in operators(fitted)
    assert_same(original, fitted, x=noise(2, 4, 3, 5))


def test_a_layer_norm_keeps_its_statistics_in_fp32_and_nothing_else(fit):
    _, fitted = fit(f"{IMAGE} {{ y = LayerNormalization(x, a, a) }}", 17, "8.5.2", a=(5,))
    nodes = fitted.proto.graph.node
    pinned = [node.op_type for node in nodes if node.output[0] in fitted.fp32_tensors]
    assert pinned == ["ReduceMean", "Sub", "Mul", "ReduceMean", "Add", "Sqrt", "Div"]


def test_a_layer_norm_of_an_fp16_model_does_not_overflow(fit):
    """ONNX's evaluator computes in FP16, where onnxruntime would hide the overflow."""
    text = "(float16[2,8] x) => (float16[2,8] y) { y = LayerNormalization(x, a) }"
    original, fitted = fit(text, 17, "8.5.2", a=np.ones(8, np.float16))
    feed = {"x": (noise(2, 8) * 1000).astype(np.float16)}
    [found] = ReferenceEvaluator(fitted.to_proto()).run(None, feed)
    np.testing.assert_allclose(found, Reference(original)(feed)["y"], atol=2e-3)


def test_a_parser_that_has_the_operator_gets_it(fit):
    _, fitted = fit(f"{IMAGE} {{ y = LayerNormalization(x, a) }}", 17, "8.6.1", a=(5,))
    assert operators(fitted) == {"LayerNormalization"}


@pytest.mark.parametrize("fmod", [0, 1])
def test_mod_is_right_for_every_sign(fit, fmod):
    text = f"(int32[19,1] x, int32[4] by) => (int32[19,4] y) {{ y = Mod<fmod={fmod}>(x, by) }}"
    original, fitted = fit(text, 13, "8.4.1")
    assert "Mod" not in operators(fitted)
    x = np.arange(-9, 10, dtype=np.int32)[:, None]
    assert_same(original, fitted, x=x, by=np.int32([-4, -1, 3, 80]))


def test_an_integer_exponent_becomes_a_float(fit):
    original, fitted = fit(f"{IMAGE} {{ y = Pow(x, n) }}", 13, "7.1.3", n=np.int64(3))
    assert [t.data_type for t in fitted.proto.graph.initializer] == [onnx.TensorProto.FLOAT]
    assert_same(original, fitted, x=noise(2, 4, 3, 5))


@pytest.mark.parametrize("tensorrt", ["7.1.3", "8.2.1", "8.6.1"])
@pytest.mark.parametrize("bounds", ["end=2", "start=0, end=-2", "start=-9, end=2"])
def test_a_part_of_a_dynamic_shape_becomes_a_slice(fit, bounds, tensorrt):
    text = f"""(float[N,3,4,4] x) => (float[N,3,16] y) {{
        front = Shape<{bounds}>(x)
        shape = Concat<axis=0>(front, rest)
        y = Reshape<allowzero=1>(x, shape) }}"""
    options = {"shape": ["x=1x3x4x4:2x3x4x4:4x3x4x4"]}
    original, fitted = fit(text, 18, tensorrt, options, rest=[16])
    assert not any(n.attribute for n in fitted.proto.graph.node if n.op_type == "Shape")
    for batch in (1, 4):
        assert_same(original, fitted, x=noise(batch, 3, 4, 4))


@pytest.mark.parametrize("tensorrt", ["8.5.2", "10.3.0"])
@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_grid_sample_is_spelt_as_the_parser_knows_it(fit, mode, tensorrt):
    tensors = "(float[1,2,4,4] x, float[1,3,3,2] g) => (float[1,2,3,3] y)"
    original, fitted = fit(f'{tensors} {{ y = GridSample<mode="{mode}">(x, g) }}', 20, tensorrt)
    assert b"linear" not in [attribute.s for attribute in fitted.proto.graph.node[0].attribute]
    assert_same(original, fitted, x=noise(1, 2, 4, 4), g=noise(1, 3, 3, 2) / 4)


def test_a_conv_on_dequantised_weights_is_given_its_kernel_shape(fit):
    text = "(float[1,3,8,8] x) => (float[1,2,6,8] y) { w = DequantizeLinear(q, s) y = Conv(x, w) }"
    original, fitted = fit(text, 13, "8.5.2", q=np.ones((2, 3, 3, 1), np.int8), s=np.float32(0.5))
    *_, dequantise, conv = fitted.proto.graph.node
    assert (len(dequantise.input), conv.attribute[0].ints) == (3, [3, 1])
    assert_same(original, fitted, x=noise(1, 3, 8, 8))


def test_a_quantised_bias_becomes_a_float_constant(fit):
    text = f"{IMAGE} {{ b = DequantizeLinear<axis=0>(q, s) y = Conv(x, w, b) }}"
    original, fitted = fit(text, 13, "8.2.1", q=np.int32([-900, 0, 7, 300]), s=(4,), w=(4, 4, 1, 1))
    assert operators(fitted) == {"Conv"}
    assert_same(original, fitted, x=noise(2, 4, 3, 5))


def test_each_branch_is_rewritten_with_its_own_constants(fit):
    branch = """{0} () => (float[?,?,?,?] {0}) {{
        axes = Constant<value_ints = [{1}]>() m = Mish(x) {0} = ReduceMax(m, axes) }}"""
    text = f"""(float[2,4,3,5] x, bool c) => (float[?,?,?,?] y) {{ y = If(c) <
        then_branch = {branch.format("a", 1)}, else_branch = {branch.format("b", 2)}> }}"""
    original, fitted = fit(text, 18, "8.2.1")
    assert "Mish" not in operators(fitted)
    for choice in (True, False):
        assert_same(original, fitted, x=noise(2, 4, 3, 5), c=np.array(choice))


FUNCTION = """{} {{ y = local.Block(x) }}
    <domain: "local", opset_import: ["" : 14]> Block (a) => (b) {{ b = {}(a) }}"""


def test_a_function_is_rewritten_too(fit):
    _, fitted = fit(FUNCTION.format(IMAGE, "HardSwish"), 14, "8.2.1")
    x = noise(2, 4, 3, 5)
    np.testing.assert_allclose(
        Reference(fitted)({"x": x})["y"], x * np.clip(x / 6 + 0.5, 0, 1), 1e-5
    )


def test_an_operator_inside_a_function_is_blocked(fit):
    with pytest.raises(Blocked, match="which has Hardmax"):
        fit(FUNCTION.format(IMAGE, "Hardmax"), 14, "8.5.2")


@pytest.mark.parametrize("operator", ["GreaterOrEqual", "LessOrEqual"])
def test_a_comparison_with_nan_stays_false(fit, operator):
    text = f"(float[4] x) => (float[4] y) {{ c = {operator}(x, half) y = Cast<to=1>(c) }}"
    original, fitted = fit(text, 16, "7.1.3", half=np.float32(0.5))
    assert_same(original, fitted, x=np.float32([0, 0.5, 1, np.nan]))
