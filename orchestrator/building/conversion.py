"""From a model to the ONNX file that one TensorRT reads: for a build, and for `convert`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.capabilities import oldest_capabilities
from orchestrator.dla.rewrites import rewrite_for_dla
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.base import Model, Route
from orchestrator.formats.lookup import ModelSet
from orchestrator.graph.graph import Graph
from orchestrator.graph.passes.fp16 import to_fp16
from orchestrator.graph.passes.old_parsers import for_old_parsers
from orchestrator.job_format import CaffeSource, OnnxSource, UffSource
from orchestrator.options import Precision, ShapeRange
from orchestrator.planning.route import check_options, choose_route
from orchestrator.strategies import strategy_for
from orchestrator.strategies.base import BuildInputs, Strategy


@dataclass(frozen=True)
class ConvertedModel:
    """A model as a build job takes it."""

    source: OnnxSource | CaffeSource | UffSource
    files: dict[str, Path]
    fp32_tensors: Sequence[str] = ()
    profile: dict[str, ShapeRange] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    """The reference's name for each output of the engine, where a parser renames them."""


def fitted_graph(model: Model, route: Route) -> Graph:
    """The FP32 graph for one TensorRT, with the exact rewrites that keep layers on a DLA."""
    graph = model.graph(route)
    return rewrite_for_dla(graph, route.tensorrt) if route.for_dla else graph


def write_graph(graph: Graph, route: Route, path: Path, *, fp16: bool) -> list[Path]:
    """Apply the passes that come after any quantisation, and write the file."""
    return for_old_parsers(to_fp16(graph) if fp16 else graph, route.tensorrt).save(path)


def convert_for_build(
    model: Model, graph: Graph, route: Route, precision: Precision, folder: Path
) -> ConvertedModel:
    # The other generations take FP16 from a builder flag.
    fp16 = precision == "fp16" and route.tensorrt.strongly_typed
    files = write_graph(graph, route, folder / "model.onnx", fp16=fp16)
    profile, max_batch = model.profile, None
    if profile and not route.tensorrt.at_least(7):  # These drop the batch axis, and need its limit.
        profile, max_batch = {}, max(shapes.max[0] for shapes in profile.values())
    source = OnnxSource(file="in/model.onnx", tail=graph.plugin_tail, max_batch=max_batch)
    return ConvertedModel(source, {p.name: p for p in files}, sorted(graph.fp32_tensors), profile)


def write_onnx(model_set: ModelSet, out: Path) -> list[Path]:
    """`convert`: write each network for a generation's oldest version, which later ones read."""
    options = model_set.options.model_copy(update={"route": "onnx"})
    if out.is_dir():
        raise InputError(f"{out} is a folder.", f"Name a file, such as {out / 'model.onnx'}.")
    strategy, written = strategy_for(options), []
    for model in model_set.models:
        path = out if len(model_set.models) == 1 else out.with_stem(f"{out.stem}-{model.name}")
        if path.exists() and any(map(path.samefile, model.files.values())):
            raise InputError(f"{path} is one of the model's own files.", "Choose another --out.")
        check_options(model, options)
        route = choose_route(model, options, oldest_capabilities(options.generation or "trt10"))
        graph = fitted_graph(model, route)
        if graph.plugin_tail:
            raise Blocked(
                "An ONNX file cannot hold the YOLO plugin, which the builder adds.",
                "Use --decode graph, with --generation trt7 or later.",
            )
        if strategy.rewrites_graph(route):
            graph = _rewritten(strategy, model, route, graph)
        written += write_graph(graph, route, path, fp16=options.precision == "fp16")
    return written


def _rewritten(strategy: Strategy, model: Model, route: Route, graph: Graph) -> Graph:
    from orchestrator.store.engines import Store

    store = Store()
    with store.scratch() as scratch:
        inputs = BuildInputs(model, route, graph, scratch, store.root, store.digests.of)
        return strategy.start(inputs).first().graph or graph
