"""An SSD from the TensorFlow 1 Object Detection API, and its routes to each TensorRT."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.data.inputs import InputFiles
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.base import EngineFileName, Model, NativeSource, Route
from orchestrator.heads import head_for
from orchestrator.options import ModelOptions, Options, Preprocessing, Size

if TYPE_CHECKING:
    from orchestrator.formats.nms import OutputForm
    from orchestrator.formats.ssd.detector import Detector
    from orchestrator.formats.ssd.frozen_graph import Endpoints, FrozenGraph
    from orchestrator.formats.ssd.pipeline_config import PipelineConfig
    from orchestrator.graph.graph import Graph

NAMES = (
    "ssd_mobilenet_v1_coco",
    "ssd_mobilenet_v1_egohands",
    "ssd_mobilenet_v2_coco",
    "ssd_mobilenet_v2_egohands",
    "ssd_inception_v2_coco",
    "ssdlite_mobilenet_v2_coco",
)
# What existing programs feed. The ONNX route adapts a network that expects something else.
PREPROCESSING = Preprocessing(mean=127.5, scale=1 / 127.5)
_EXPORTED_NAME = "frozen_inference_graph"


@dataclass(frozen=True, kw_only=True)
class SsdModel(Model):
    format = "ssd"

    frozen: FrozenGraph = field(repr=False, compare=False)
    endpoints: Endpoints = field(repr=False, compare=False)
    config: PipelineConfig
    size: Size | None
    raw_outputs: bool

    @cached_property
    def detector(self) -> Detector:
        from orchestrator.formats.ssd.detector import read_detector

        return read_detector(self.frozen, self.endpoints, self.config, self.size)

    def route(self, tensorrt: TensorRTCapabilities, options: Options) -> Route:
        if options.route == "onnx":
            route = self._onnx_route(tensorrt)
            # The warnings are about outputs that an end-to-end engine does not have.
            return replace(route, warnings=()) if options.end_to_end else route
        obstacle = self._native_obstacle(tensorrt)
        if obstacle is None:
            plugins = () if tensorrt.at_least(7) else ("flatten_concat",)
            return Route("native", tensorrt, plugins=plugins)
        has_onnx_route = self.raw_outputs or builds_nms(tensorrt)
        if options.route is None and (has_onnx_route or tensorrt.generation == "rtx"):
            return self._onnx_route(tensorrt)
        if has_onnx_route:
            remedy = "Use --route onnx."
        else:
            remedy = "Use --route onnx with TensorRT 8, 10 or 11, or here with --raw-outputs."
        raise Blocked(f"{self.name} has no native route to {tensorrt}: {obstacle}.", remedy)

    def graph(self, route: Route) -> Graph:
        # TensorRT 11 dropped the plugin. Before it, the plugin is the safer form, as no shape in
        # the graph then depends on the image.
        form: OutputForm = "operator" if route.tensorrt.at_least(11) else "plugin"
        return self._to_graph(route.tensorrt.opset, form)

    def reference(self) -> Graph:
        return self._to_graph(self.reference_opset, "operator")

    def native_source(self, route: Route, scratch: Path) -> NativeSource:
        from orchestrator.formats.ssd.native import uff_source

        return uff_source(self.detector, self.files["graph"], route)

    def describe(self) -> dict[str, Any]:
        return self.detector.describe()

    def _to_graph(self, opset: int, form: OutputForm) -> Graph:
        from orchestrator.formats.ssd.to_onnx import to_onnx

        return to_onnx(self.detector, self.name, opset, "raw" if self.raw_outputs else form)

    def _native_obstacle(self, tensorrt: TensorRTCapabilities) -> str | None:
        if tensorrt.at_least(10):
            return "the UFF parser ended with TensorRT 8.6"
        if self.raw_outputs:
            return "that route always ends in NMS, and raw outputs were asked for"
        from orchestrator.formats.ssd.native import native_obstacle

        return native_obstacle(self.detector)

    def _onnx_route(self, tensorrt: TensorRTCapabilities) -> Route:
        if self.raw_outputs:
            warning = "The engine gives `boxes` and `scores`; existing programs expect `NMS`."
        elif builds_nms(tensorrt):
            warning = (
                "Through ONNX, Input, NMS and NMS_1 have a batch axis, so programs that call "
                "execute_async need execute_async_v2 or later, and NMS_1's count is a float."
            )
        else:
            native = "" if tensorrt.at_least(10) else "--route native, or "
            raise Blocked(
                f"The NMS of {self.name} cannot be built from ONNX with {tensorrt}.",
                f"Use {native}--raw-outputs for boxes and scores without NMS, "
                "or --route onnx with TensorRT 8, 10 or 11.",
            )
        return Route("onnx", tensorrt, warnings=(warning,))


def builds_nms(tensorrt: TensorRTCapabilities) -> bool:
    """Whether its ONNX parser takes NMS, as a plugin or as an operator."""
    return tensorrt.at_least(8) and tensorrt.generation != "rtx"


def load(path: Path, options: ModelOptions, name: str | None = None) -> Model:
    from orchestrator.formats.ssd.frozen_graph import find_endpoints, read_graph
    from orchestrator.formats.ssd.pipeline_config import PipelineConfig, find_config, read_config

    _refuse_foreign_options(path, options)
    files = InputFiles({"graph": path})
    frozen = read_graph(path)
    if config := options.pipeline_config or find_config(path):
        files.add("pipeline_config", config)
    name = name or (path.stem == _EXPORTED_NAME and path.absolute().parent.name) or path.stem
    return SsdModel(
        name=name,
        files=files,
        engine=EngineFileName(f"TRT_{name}", ".bin"),
        settings={"raw_outputs": options.raw_outputs}
        | ({"size": list(options.size)} if options.size else {}),
        preprocessing=PREPROCESSING,
        head=head_for(None if options.raw_outputs else "ssd"),
        frozen=frozen,
        endpoints=find_endpoints(frozen),
        config=read_config(config) if config else PipelineConfig(),
        size=options.size,
        raw_outputs=options.raw_outputs,
    )


def find(name: str, folders: Sequence[Path], options: ModelOptions) -> list[Model]:
    if not name.startswith(("ssd_", "ssdlite_")):
        return []
    places = (f"{name}.pb", f"ssd/{name}.pb", f"{name}/{_EXPORTED_NAME}.pb")
    for path in (folder / place for folder in folders for place in places):
        if path.exists():
            return [load(path, options, name)]
    if name not in NAMES:
        return []
    raise InputError(
        f"{name} needs {' or '.join(places)}, which is not in {' or '.join(map(str, folders))}.",
        "Put the frozen graph there, or name its folder with --models-dir.",
    )


def _refuse_foreign_options(path: Path, options: ModelOptions) -> None:
    if options.batch not in (None, 1):
        raise InputError(f"{path} is an SSD, which is built for batch 1.", "Leave out --batch.")
    for option in ("weights", "shape", "preset", "preprocessing"):
        if getattr(options, option):
            raise InputError(
                f"`{option}` does not apply to {path}: a frozen SSD graph decides that itself.",
                f"Leave out `{option}`.",
            )
