"""Finding darknet models by path or by name, and choosing how their heads are decoded."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.data.inputs import InputFiles
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.base import EngineFileName, Model, Route
from orchestrator.formats.darknet.layers import DarknetNetwork
from orchestrator.formats.darknet.network import read_network
from orchestrator.heads import head_for
from orchestrator.options import (
    MAX_TENSOR_VALUES,
    ModelOptions,
    Options,
    Preprocessing,
    Size,
    parse_size,
)

if TYPE_CHECKING:
    from orchestrator.graph.graph import Graph

PLUGIN = "yolo_layer"
_PLUGIN_MAX_ANCHORS = 6
_SIZED_NAME = re.compile(r"(?P<family>.+)-(?P<size>[1-9]\d{1,3}(x[1-9]\d{1,3})?)")


@dataclass(frozen=True, kw_only=True)
class DarknetModel(Model):
    format = "darknet"

    network: DarknetNetwork

    def route(self, tensorrt: TensorRTCapabilities, options: Options) -> Route:
        self.refuse_native_route(options)
        self._check_region(tensorrt, options)
        if not tensorrt.at_least(6):
            raise Blocked(
                f"{tensorrt} can build neither the YOLO decode nor its plugin.",
                "Use TensorRT 6 or later: JetPack 4.3 or later, or --generation trt8.",
            )
        decode = options.decode or ("graph" if tensorrt.at_least(7) else "plugin")
        if not tensorrt.at_least(7) and (decode == "graph" or self.settings["batch"] > 1):
            raise Blocked(
                f"{tensorrt} builds YOLO only with the plugin, and at batch 1.",
                "Leave out --decode and --batch, or use TensorRT 7 or later.",
            )
        if decode == "plugin":
            self._check_plugin(tensorrt)
        return Route("onnx", tensorrt, decode, plugins=(PLUGIN,) if decode == "plugin" else ())

    def graph(self, route: Route) -> Graph:
        plugin, fused = route.decode == "plugin", route.tensorrt.at_least(8, 5)
        return self._convert(route.tensorrt.opset, plugin=plugin, fused=fused)

    def reference(self) -> Graph:
        return self._convert(self.reference_opset, plugin=False, fused=False)

    def describe(self) -> dict[str, Any]:
        heads = self.network.heads
        return {
            "layers": len(self.network.layers),
            "classes": max(head.classes for head in heads),
            "strides": [self.network.input.width // head.shape.width for head in heads],
            "rows": sum(head.rows for head in heads),
        }

    def class_names(self, options: ModelOptions) -> tuple[str, ...]:
        names, classes = super().class_names(options), self.describe()["classes"]
        if names and len(names) != classes:
            raise InputError(
                f"{options.names} has {len(names)} names, but {self.name} has {classes} classes.",
                "Write one name a line, with no blank lines between them.",
            )
        return names

    def _convert(self, opset: int, *, plugin: bool, fused: bool) -> Graph:
        from orchestrator.formats.darknet.to_onnx import to_onnx

        weights, batch = self.files["weights"], self.settings["batch"]
        return to_onnx(self.network, weights, batch, opset, plugin=plugin, fused=fused)

    def _check_region(self, tensorrt: TensorRTCapabilities, options: Options) -> None:
        region = next((head for head in self.network.heads if head.softmax), None)
        if region and not tensorrt.at_least(7):
            raise Blocked(
                f"{tensorrt} cannot build the decode of the [region] at line {region.line}.",
                "Use TensorRT 7 or later: JetPack 4.4 or later, or --generation trt8.",
            )
        if region and options.decode == "plugin":
            raise Blocked(
                f"The plugin has no softmax, which the [region] at line {region.line} needs.",
                "Use --decode graph.",
            )

    def _check_plugin(self, tensorrt: TensorRTCapabilities) -> None:
        if tensorrt.strongly_typed:
            raise Blocked(f"{tensorrt} cannot load the YOLO plugin.", "Use --decode graph.")
        _, height, width = self.network.input
        for head in self.network.heads:
            stride = width // head.shape.width
            covered = (head.shape.height * stride, head.shape.width * stride)
            if len(head.anchors) > _PLUGIN_MAX_ANCHORS or covered != (height, width):
                raise Blocked(
                    f"The plugin cannot decode the head at line {head.line}: it takes up to "
                    f"{_PLUGIN_MAX_ANCHORS} anchors, and one whole stride for both directions.",
                    "Use --decode graph, on TensorRT 7 or later.",
                )


def load(path: Path, options: ModelOptions, name: str | None = None) -> Model:
    files = InputFiles({"cfg": path})
    network = read_network(path, options.size)
    largest = max(map(math.prod, (network.input, *(layer.shape for layer in network.layers))))
    if (options.batch or 1) > (most := MAX_TENSOR_VALUES // largest):
        raise InputError(
            f"At --batch {options.batch}, {path} has a tensor larger than TensorRT can hold.",
            f"Use a batch of at most {most}, or a smaller size.",
        )
    weights = files.add("weights", options.weights or path.with_suffix(".weights"))
    if not weights.is_file():
        raise InputError(f"There is no file {weights}.", "Name the weights file with --weights.")
    name = name or path.stem
    size = Size(network.input.width, network.input.height)
    shows_size = options.size or name.endswith(f"-{size}")
    ending = f"-{size}" if shows_size else ""
    return DarknetModel(
        name=name,
        files=files,
        engine=EngineFileName(name.removesuffix(ending), f"{ending}.trt"),
        settings={"size": str(size), "batch": options.batch or 1},
        preprocessing=options.preprocessing
        or Preprocessing(scale=1 / 255, resize="letterbox" if network.letterbox else "stretch"),
        head=head_for("darknet"),
        network=network,
    )


def find(name: str, folders: Sequence[Path], options: ModelOptions) -> list[Model]:
    """`yolov4-416` is yolov4-416.cfg if that exists, and otherwise yolov4.cfg at that size."""
    sized = _SIZED_NAME.fullmatch(name)
    exact = _find_cfg(name, folders)
    if not sized:
        return [load(exact, options)] if exact else []
    if not (path := exact or _find_cfg(sized["family"], folders)):
        return []
    size = parse_size(sized["size"])
    if options.size not in (None, size):
        raise InputError(
            f"{name} is {size}, but --size is {options.size}.",
            f"Use --model {sized['family']}-{options.size}, or name the cfg by its path.",
        )
    if exact:
        _, height, width = read_network(exact).input
        if (width, height) != size:
            raise InputError(
                f"{exact} has width={width} and height={height}, but its name says {size}.",
                "Correct one of them, or name the cfg by its path.",
            )
    weights = options.weights or path.with_suffix(".weights")
    family_weights = path.with_name(f"{sized['family']}.weights")
    if not options.weights and not weights.exists() and family_weights.exists():
        weights = family_weights
    completed = options.model_copy(update={"size": size, "weights": weights})
    return [load(path, completed, f"{sized['family']}-{size}")]


def _find_cfg(stem: str, folders: Sequence[Path]) -> Path | None:
    paths = (folder / inner / f"{stem}.cfg" for folder in folders for inner in ("", "yolo"))
    return next((path for path in paths if path.is_file()), None)
