"""`convert`: the ONNX file that a build would start from."""

from pathlib import Path

from orchestrator.building.conversion import fitted_graph
from orchestrator.capabilities import oldest_capabilities
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.base import Model, Route
from orchestrator.formats.lookup import ModelSet
from orchestrator.graph.graph import Graph
from orchestrator.graph.passes.fp16 import to_fp16
from orchestrator.graph.passes.old_parsers import for_old_parsers
from orchestrator.options import Options
from orchestrator.planning import check_options, choose_route


def write_onnx(selection: ModelSet, out: Path) -> list[Path]:
    """Write each network for the oldest release of a generation, which later ones read too."""
    options = selection.options.model_copy(update={"route": "onnx"})
    if out.is_dir():
        raise InputError(f"{out} is a folder.", f"Name a file, such as {out / 'model.onnx'}.")
    written = []
    for model in selection.models:
        path = out if len(selection.models) == 1 else out.with_stem(f"{out.stem}-{model.name}")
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
        if options.precision == "int8":
            graph = _quantised(model, route, options, graph)
        elif options.precision == "fp16":
            graph = to_fp16(graph)
        written += for_old_parsers(graph, route.tensorrt).save(path)
    return written


def _quantised(model: Model, route: Route, options: Options, graph: Graph) -> Graph:
    from orchestrator.quantisation.attempts import Int8Build
    from orchestrator.store.engines import Store

    if not route.tensorrt.strongly_typed:
        raise Blocked(
            f"{route.tensorrt} calibrates INT8 while it builds, from an FP32 graph.",
            "For a Q/DQ graph, use --generation trt11 or rtx.",
        )
    store = Store()
    with store.scratch() as scratch:
        int8 = Int8Build(
            model,
            route,
            options,
            graph,
            folder=store.calibrations,
            scratch=scratch,
            digest=store.digests.of,
        )
        return int8.first_attempt().graph or graph
