"""From a model to the ONNX file that one TensorRT reads: for a build, and for `convert`."""

from pathlib import Path

from orchestrator.formats.base import Model, Route
from orchestrator.graph.graph import Graph
from orchestrator.graph.passes.old_parsers import for_old_parsers
from orchestrator.options import Options


def fitted_graph(model: Model, route: Route) -> Graph:
    """The FP32 graph for one TensorRT, with the exact rewrites that keep layers on a DLA."""
    if not route.for_dla:
        return model.graph(route)
    from orchestrator.dla.rewrites import rewrite_for_dla

    return rewrite_for_dla(model.graph(route), route.tensorrt)


def with_end_to_end(graph: Graph, model: Model, options: Options, route: Route) -> Graph:
    """Add any preprocessing and NMS. It comes after quantisation, which sees the plain graph."""
    if not route.end_to_end:
        return graph
    from orchestrator.end_to_end.assembly import end_to_end_graph
    from orchestrator.end_to_end.interface import EndToEnd

    return end_to_end_graph(graph, EndToEnd(model, options, route.tensorrt))


def write_graph(graph: Graph, route: Route, path: Path, *, fp16: bool) -> list[Path]:
    """Apply the last passes, and write the file."""
    if fp16:
        from orchestrator.graph.passes.fp16 import to_fp16

        graph = to_fp16(graph)
    return for_old_parsers(graph, route.tensorrt).save(path)
