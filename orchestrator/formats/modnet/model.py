"""Finding MODNet, and fitting its graph to each TensorRT."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.data.inputs import InputFiles
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.base import EngineFileName, Model, Route, locate
from orchestrator.options import ModelOptions, Options, Preprocessing, Size

if TYPE_CHECKING:
    from orchestrator.graph.graph import Graph

NAME = "modnet"
DEFAULT_SIZE = Size(640, 480)
_BACKBONE_STRIDE = 32
_PREPROCESSING = Preprocessing(mean=127.5, scale=1 / 127.5)


@dataclass(frozen=True, kw_only=True)
class ModNet(Model):
    format = "modnet"

    source: Graph
    """The file's graph, with a static input."""

    def route(self, tensorrt: TensorRTCapabilities, options: Options) -> Route:
        self.refuse_native_route(options)
        if not tensorrt.at_least(7):
            raise Blocked(
                f"{self.name} needs opset 11, which {tensorrt} does not read.",
                "Use --generation trt7 or later; on a Jetson, that is JetPack 4.4 or later.",
            )
        return Route("onnx", tensorrt)

    def graph(self, route: Route) -> Graph:
        from orchestrator.formats.onnx.fitting import fit_to_parser
        from orchestrator.graph.passes.folding import fold_constants

        return fit_to_parser(fold_constants(self.source, self.name), route, self.name)

    def reference(self) -> Graph:
        return self.source

    def reading_from(self, copies: InputFiles) -> Model:
        from orchestrator.graph.reading import with_external_data

        return replace(self, files=copies, source=with_external_data(self.source, copies))


def load(path: Path, options: ModelOptions, name: str | None = None) -> Model:
    from orchestrator.graph.passes.folding import fix_shapes
    from orchestrator.graph.reading import read_onnx

    if options.weights or options.shape or options.batch not in (None, 1):
        raise InputError(
            "MODNet is one file, built for one picture at a time.",
            f"Leave out --weights, --shape and --batch, or build it as any ONNX: --model {path}.",
        )
    files = InputFiles()
    graph = read_onnx(path, files.add)
    size = _size_of(graph, path, options.size)
    return ModNet(
        name=name or NAME,
        files=files,
        engine=EngineFileName(name or NAME),
        settings={"size": str(size), "batch": 1},
        preprocessing=options.preprocessing or _PREPROCESSING,
        source=fix_shapes(graph, {graph.inputs[0].name: (1, 3, size.height, size.width)}),
    )


def find(name: str, folders: Sequence[Path], options: ModelOptions) -> list[Model]:
    if name != NAME:
        return []
    return [load(locate(name, folders, ["modnet.onnx"]), options)]


def _size_of(graph: Graph, path: Path, asked: Size | None) -> Size:
    match [spec.shape for spec in graph.inputs], len(graph.outputs):
        case [(1 | None, 3 | None, height, width)], 1:
            size = asked or Size(width or DEFAULT_SIZE.width, height or DEFAULT_SIZE.height)
        case _:
            raise InputError(
                f"{path} is not MODNet, which takes one 1x3xHxW picture and gives one matte.",
                f"Build it as any ONNX: --model {path}.",
            )
    if size != (fixed := Size(width or size.width, height or size.height)):
        raise InputError(
            f"{path} was exported for the size {fixed}, so it cannot be {size}.",
            "Leave out --size, or export it again at that size.",
        )
    if not (width and height) and any(side % _BACKBONE_STRIDE for side in size):
        raise InputError(
            f"MODNet's width and height must be multiples of {_BACKBONE_STRIDE}, unlike {size}.",
            f"Use a --size such as {DEFAULT_SIZE}.",
        )
    return size
