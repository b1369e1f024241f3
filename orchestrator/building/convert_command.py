"""`convert`: writing the ONNX file that a build would send."""

from pathlib import Path
from tempfile import TemporaryDirectory

from orchestrator.building.conversion import fitted_graph, with_end_to_end, write_graph
from orchestrator.building.copies import input_copies
from orchestrator.capabilities import oldest_capabilities
from orchestrator.errors import Blocked, InputError
from orchestrator.events import SILENT, BuildLog, Reporter
from orchestrator.formats.base import Model, Route
from orchestrator.formats.lookup import ModelSet
from orchestrator.options import Options
from orchestrator.planning.route import check_options, choose_route
from orchestrator.platforms.facts import Target
from orchestrator.store.engines import Store
from orchestrator.strategies import strategy_for


def write_onnx(
    model_set: ModelSet, out: Path, target: Target | None = None, reporter: Reporter = SILENT
) -> list[Path]:
    """Write each network for the target, or else for a generation."""
    options = model_set.options.model_copy(update={"route": "onnx"})
    if out.is_dir():
        raise InputError(f"{out} is a folder.", f"Name a file, such as {out / 'model.onnx'}.")
    written = []
    for model in model_set.models:
        path = out if len(model_set.models) == 1 else out.with_stem(f"{out.stem}-{model.name}")
        if path.exists() and any(f.exists() and f.samefile(path) for f in model.files.values()):
            raise InputError(f"{path} is one of the model's own files.", "Choose another --out.")
        written += _write_model(model, options, target, path, reporter)
    return written


def _route(model: Model, options: Options, target: Target | None) -> Route:
    """With no target, the route to a generation's oldest version, whose graph later ones read."""
    if target:
        from orchestrator.planning.plan import make_plan

        return make_plan(model, options, target).route
    check_options(model, options)
    return choose_route(model, options, oldest_capabilities(options.generation or "trt10"))


def _write_model(
    original: Model, options: Options, target: Target | None, path: Path, reporter: Reporter
) -> list[Path]:
    route = _route(original, options, target)
    # Such a target is sent FP32, and its builder's flags choose the precision.
    is_fp32 = target is not None and not route.tensorrt.strongly_typed
    store = Store()
    # Not the store's scratch folder, since `convert` works with a store that cannot be written.
    with TemporaryDirectory() as scratch, input_copies(Path(scratch), store.digests) as copies:
        model = copies.of_model(original)
        if options.precision == "fp32" and not route.for_dla:
            graph = fitted_graph(model, route)
        else:  # This loads onnxruntime and OpenCV.
            from orchestrator.building.preparation import prepare_graph

            prepared = prepare_graph(model, options, route, BuildLog(reporter))
            graph = prepared.graph
            if prepared.approximation:
                reporter.note(f"{path.name} approximates {prepared.approximation.summary}.")
        if graph.plugin_tail:
            raise Blocked(
                "An ONNX file cannot hold the YOLO plugin, which the builder adds.",
                "Use --decode graph, with --generation trt7 or later.",
            )
        if not is_fp32 and strategy_for(options).rewrites_graph(route):
            strategy = strategy_for(copies.of_data(original, options))
            inputs = copies.build_inputs(model, route, graph, store.root, BuildLog())
            graph = strategy.start(inputs).first().graph or graph
        graph = with_end_to_end(graph, model, options, route)
        return write_graph(graph, route, path, fp16=not is_fp32 and options.precision == "fp16")
