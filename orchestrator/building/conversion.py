"""Writing a model in the form that one TensorRT builds from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.dla.rewrites import rewrite_for_dla
from orchestrator.formats.base import Model, Route
from orchestrator.graph.graph import Graph
from orchestrator.graph.passes.fp16 import to_fp16
from orchestrator.graph.passes.old_parsers import for_old_parsers
from orchestrator.options import Precision


@dataclass(frozen=True)
class ConvertedModel:
    """A job's share of the model."""

    spec: dict[str, Any]
    """Keys of job.json."""
    files: dict[str, Path]
    outputs: dict[str, str] = field(default_factory=dict)
    """The reference's name for each output of the engine, where a parser renames them."""


def fitted_graph(model: Model, route: Route) -> Graph:
    """The FP32 graph, with the exact rewrites that this TensorRT and device are better off with."""
    graph = model.graph(route)
    return rewrite_for_dla(graph, route.tensorrt) if route.for_dla else graph


def onnx_source(
    model: Model, graph: Graph, route: Route, precision: Precision, folder: Path
) -> ConvertedModel:
    if route.tensorrt.strongly_typed and precision == "fp16":
        graph = to_fp16(graph)
    files = for_old_parsers(graph, route.tensorrt).save(folder / "model.onnx")
    source: dict[str, Any] = {"format": "onnx", "file": "in/model.onnx", "tail": graph.plugin_tail}
    profile = {name: shapes._asdict() for name, shapes in model.profile.items()}
    if profile and not route.tensorrt.at_least(7):  # These drop the batch axis, and need its limit.
        source["max_batch"] = max(shapes.max[0] for shapes in model.profile.values())
        profile = {}
    spec = {"source": source, "fp32_tensors": sorted(graph.fp32_tensors), "profile": profile}
    return ConvertedModel(spec, {path.name: path for path in files})
