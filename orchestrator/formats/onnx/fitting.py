"""Fitting a user's graph to one TensorRT's ONNX parser."""

from orchestrator.formats.base import Route
from orchestrator.graph.graph import Graph
from orchestrator.graph.passes.instance_norm import expand_instance_norm
from orchestrator.graph.passes.opset import fit_opset


def fit_to_parser(graph: Graph, route: Route, name: str) -> Graph:
    """The graph as that parser reads it, or `Blocked`."""
    graph = fit_opset(graph, route.tensorrt, name)
    return graph if route.tensorrt.at_least(10) else expand_instance_norm(graph)
