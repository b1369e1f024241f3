"""Loading an ONNX model: its graph, its shapes, and what its inputs and outputs mean."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.data.inputs import InputFiles
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.base import EngineFileName, Model, Route
from orchestrator.options import ModelOptions, Options, Size

if TYPE_CHECKING:
    from orchestrator.formats.onnx.shapes import ShapedGraph
    from orchestrator.graph.graph import Graph


@dataclass(frozen=True, kw_only=True)
class OnnxModel(Model):
    format = "onnx"

    shaped: ShapedGraph
    classes: int | None = None
    fitting_presets: tuple[str, ...] = ()
    """For an image model that has no head."""

    @property
    def source(self) -> Graph:
        return self.shaped.graph

    @property
    def is_quantised(self) -> bool:
        nodes = self.source.proto.graph.node
        return any(node.op_type in ("QuantizeLinear", "DequantizeLinear") for node in nodes)

    def route(self, tensorrt: TensorRTCapabilities, options: Options) -> Route:
        self.refuse_native_route(options)
        if self.profile and not tensorrt.at_least(7):
            raise Blocked(
                f"The ONNX parser of {tensorrt} has no dynamic shapes.",
                "Give one shape with --shape NAME=SHAPE, or use TensorRT 7 or later.",
            )
        return Route("onnx", tensorrt)

    def graph(self, route: Route) -> Graph:
        from orchestrator.formats.onnx.fitting import fit_to_parser

        graph = fit_to_parser(self.shaped.folded, route, self.name)
        if self.head.fp32_postprocessing:
            graph = replace(graph, fp32_tensors=graph.fp32_tensors | _decode_tensors(graph))
        return graph

    def reference(self) -> Graph:
        return self.shaped.checked

    def reading_from(self, copies: InputFiles) -> Model:
        from orchestrator.graph.reading import with_external_data

        shaped = replace(self.shaped, graph=with_external_data(self.source, copies))
        return replace(self, files=copies, shaped=shaped)

    def describe(self) -> dict[str, Any]:
        facts = {
            "opset": self.source.opset,
            "nodes": len(self.source.proto.graph.node),
            "layout": self.layout,
            "classes": self.classes,
            "presets_that_fit": self.fitting_presets or None,
            "model": "; ".join(self.notes) or None,
        }
        return {name: value for name, value in facts.items() if value is not None}


def load(path: Path, options: ModelOptions, name: str | None = None) -> Model:
    from orchestrator.data.constants import choose_constants, constant_tensors
    from orchestrator.formats.onnx import meaning
    from orchestrator.formats.onnx.metadata import read_metadata
    from orchestrator.formats.onnx.shapes import apply_shapes
    from orchestrator.graph.reading import read_onnx

    if options.weights:
        raise InputError(f"{path} holds its own weights.", "Leave out --weights.")
    files = InputFiles()
    graph = read_onnx(path, files.add)
    metadata, image = read_metadata(graph), meaning.image_input(graph)
    preprocessing = meaning.choose_preprocessing(graph, options, metadata)
    if preprocessing and not image:
        raise InputError(
            f"{path} does not take a batch of pictures, so it cannot have preprocessing.",
            "Leave out the preset and the preprocessing.",
        )
    channels_last = preprocessing.axes == "nhwc" if preprocessing else None
    shaped = apply_shapes(graph, options, channels_last=channels_last, default_size=metadata.size)
    ranges = shaped.ranges
    size = None
    if image and preprocessing and len({preprocessing.size_of(s) for s in ranges[image.name]}) == 1:
        size = preprocessing.size_of(ranges[image.name].opt)
    declared = meaning.declared_outputs(shaped.graph, size, metadata)
    chosen = meaning.choose_head(path, declared, options, metadata)
    constants = choose_constants(
        graph.inputs, options.constant, image.name if image and preprocessing else None
    )
    meaning.require_network_size(chosen.head, options.constant)
    fed = [f"{key} is fed {', '.join(map(_written, values))}" for key, values in constants.items()]
    settings: dict[str, Any] = {"shape": {n: list(map(list, ends)) for n, ends in ranges.items()}}
    if options.constant:
        settings["constant"] = {key: list(values) for key, values in options.constant.items()}
    if constants:  # Wrong values are reported now, and not when the first image is fed.
        usual = {key: ends.opt for key, ends in ranges.items()}
        constant_tensors(constants, graph.inputs, usual, size or Size(1, 1))
    return OnnxModel(
        name=name or path.stem,
        files=files,
        engine=EngineFileName(name or path.stem),
        settings=settings,
        preprocessing=preprocessing,
        head=chosen.head,
        profile=shaped.profile,
        constants=constants,
        names=chosen.names,
        notes=tuple(filter(None, (chosen.note, *fed))),
        shaped=shaped,
        classes=chosen.classes,
        fitting_presets=()
        if chosen.head.layout or not image
        else (*meaning.fitting_presets(declared),),
    )


def _written(value: float | str) -> str:
    return f"the network's {value}" if isinstance(value, str) else f"{value:g}"


def find(name: str, folders: Sequence[Path], options: ModelOptions) -> list[Model]:
    paths = [folder / f"{name}.onnx" for folder in folders]
    return [load(path, options) for path in paths if path.is_file()][:1]


def _decode_tensors(graph: Graph) -> frozenset[str]:
    """A detector's box decode: all that lies between its last trained layers and its outputs."""
    wanted = {spec.name for spec in graph.outputs}
    decode: set[str] = set()
    for node in reversed(graph.proto.graph.node):
        # YOLOv8's decode contains a small fixed convolution, which is not among the large weights.
        is_trained = node.op_type in ("Conv", "Gemm", "MatMul") and (
            node.input[1] in graph.weights or len(node.input) > 2
        )
        if wanted.intersection(node.output) and not is_trained:
            decode.update(node.output)
            if node.op_type != "Shape":
                wanted.update(node.input)
    return frozenset(decode)
