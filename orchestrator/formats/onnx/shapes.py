"""The shapes of an ONNX model's inputs: from the file, `--shape`, `--batch` and `--size`."""

import math
from dataclasses import dataclass

from orchestrator.errors import InputError, suggest
from orchestrator.graph.graph import Graph, TensorSpec
from orchestrator.graph.passes.folding import fix_shapes
from orchestrator.options import MAX_TENSOR_VALUES, ModelOptions, ShapeRange


@dataclass(frozen=True)
class ShapedGraph:
    graph: Graph
    ranges: dict[str, ShapeRange]
    """Every input's. These are in the build key."""
    profile: dict[str, ShapeRange]
    """Those of the inputs that stay dynamic."""


def apply_shapes(graph: Graph, options: ModelOptions, *, channels_last: bool) -> ShapedGraph:
    ranges = _input_ranges(graph.inputs, options, channels_last=channels_last)
    dynamic = {spec.name for spec in graph.inputs if None in spec.shape}
    fixed = {
        n: shapes.opt for n, shapes in ranges.items() if n in dynamic and len(set(shapes)) == 1
    }
    profile = {n: ranges[n] for n in ranges if n in dynamic - set(fixed)}
    return ShapedGraph(fix_shapes(graph, fixed), ranges, profile)


def is_channels_last(spec: TensorSpec) -> bool:
    """Whether an image input's declared shape says that it is N x H x W x C."""
    return len(spec.shape) == 4 and spec.shape[3] in (1, 3, 4) and spec.shape[1] not in (1, 3, 4)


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
