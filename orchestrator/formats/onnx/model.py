"""Loading an ONNX model, with input shapes from the file, `--shape`, `--batch` and `--size`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.data.inputs import InputFiles
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.base import EngineFileName, Model, Route
from orchestrator.heads import RAW, head_for, head_of_preset
from orchestrator.options import ModelOptions, Options

if TYPE_CHECKING:
    from orchestrator.graph.graph import Graph


@dataclass(frozen=True, kw_only=True)
class OnnxModel(Model):
    format = "onnx"

    source: Graph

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

        graph = fit_to_parser(self.source, route, self.name)
        if self.head.fp32_postprocessing:
            graph = replace(graph, fp32_tensors=graph.fp32_tensors | _decode_tensors(graph))
        return graph

    def reference(self) -> Graph:
        return self.source

    def reading_from(self, copies: InputFiles) -> Model:
        from orchestrator.graph.reading import with_external_data

        return replace(self, files=copies, source=with_external_data(self.source, copies))

    def describe(self) -> dict[str, Any]:
        return {"opset": self.source.opset, "nodes": len(self.source.proto.graph.node)}


def load(path: Path, options: ModelOptions, name: str | None = None) -> Model:
    from orchestrator.formats.onnx.shapes import apply_shapes
    from orchestrator.graph.reading import read_onnx
    from orchestrator.graph.topology import reordered_outputs

    if options.weights:
        raise InputError(f"{path} holds its own weights.", "Leave out --weights.")
    files = InputFiles()
    graph = read_onnx(path, files.add)
    head, preset = RAW, None
    if options.preset:
        head = head_of_preset(options.preset)
        preset = head.presets[options.preset]
    preprocessing = options.preprocessing or preset
    if preset and options.preprocessing:
        preprocessing = preset.model_copy(
            update=options.preprocessing.model_dump(exclude_unset=True)
        )
    channels_last = preprocessing is not None and preprocessing.axes == "nhwc"
    shaped = apply_shapes(graph, options, channels_last=channels_last)
    ranges = shaped.ranges
    if preprocessing and [len(shapes.opt) for shapes in ranges.values()] != [4]:
        raise InputError(
            f"{path} does not take one batch of pictures, so it cannot have preprocessing.",
            "Leave out the preset and the preprocessing.",
        )
    head = head_for(options.layout or head.layout)
    if head is not RAW:
        first = graph.outputs[0]
        head.validate(path, first.name, first.shape, first.name in reordered_outputs(graph))
    return OnnxModel(
        name=name or path.stem,
        files=files,
        engine=EngineFileName(name or path.stem),
        settings={"shape": {n: [list(shape) for shape in shapes] for n, shapes in ranges.items()}},
        preprocessing=preprocessing,
        head=head,
        profile=shaped.profile,
        source=shaped.graph,
    )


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
