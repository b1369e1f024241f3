"""Loading an ONNX model, with input shapes from the file, `--shape`, `--batch` and `--size`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.data.inputs import InputFiles
from orchestrator.errors import Blocked, InputError, suggest
from orchestrator.formats.base import EngineFileName, Model, Route
from orchestrator.heads import RAW, head_for, head_of_preset
from orchestrator.options import MAX_TENSOR_VALUES, ModelOptions, Options, ShapeRange

if TYPE_CHECKING:
    from orchestrator.graph.graph import Graph, TensorSpec


@dataclass(frozen=True, kw_only=True)
class OnnxModel(Model):
    format = "onnx"

    source: Graph

    def route(self, tensorrt: TensorRTCapabilities, options: Options) -> Route:
        self.refuse_native_route(options)
        if self.profile and not tensorrt.at_least(7):
            raise Blocked(
                f"The ONNX parser of {tensorrt} has no dynamic shapes.",
                "Give one shape with --shape NAME=SHAPE, or use TensorRT 7 or later.",
            )
        return Route("onnx", tensorrt)

    def graph(self, route: Route) -> Graph:
        from orchestrator.graph.passes.instance_norm import expand_instance_norm
        from orchestrator.graph.passes.opset import fit_opset

        graph = fit_opset(self.source, route.tensorrt, self.name)
        if not route.tensorrt.at_least(10):
            graph = expand_instance_norm(graph)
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
    from orchestrator.graph.passes.folding import fix_shapes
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
    ranges = _input_ranges(graph.inputs, options, channels_last=channels_last)
    if preprocessing and [len(shapes.opt) for shapes in ranges.values()] != [4]:
        raise InputError(
            f"{path} does not take one batch of pictures, so it cannot have preprocessing.",
            "Leave out the preset and the preprocessing.",
        )
    head = head_for(options.layout or head.layout)
    if head is not RAW:
        first = graph.outputs[0]
        head.validate(path, first.name, first.shape, first.name in reordered_outputs(graph))
    dynamic = {spec.name for spec in graph.inputs if None in spec.shape}
    fixed = {
        n: shapes.opt for n, shapes in ranges.items() if n in dynamic and len(set(shapes)) == 1
    }
    return OnnxModel(
        name=name or path.stem,
        files=files,
        engine=EngineFileName(name or path.stem),
        settings={"shape": {n: [list(shape) for shape in shapes] for n, shapes in ranges.items()}},
        preprocessing=preprocessing,
        head=head,
        profile={n: ranges[n] for n in ranges if n in dynamic - set(fixed)},
        source=fix_shapes(graph, fixed),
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


def _input_ranges(
    inputs: list[TensorSpec], options: ModelOptions, *, channels_last: bool
) -> dict[str, ShapeRange]:
    """A range for every input; a static one has equal ends. A dynamic batch defaults to 1."""
    names = [spec.name for spec in inputs]
    for name in options.shape:
        if name not in names:
            raise InputError(f"The model has no input {name!r}.", suggest(name, names))
    if (options.size or options.batch) and options.shape.keys() == set(names):
        raise InputError(
            "--shape settles every input, so --size and --batch would do nothing.",
            "Leave them out.",
        )
    if options.size and not any(len(spec.shape) == 4 for spec in inputs):
        raise InputError("--size needs an input with four dimensions.", "Use --shape.")
    filled = {
        s.name: _fill(s, options, channels_last) for s in inputs if s.name not in options.shape
    }
    if unknown := [spec for spec in inputs if 0 in filled.get(spec.name, ())]:
        first = unknown[0]
        flags = " ".join(f"--shape {spec.name}=MIN:OPT:MAX" for spec in unknown)
        size_hint = ", or --size WxH" if len(first.shape) == 4 else ""
        raise InputError(
            f"The input {first.name!r} has the dynamic shape {_format_shape(first)}.",
            f"Give a range or one shape for each such input: {flags}{size_hint}.",
        )
    ranges = {name: ShapeRange(*[shape] * 3) for name, shape in filled.items()} | options.shape
    return {spec.name: _checked(spec, ranges[spec.name]) for spec in inputs}


def _fill(spec: TensorSpec, options: ModelOptions, channels_last: bool) -> tuple[int, ...]:
    """Apply --batch and --size to an input's shape. A size that stays unknown is 0."""
    shape = [size or 0 for size in spec.shape]
    if shape:
        shape[0] = options.batch or shape[0] or 1
    if options.size and len(shape) == 4:
        first = 1 if channels_last else 2
        shape[first : first + 2] = options.size.height, options.size.width
    return tuple(shape)


def _checked(spec: TensorSpec, asked: ShapeRange) -> ShapeRange:
    for shape in asked:
        if len(shape) != len(spec.shape) or any(
            fixed not in (None, size) for fixed, size in zip(spec.shape, shape, strict=True)
        ):
            raise InputError(
                f"The file fixes the input {spec.name!r} at {_format_shape(spec)}, "
                f"so it cannot be {'x'.join(map(str, shape))}.",
                "Export the model at that shape, or with dynamic axes.",
            )
    if math.prod(asked.max) > MAX_TENSOR_VALUES:
        raise InputError(
            f"The input {spec.name!r} would be {'x'.join(map(str, asked.max))}, "
            "more than TensorRT can hold.",
            "Use a smaller shape or batch.",
        )
    return asked


def _format_shape(spec: TensorSpec) -> str:
    return "x".join(str(size or "?") for size in spec.shape)
