import numpy as np
import onnx
import pytest

from orchestrator.capabilities import capabilities_of
from orchestrator.dla.prediction import predict_placement
from orchestrator.dla.rewrites import rewrite_for_dla
from orchestrator.graph.topology import Topology
from orchestrator.quantisation.calibration import fit_scales, missing_scales
from tests.support.shapes import shapes_model
from tests.support.small_graphs import SmallGraph, operators, run

TRT7, TRT8 = capabilities_of("7.1.3"), capabilities_of("8.2.1")


def rewritten(graph, tensorrt=TRT8, tolerance=0.0):
    """The rewritten graph, once it is known to be valid, equal, and wholly for a Xavier's DLA."""
    result = rewrite_for_dla(graph, tensorrt)
    onnx.checker.check_model(result.to_proto(), full_check=True)
    expected, actual = run(graph), run(result)
    assert list(actual) == list(expected)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=tolerance)
    assert predict_placement(graph, "xavier", tensorrt).fallbacks
    assert not predict_placement(result, "xavier", tensorrt).fallbacks
    return result


@pytest.mark.parametrize(
    ("sizes", "pools"), [((5, 9, 13), 3), ((13, 9, 5), 5), ((11,), 3), ((9, 9), 3), ((7, 21), 5)]
)
def test_large_max_pools_become_chains(sizes, pools):
    g = SmallGraph()
    graph = g.ending_in(*(g.pool("x", f"pool{i}", size) for i, size in enumerate(sizes)))
    assert operators(rewritten(graph)) == ["MaxPool"] * pools


@pytest.mark.parametrize(
    "attributes", [{"strides": [2, 2]}, {"pads": [0] * 4}, {"kernel_shape": [9, 11]}]
)
def test_other_pools_are_left(attributes):
    g = SmallGraph()
    graph = g.ending_in(g.pool("x", "pool", 9, **attributes))
    assert rewrite_for_dla(graph, TRT8).proto == graph.proto


@pytest.mark.parametrize("opset", [9, 11, 13])
@pytest.mark.parametrize(("start", "stop"), [(4, 8), (0, 3), (-2, 2**31 - 1)])
def test_a_channel_slice_becomes_a_convolution(opset, start, stop):
    g = SmallGraph(opset=opset)
    graph = g.ending_in(g.slice("x", 1, start, stop, "part"))
    assert operators(rewritten(graph)) == ["Conv"]


def test_pointwise_convolutions_absorb_a_slice():
    g = SmallGraph()
    part = g.slice("x", 1, 4, 8, "part")
    result = rewritten(g.ending_in(g.conv(part, "a", 4), g.conv(part, "b", 4)), tolerance=1e-6)
    assert operators(result) == ["Conv", "Conv"]
    assert not result.proto.graph.initializer
    assert "a.w" not in result.weights


def test_a_split_is_removed_part_by_part():
    g = SmallGraph()
    sizes = g.constant("sizes", [2, 6], np.int64)
    first, second = g.node_with_outputs("Split", ["x", sizes], ["first", "second"], axis=1)
    graph = g.ending_in(g.conv(first, "a", 2), g.conv(second, "b", 6, size=3))
    assert operators(rewritten(graph, tolerance=1e-6)) == ["Conv"] * 3


def test_spatial_slices_and_the_decode_are_left():
    g = SmallGraph()
    rows = g.slice("x", 2, 0, 4, "rows")
    with g.in_fp32():
        boxes = g.slice("x", 1, 0, 4, "boxes")
    graph = g.ending_in(rows, boxes)
    assert rewrite_for_dla(graph, TRT8).proto == graph.proto


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool"])
@pytest.mark.parametrize(("height", "width", "stages"), [(7, 7, 1), (56, 28, 2), (1, 160, 3)])
def test_global_pools_are_done_in_stages(op, height, width, stages):
    g = SmallGraph((1, 4, height, width))
    result = rewritten(g.ending_in(g.node(op, ["x"], "y")), tolerance=1e-6)
    assert len(operators(result)) == stages


def test_a_global_pool_over_a_large_prime_is_left():
    g = SmallGraph((1, 4, 13, 13))
    graph = g.ending_in(g.node("GlobalAveragePool", ["x"], "y"))
    assert rewrite_for_dla(graph, TRT8).proto == graph.proto


def test_leaky_relu_is_spelt_out_only_where_the_dla_lacks_it():
    g = SmallGraph(opset=11)
    graph = g.ending_in(g.node("LeakyRelu", ["x"], "y", alpha=0.1))
    assert operators(rewritten(graph, TRT7)) == ["BatchNormalization", "Max"]
    assert operators(rewrite_for_dla(graph, TRT8)) == ["LeakyRelu"]


@pytest.mark.parametrize("tensorrt", [TRT7, TRT8], ids=str)
def test_a_whole_detector_gives_the_same_boxes(tensorrt):
    graph = shapes_model().reference()
    result = rewrite_for_dla(graph, tensorrt)
    np.testing.assert_allclose(run(result)["detections"], run(graph)["detections"], atol=1e-4)
    before, after = (predict_placement(each, "xavier", tensorrt) for each in (graph, result))
    assert len(after.subgraphs) < len(before.subgraphs) or after.dla_layers > before.dla_layers
    left = {
        Topology(result).producers[each.layer].op_type
        for each in after.fallbacks
        if each.layer not in graph.fp32_tensors
    }
    assert left == ({"Softplus"} if tensorrt == TRT8 else {"Softplus", "Resize"})


def test_one_calibration_serves_before_and_after():
    g = SmallGraph(opset=11)
    active = g.node("LeakyRelu", [g.conv("x", "a")], "active", alpha=0.1)
    pooled = g.pool(g.conv(g.slice(active, 1, 0, 4, "part"), "b", 4), "pooled", 13)
    graph = g.ending_in(g.conv(g.node("GlobalAveragePool", [pooled], "mean"), "c"))
    forms = [Topology(graph), Topology(rewrite_for_dla(graph, TRT7))]
    for calibrated, built in (forms, forms[::-1]):
        scales = {name: 1.0 + index for index, name in enumerate(sorted(calibrated.activations))}
        fitted = fit_scales(scales, built)
        assert not missing_scales(fitted, built)
        assert fitted.keys() == built.activations
        assert all(fitted[name] == scales[name] for name in fitted.keys() & scales.keys())
