"""From a model to the ONNX file that one TensorRT reads: for a build, and for `convert`."""

from pathlib import Path

from orchestrator.formats.base import Model, Route
from orchestrator.graph.graph import Graph
from orchestrator.graph.passes.old_parsers import for_old_parsers


def fitted_graph(model: Model, route: Route) -> Graph:
    """The FP32 graph for one TensorRT, with the exact rewrites that keep layers on a DLA."""
    if not route.for_dla:
        return model.graph(route)
    from orchestrator.dla.rewrites import rewrite_for_dla

    return rewrite_for_dla(model.graph(route), route.tensorrt)


def write_graph(graph: Graph, route: Route, path: Path, *, fp16: bool) -> list[Path]:
    """Apply the passes that come after any quantisation, and write the file."""
    if fp16:
        from orchestrator.graph.passes.fp16 import to_fp16

        graph = to_fp16(graph)
    return for_old_parsers(graph, route.tensorrt).save(path)
