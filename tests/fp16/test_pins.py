"""Which layers are pinned. onnx's ReferenceEvaluator shows that FP16 needed it."""

import numpy as np
import onnx
import pytest

import orchestrator
from orchestrator.building.pinning import with_pins
from orchestrator.capabilities import capabilities_of
from orchestrator.config.load import Config
from orchestrator.events import BuildLog
from orchestrator.formats.lookup import find_models
from orchestrator.fp16.pins import PinnedGraph, pin_layers
from orchestrator.fp16.ranges import measure_ranges
from orchestrator.graph.passes.fp16 import to_fp16
from orchestrator.graph.reading import read_onnx
from orchestrator.graph.topology import Topology
from orchestrator.options import Options
from orchestrator.quantisation.qdq import to_qdq
from tests.support.data import DATA, needs_data
from tests.support.fp16 import evaluate, write_layer_norm
from tests.support.onnx_models import write_onnx
from tests.support.shapes import SHAPES_CFG

F = np.float32
ROWS = "(float[4,64] x) => (float[4,64] y)"
MEAN = "ReduceMean<axes=[-1]>"


def feed_for(graph):
    return {s.name: np.random.default_rng(1).random(s.shape, F) for s in graph.inputs}


def pinned(graph):
    topology = Topology(graph)
    return pin_layers(topology, measure_ranges(topology, [feed_for(graph)]))


def agrees(half, graph):
    feed = feed_for(graph)
    return np.allclose(evaluate(half, feed), evaluate(graph.to_proto(), feed), 0.01, 0.02)


SPOILT = {
    "a tensor, until it is back in range": (
        f"{ROWS} {{ a = Relu(x) b = Mul(a, k) c = Mul(b, k) d = Neg(c) e = Div(d, k) "
        "f = Div(e, k) y = Tanh(f) }",
        {"k": F(1000)},
        {"large values": ("c", "d", "e")},
    ),
    "a mask that hides a whole row": (
        f"{ROWS} {{ a = Mul(x, k) mask = Mul(ones, low) b = Add(a, mask) y = Softmax(b) }}",
        {"k": F(0), "ones": np.ones((4, 1), F), "low": F(-1e9)},
        {"large values": ("mask", "b", "y")},
    ),
    "an epsilon": (
        f"{ROWS} {{ a = Mul(x, k) b = Add(a, tiny) y = Div(a, b) }}",
        {"k": F(0), "tiny": F(1e-12)},
        {"extreme constants": ("b", "y")},
    ),
    "an index": (
        """(float[4,1] x) => (float[4,1] y) {
            scores = Mul(x, peak) index = ArgMax<axis=1>(scores) real = Cast<to=1>(index)
            column = Sub(real, start) y = Tanh(column) }""",
        {"peak": np.eye(1, 4001, 4000 - 1, F), "start": F(4000)},
        {"integers in floats": ("real", "column")},
    ),
    "an index that is computed in floats": (
        """(float[4] x) => (float[4] y) {
            a = Relu(x) whole = Ceil(a) at = Add(whole, start) index = Cast<to=7>(at)
            y = Gather(table, index) }""",
        {"start": F(4000), "table": np.arange(4100, dtype=F) % 2},
        {"integers in floats": ("whole", "at")},
    ),
}


@pytest.mark.parametrize(("text", "constants", "layers"), SPOILT.values(), ids=SPOILT)
def test_what_fp16_cannot_hold_is_pinned(tmp_path, text, constants, layers):
    graph = read_onnx(write_onnx(tmp_path / "m.onnx", text, **constants))
    result = pinned(graph)
    assert result.layers == layers
    assert not agrees(to_fp16(graph).to_proto(), graph)
    assert agrees(to_fp16(result.graph).to_proto(), graph)


def test_weights_beyond_fp16_are_pinned_and_no_longer_block(tmp_path):
    text = "(float[1,300] x) => (float[1,300] y) { a = Mul(x, k) y = Mul(a, w) }"
    graph = read_onnx(write_onnx(tmp_path / "m.onnx", text, k=F(0.01), w=np.full(300, 1e5, F)))
    result = pinned(graph)
    assert result.layers == {"extreme constants": ("y",)}
    assert agrees(to_fp16(result.graph).to_proto(), graph)


@pytest.mark.parametrize(("side", "layers"), [(64, {}), (512, {"large values": ("y",)})])
def test_a_mean_is_pinned_if_its_sum_overflows(tmp_path, side, layers):
    text = f"(float[1,1,{side},{side}] x) => (float[1,1,1,1] y) {{ y = GlobalAveragePool(x) }}"
    assert pinned(read_onnx(write_onnx(tmp_path / "m.onnx", text))).layers == layers


def test_infinities_open_bounds_and_gates_need_no_pin(tmp_path):
    text = f"""{ROWS} {{
        a = Add(x, mask) b = Softmax(a) c = Clip(b, , top) gate = {MEAN}(c) y = Mul(c, gate) }}"""
    mask = np.where(np.arange(64) % 2, -np.inf, 0).astype(F)
    graph = read_onnx(write_onnx(tmp_path / "m.onnx", text, mask=mask, top=np.finfo(F).max))
    assert pinned(graph).graph.fp32_tensors == frozenset()


