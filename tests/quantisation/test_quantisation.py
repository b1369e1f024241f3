import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from orchestrator.graph.topology import Topology
from orchestrator.quantisation.layers import find_layers, head_layers, needed_scales, pinned_tensors
from orchestrator.quantisation.qdq import to_qdq
from orchestrator.quantisation.ranges import Histogram, measure_scales
from orchestrator.quantisation.simulation import Simulation
from tests.support.small_graphs import SmallGraph, operators, random_input, run


def network(opset=13):
    g = SmallGraph(opset=opset)
    a = g.node("Relu", [g.conv("x", "a", size=3)], "a_relu")
    b = g.conv(g.pool(a, "pool", 3), "b", group=2)
    c = g.conv(g.node("Mul", [b, g.node("Sigmoid", [b], "b_gate")], "b_swish"), "c")
    with g.in_fp32():
        return g.ending_in(g.conv(g.node("Exp", [c], "size"), "decoded"))


def scales_of(graph):
    batches = [random_input(graph, seed) for seed in range(20)]
    return measure_scales(graph, needed_scales(find_layers(Topology(graph))), batches)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_layers_take_in_their_activations():
    topology = Topology(network())
    layers = find_layers(topology)
    stored = {layer.name: layer.stored for layer in layers}
    assert stored == {"a": ["a_relu"], "b": ["b", "b_swish"], "c": ["c"]}
    assert head_layers(topology) == ["c"]
    assert pinned_tensors(topology, layers, ["a"]) == ["a", "a_relu", "pool"]


@pytest.mark.parametrize(
    ("values", "low", "high"),
    [
        (np.append(np.random.default_rng(0).normal(size=60000), 30), 3, 6),
        (np.random.default_rng(0).normal(size=60000).clip(min=0), 3, 5),
        (np.random.default_rng(0).integers(0, 256, 60000) / 255, 0.99, 1.01),
        (np.zeros(10), 1, 1.01),
    ],
    ids=["an outlier is clipped", "zeros are ignored", "pixels keep their range", "all zero"],
)
def test_entropy_ranges(values, low, high):
    histogram = Histogram()
    for part in np.array_split(values, 3):
        histogram.add(part)
    assert low - 1e-6 <= histogram.best_scale() * 127 <= high


def test_the_simulation_of_one_layer_is_integer_arithmetic():
    g = SmallGraph()
    graph = g.ending_in(g.conv("x", "y"))
    inputs, kernel = random_input(graph), graph.weights["y.w"].read()[:, :, 0, 0]
    step = np.abs(kernel).max(axis=1, keepdims=True) / 127
    steps = np.round(inputs["x"] / np.float32(0.02)).clip(-128, 127)
    expected = np.einsum("oi,nihw->nohw", np.round(kernel / step) * step, steps * 0.02)
    expected += graph.weights["y.b"].read()[:, None, None]

    explicit = Simulation(graph, {"x": 0.02}, rounds_outputs=False)
    np.testing.assert_allclose(explicit.with_int8(["y"])(inputs)["y"], expected, atol=1e-5)
    np.testing.assert_allclose(explicit.with_int8([])(inputs)["y"], run(graph)["y"], atol=1e-6)
    implicit = Simulation(graph, {"x": 0.02, "y": 0.01}, rounds_outputs=True)
    stored = implicit.with_int8(["y"])(inputs)["y"]
    np.testing.assert_allclose(stored, expected.clip(-1.28, 1.27), atol=0.00501)
    np.testing.assert_allclose(stored * 100, np.round(stored * 100), atol=1e-4)


@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.parametrize("held", [(), ("b",), ("a", "b", "c")])
def test_the_qdq_graph_computes_what_was_simulated(opset, held):
    graph = network(opset)
    scales = scales_of(graph)
    quantised = to_qdq(graph, scales, held)
    onnx.checker.check_model(quantised.to_proto(), full_check=True)
    assert operators(quantised).count("QuantizeLinear") == 3 - len(held)
    assert ("Cast" in operators(quantised)) == bool(held)
    simulated = Simulation(graph, scales, rounds_outputs=False).with_int8({"a", "b", "c"} - {*held})
    assert error(run(quantised)["decoded"], simulated(random_input(graph))["decoded"]) < 0.004


def test_qdq_is_in_the_form_that_tensorrt_takes():
    graph = network()
    scales = scales_of(graph)
    topology = Topology(to_qdq(graph, scales))
    values = {name: weight.read() for name, weight in topology.constants.items()}
    for name, source in (("a", "x"), ("b", "pool"), ("c", "b_swish")):
        data, kernel, bias = topology.producers[name].input
        (_, step, zero), (integers, steps, zeros) = (
            topology.producers[each].input for each in (data, kernel)
        )
        assert values[step] == pytest.approx(scales[source], rel=0.005)
        assert values[zero].dtype == values[integers].dtype == np.int8
        assert not values[zero].any()
        assert not values[zeros].any()
        assert values[steps].shape == (8,)
        assert values[bias].dtype == np.float32
    assert topology.producers["decoded"].input == ["size", "decoded.w", "decoded.b"]
    assert topology.producers["size"].input == ["c"]


def test_a_held_layer_reads_the_exact_tensor_that_an_int8_layer_rounds():
    g = SmallGraph()
    graph = g.ending_in(g.conv("x", "rounded"), g.conv("x", "held"))
    outputs, expected = run(to_qdq(graph, {"x": 1.0}, ["held"])), run(graph)
    assert error(outputs["held"], expected["held"]) < 0.002
    assert error(outputs["rounded"], expected["rounded"]) > 0.1


@pytest.mark.parametrize("op", ["Gemm", "MatMul"])
def test_nameless_products_with_constant_nodes_for_weights(op):
    g = SmallGraph((4, 16))
    values = numpy_helper.from_array(g.random.normal(size=(16, 6)).astype(np.float32))
    graph = g.ending_in(g.node(op, ["x", g.node("Constant", [], "w", value=values)], "y"), rank=2)
    for node in graph.proto.graph.node:
        node.name = ""
    quantised = to_qdq(graph, {"x": 0.03})
    assert operators(quantised).count("DequantizeLinear") == 2
    simulated = Simulation(graph, {"x": 0.03}, rounds_outputs=False).with_int8(["y"])
    assert error(run(quantised)["y"], simulated(random_input(graph))["y"]) < 1e-4
