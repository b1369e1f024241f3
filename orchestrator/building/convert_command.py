"""`convert`: writing the ONNX file that a build would send."""

from pathlib import Path
from tempfile import TemporaryDirectory

from orchestrator.building.conversion import fitted_graph, write_graph
from orchestrator.building.copies import input_copies
from orchestrator.building.pinning import with_pins
from orchestrator.capabilities import oldest_capabilities
from orchestrator.errors import Blocked, InputError
from orchestrator.events import BuildLog
from orchestrator.formats.base import Model
from orchestrator.formats.lookup import ModelSet
from orchestrator.options import Options
from orchestrator.planning.route import check_options, choose_route
from orchestrator.store.engines import Store
from orchestrator.strategies import strategy_for


def write_onnx(model_set: ModelSet, out: Path) -> list[Path]:
    """Write each network for a generation's oldest version, which later ones read."""
    options = model_set.options.model_copy(update={"route": "onnx"})
    if out.is_dir():
        raise InputError(f"{out} is a folder.", f"Name a file, such as {out / 'model.onnx'}.")
    written = []
    for model in model_set.models:
        path = out if len(model_set.models) == 1 else out.with_stem(f"{out.stem}-{model.name}")
        if path.exists() and any(f.exists() and f.samefile(path) for f in model.files.values()):
            raise InputError(f"{path} is one of the model's own files.", "Choose another --out.")
        written += _write_model(model, options, path)
    return written


def _write_model(original: Model, options: Options, path: Path) -> list[Path]:
    check_options(original, options)
    route = choose_route(original, options, oldest_capabilities(options.generation or "trt10"))
    store = Store()
    # Not the store's scratch folder, since `convert` works with a store that cannot be written.
    with TemporaryDirectory() as scratch, input_copies(Path(scratch), store.digests) as copies:
        model = copies.of_model(original)
        graph = fitted_graph(model, route)
        if graph.plugin_tail:
            raise Blocked(
                "An ONNX file cannot hold the YOLO plugin, which the builder adds.",
                "Use --decode graph, with --generation trt7 or later.",
            )
        graph = with_pins(model, options, graph, BuildLog()).graph
        if strategy_for(options).rewrites_graph(route):
            strategy = strategy_for(copies.of_data(original, options))
            inputs = copies.build_inputs(model, route, graph, store.root, BuildLog())
            graph = strategy.start(inputs).first().graph or graph
        return write_graph(graph, route, path, fp16=options.precision == "fp16")
