import numpy as np
import pytest

from orchestrator.graph.builder import GraphBuilder
from orchestrator.graph.passes.fp16 import to_fp16
from orchestrator.graph.passes.instance_norm import expand_instance_norm
from orchestrator.graph.reference import Reference


def instance_norm(shape, opset=11, constant_scale=True):
    builder = GraphBuilder("norm", opset)
    source = builder.input("x", ["batch", *shape[1:]])
    scale = builder.constant("s", [2, -1, 0.5]) if constant_scale else builder.input("s", [3])
    inputs = [source, scale, builder.constant("b", [0.1, 0, -3])]
    builder.node("InstanceNormalization", inputs, "y", epsilon=0.25)
    builder.output("y", ["batch", *shape[1:]])
    return builder.finish()


def operators(graph):
    return {node.op_type for node in graph.proto.graph.node}


@pytest.mark.parametrize("opset", [9, 13, 18])
@pytest.mark.parametrize("shape", [(2, 3, 7), (2, 3, 5, 4), (1, 3, 2, 3, 4)])
def test_plain_operators_give_the_same_values(shape, opset):
    graph = instance_norm(shape, opset)
    feed = {"x": np.random.default_rng(0).normal(3, 1, shape).astype(np.float32)}

    expanded = expand_instance_norm(graph)

    assert "InstanceNormalization" not in operators(expanded)
    np.testing.assert_allclose(Reference(expanded)(feed)["y"], Reference(graph)(feed)["y"], 0, 1e-5)


def test_the_statistics_stay_in_fp32():
    half = to_fp16(expand_instance_norm(instance_norm((1, 3, 8, 8))))
    made = {name for node in half.proto.graph.node for name in node.output}
    assert {"y.mean", "y.squares", "y.variance", "y.deviation", "y.scaled.fp16"} <= made


def test_factors_that_are_not_constant_are_left_to_the_parser():
    graph = expand_instance_norm(instance_norm((1, 3, 8, 8), constant_scale=False))
    assert operators(graph) == {"InstanceNormalization"}
