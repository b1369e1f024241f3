import numpy as np
import onnx
import pytest

from orchestrator.capabilities import capabilities_of
from orchestrator.graph.builder import GraphBuilder
from orchestrator.graph.graph import Weight
from orchestrator.graph.passes.old_parsers import for_old_parsers
from orchestrator.graph.reference import Reference


def written_for(tensorrt):
    """A graph with a weight, a constant and, from opset 11, an empty `roi`."""
    tensorrt = capabilities_of(tensorrt)
    builder = GraphBuilder("test", tensorrt.opset)
    twos = builder.weight("twos", Weight.of(np.full((1, 1, 1, 1), 2, np.float32)))
    doubled = builder.node("Mul", [builder.input("x", (1, 1, 1, 1)), twos], "doubled")
    builder.output(builder.upsample_nearest(doubled, 2, "y"), (1, 1, 2, 2))
    return for_old_parsers(builder.finish(), tensorrt)


@pytest.mark.parametrize("tensorrt", ["5.1.6", "6.0.1", "7.0.0", "7.1.3"])
def test_the_graph_stays_valid_and_computes_the_same(tensorrt):
    graph = written_for(tensorrt)
    onnx.checker.check_model(graph.to_proto(), full_check=True)
    assert [spec.name for spec in graph.inputs] == ["x"]
    outputs = Reference(graph)({"x": np.full((1, 1, 1, 1), 3, np.float32)})
    assert outputs["y"].tolist() == [[[[6, 6], [6, 6]]]]


def test_tensorrt_5_finds_every_initializer_among_the_inputs():
    graph = written_for("5.1.6").to_proto().graph
    assert {value.name for value in graph.input} == {"x", "twos", "y.scales"}


@pytest.mark.parametrize("tensorrt", ["7.0.0", "7.1.3"])
def test_early_tensorrt_7_gets_no_empty_initializer(tensorrt):
    graph = written_for(tensorrt).to_proto().graph
    assert {tensor.name for tensor in graph.initializer} == {"twos", "y.scales"}
