"""The `build` and `run` tasks."""

import json
from pathlib import Path
from typing import Any, Dict, List, Optional

from builders import measuring, plugins
from builders.adapters import Adapter, open_adapter
from builders.build import ENGINE, build_engine
from builders.log import Log
from builders.report import OUT, Report
from builders.tensors import describe, load_tensors, save_tensors
from orchestrate_runtime.cuda import Gpu, open_gpu
from orchestrate_runtime.engine import Engine


def run(spec: Dict[str, Any], report: Report) -> None:
    building = spec["task"] == "build"
    if building and ENGINE.exists():
        ENGINE.unlink()
    report.log.records_dla = building and bool(spec.get("dla"))
    report.log.needs_driver = has_gpu = spec.get("has_gpu", True)
    adapter = open_adapter(spec["generation"], report.log)
    report.result["tensorrt"] = adapter.full_version
    adapter.check_version(spec.get("tensorrt"))
    if not has_gpu:
        _build(adapter, spec, None, report)
        return
    with open_gpu() as gpu:
        _build(adapter, spec, gpu, report)
        _try_engine(adapter, ENGINE if building else Path(spec["engine"]), spec, report)


def _build(adapter: Adapter, spec: Dict[str, Any], gpu: Optional[Gpu], report: Report) -> None:
    """Load the plugins, which both tasks need, and build the engine if that is the task."""
    if spec.get("plugins"):
        with report.stage("compiling plugins"):
            for name in spec["plugins"]:
                plugins.load(adapter, plugins.compile_library(adapter, name, gpu))
    if spec.get("libraries"):
        with report.stage("loading"):
            for library in spec["libraries"]:
                plugins.load(adapter, Path(library))
    adapter.register_stock_plugins()
    if spec["task"] == "build":
        build_engine(adapter, spec, gpu, report)
        report.log.records_dla = False


def _try_engine(adapter: Adapter, path: Path, spec: Dict[str, Any], report: Report) -> None:
    with report.stage("loading"):
        dla = spec.get("dla")
        engine = Engine(
            adapter.trt,
            adapter.logger,
            path.read_bytes(),
            dla and dla["core"],
            has_plugin_libraries=bool(spec.get("plugins") or spec.get("libraries")),
        )
        report.result.update(
            loaded=True,
            tensors=[describe(tensor) for tensor in engine.tensors],
            implicit_batch=engine.implicit_batch,
            dla_core_selected=engine.dla_core_selected,
            layers=_layers(engine, report.log),
        )
    feeds = spec.get("feeds") or []
    if not feeds:
        return
    with report.stage("running"):
        for index, feed in enumerate(feeds):
            save_tensors(OUT / f"outputs-{index}.npz", engine.infer(load_tensors(feed)))
            report.progress((index + 1) / len(feeds))
    if spec.get("measure_latency"):
        with report.stage("measuring latency"):
            report.result.update(measuring.performance(engine, load_tensors(feeds[0])))
    if spec.get("time_layers"):
        with report.stage("timing layers"):
            times = measuring.layer_times(adapter.trt, engine, load_tensors(feeds[0]))
            report.result["layer_times"] = times


def _layers(engine: Engine, log: Log) -> Optional[List[Any]]:
    """The inspector's layers: objects, or only names for an engine built without detail."""
    text = engine.inspect()
    if not text:
        return None
    try:
        return list(json.loads(text, strict=False, parse_constant=str)["Layers"])
    except (ValueError, KeyError) as error:
        log.warn(f"The engine inspector's report cannot be read: {error}")
        return None