@pytest.mark.parametrize(
    "body",
    [
        "n = LayerNormalization(a, gain)",
        "n = LpNormalization(a)",
        f"m = {MEAN}(a) c = Sub(a, m) s = Mul(c, c) v = {MEAN}(s) p = Add(v, e) d = Sqrt(p) "
        "n = Div(c, d)",
        f"s = Pow(a, two) v = {MEAN}(s) p = Add(v, e) d = Sqrt(p) r = Reciprocal(d) n = Mul(a, r)",
        f"m = {MEAN}(a) mm = Mul(m, m) s = Mul(a, a) ms = {MEAN}(s) v = Sub(ms, mm) d = Sqrt(v) "
        "c = Sub(a, m) n = Div(c, d)",
        "l = ReduceL2<axes=[1]>(a) c = Clip(l, e) d = Expand(c, shape) n = Div(a, d)",
    ],
    ids=["layer", "lp", "written out", "rms", "mean of squares", "l2"],
)
def test_a_normalisation_is_pinned_whatever_its_values_and_nothing_around_it(tmp_path, body):
    text = f"{ROWS} {{ a = Relu(x) {body} y = Mul(n, gain) }}"
    constants = {"gain": np.ones(64, F), "e": F(1e-5), "two": F(2), "shape": [4, 64]}
    graph = read_onnx(write_onnx(tmp_path / "m.onnx", text, 17, **constants))
    inside = tuple(node.output[0] for node in graph.proto.graph.node[1:-1])
    assert pinned(graph).layers == {"normalisation": inside}


def test_the_layers_before_a_plugin_are_still_measured(tmp_path):
    text = f"{ROWS} {{ a = Mul(x, k) b = acme.Mystery(a) y = Relu(b) }}"
    graph = read_onnx(write_onnx(tmp_path / "m.onnx", text, k=F(60000)))
    assert list(measure_ranges(Topology(graph), [feed_for(graph)]).unmeasured) == ["b", "y"]
    assert pinned(graph).layers == {"large values": ("a", "b")}


@pytest.mark.parametrize("made_here", [True, pytest.param(False, marks=needs_data)])
def test_a_converted_layer_norm_agrees_with_fp32(tmp_path, made_here):
    theirs = DATA / "onnx-cases/layernorm_overflow.onnx"
    path = write_layer_norm(tmp_path / "m.onnx") if made_here else theirs
    graph = read_onnx(path)
    [written] = orchestrator.convert(path, tmp_path / "half.onnx", precision="fp16")
    half = onnx.load(written)
    assert not agrees(to_fp16(graph).to_proto(), graph)
    assert agrees(half, graph)
    assert [t.data_type for t in half.graph.initializer if t.dims] == [onnx.TensorProto.FLOAT16]


@pytest.mark.parametrize(
    "path",
    [
        SHAPES_CFG,
        pytest.param(DATA / "darknet/trained/yolo-fastest-1.1.cfg", marks=needs_data),
        pytest.param(
            DATA / "tensorflow/mobilenet_ssd_256res_0.125_person_cat_dog.pb", marks=needs_data
        ),
    ],
    ids=["shapes", "yolo-fastest", "ssd"],
)
def test_a_sound_detector_gets_no_new_pin_and_no_warning(path):
    options, log = Options(route="onnx"), BuildLog()
    [model] = find_models(path, options, Config()).models
    graph = model.graph(model.route(capabilities_of("8.5.2"), options))
    assert with_pins(model, options, graph, log) == PinnedGraph(graph)
    assert log.warnings == []


@pytest.mark.parametrize(
    ("shape", "body", "options", "warning"),
    [
        ("4,64", "y = acme.Mystery(x)", {}, "not looked for in y, which onnxruntime cannot"),
        ("8192,8192", "y = Relu(x)", {}, "the input is too large"),
        ("4,64", "y = Relu(x)", {"precision": "fp32", "keep_fp32": "y"}, "changes nothing"),
    ],
)
def test_what_was_not_done_draws_a_warning(tmp_path, shape, body, options, warning):
    path = write_onnx(tmp_path / "m.onnx", f"(float[{shape}] x) => (float[{shape}] y) {{ {body} }}")
    [model], log = find_models(path, Options(), Config()).models, BuildLog()
    assert with_pins(model, Options(**options), model.reference(), log).layers == {}
    assert [warning in text for text in log.warnings] == [True]


def test_an_int8_graph_keeps_the_statistics_in_fp32(tmp_path):
    text = """(float[1,3,8,8] x) => (float[1,16,8,8] y) {
        a = Conv(x, w) s = Mul(a, a) v = ReduceMean<axes=[1]>(s) d = Sqrt(v) n = Div(a, d)
        y = Conv(n, w2) }"""
    path = write_onnx(tmp_path / "m.onnx", text, w=(16, 3, 1, 1), w2=(16, 16, 1, 1))
    options = Options(precision="int8")
    [model] = find_models(path, options, Config()).models
    graph = with_pins(model, options, model.reference(), BuildLog()).graph
    # The first convolution is in FP16, and would take the square with it.
    quantised = to_qdq(graph, dict.fromkeys(["x", "a", "n", "y"], 0.1), pinned=["a"])
    assert {name for name in Topology(quantised).producers if name.endswith(".fp16")} == {
        "x.fp16",
        "a.fp16",
    }
