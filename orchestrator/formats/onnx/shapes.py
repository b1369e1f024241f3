"""The shapes of an ONNX model's inputs: from the file, `--shape`, `--batch` and `--size`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from orchestrator.errors import InputError, suggest
from orchestrator.graph.graph import Graph, Shape, TensorSpec
from orchestrator.graph.passes.folding import fix_shapes, fold_constants, require_runnable
from orchestrator.options import MAX_TENSOR_VALUES, ModelOptions, ShapeRange, Size


@dataclass(frozen=True)
class ShapedGraph:
    graph: Graph
    """The file's own nodes, so that verifying against it would show a mistake in folding."""
    ranges: dict[str, ShapeRange]
    """Every input's. These are in the build key."""
    profile: dict[str, ShapeRange]
    """Those of the inputs that stay dynamic."""
    untried: Sequence[dict[str, tuple[int, ...]]] = ()
    """The input shapes that loading did not try, since a cached build has no need to."""

    @cached_property
    def checked(self) -> Graph:
        """`graph`, or `InputError` if a node cannot take some shape of the ranges."""
        for shapes in self.untried:
            require_runnable(self.graph, shapes)
        return self.graph

    @cached_property
    def folded(self) -> Graph:
        """The graph to build from. Folding tries a static graph's shapes by itself."""
        return fold_constants(self.checked if self.profile else self.graph)


def apply_shapes(
    graph: Graph,
    options: ModelOptions,
    *,
    channels_last: bool | None = None,
    default_size: Size | None = None,
) -> ShapedGraph:
    """Fix each axis whose minimum equals its maximum.

    With no `channels_last`, each input's own shape decides. `default_size` is for the axes that
    neither the file nor the options settle.
    """
    ranges = _input_ranges(graph.inputs, options, channels_last, default_size)
    profile = {name: shapes for name, shapes in ranges.items() if shapes.min != shapes.max}
    ends = dict.fromkeys(zip(*ranges.values(), strict=True))  # MIN, OPT and MAX, each once
    untried = [dict(zip(ranges, shapes, strict=True)) for shapes in ends]
    if all(spec.shape and all(spec.shape) for spec in (*graph.inputs, *graph.outputs)):
        return ShapedGraph(graph, ranges, profile, untried)
    fixed = fix_shapes(graph, {name: _fixed_axes(shapes) for name, shapes in ranges.items()})
    return ShapedGraph(fixed, ranges, profile, untried if profile else ())


def is_channels_last(spec: TensorSpec) -> bool:
    """Whether an image input's declared shape says that it is N x H x W x C."""
    return len(spec.shape) == 4 and spec.shape[3] in (1, 3, 4) and spec.shape[1] not in (1, 3, 4)


def _fixed_axes(shapes: ShapeRange) -> Shape:
    return tuple(a if a == b else None for a, b in zip(shapes.min, shapes.max, strict=True))


def _input_ranges(
    inputs: list[TensorSpec], options: ModelOptions, channels_last: bool | None, size: Size | None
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
    unsettled = [spec for spec in inputs if spec.name not in options.shape]
    filled = _fill(unsettled, options, channels_last, size)
    if unknown := [spec for spec in inputs if 0 in filled.get(spec.name, ())]:
        first = unknown[0]
        flags = " ".join(f"--shape {spec.name}=MIN:OPT:MAX" for spec in unknown)
        size_hint = ", or --size WxH" if len(first.shape) == 4 and not options.size else ""
        raise InputError(
            f"The input {first.name!r} has the dynamic shape {_format_shape(first)}.",
            f"Give a range or one shape for each such input: {flags}{size_hint}.",
        )
    ranges = {name: ShapeRange(*[shape] * 3) for name, shape in filled.items()} | options.shape
    return {spec.name: _checked(spec, ranges[spec.name]) for spec in inputs}


def _fill(
    inputs: Sequence[TensorSpec],
    options: ModelOptions,
    channels_last: bool | None,
    default_size: Size | None,
) -> dict[str, tuple[int, ...]]:
    """Apply --batch and --size to the inputs' shapes. A size that stays unknown is 0.

    An input that the file fixes, such as a table of anchors, is left alone if an image takes the
    flag. If none does, the flag is applied anyway, for `_checked` to refuse.
    """

    def sides(spec: TensorSpec) -> slice:
        is_last = is_channels_last(spec) if channels_last is None else channels_last
        return slice(1, 3) if is_last else slice(2, 4)

    images = [spec for spec in inputs if len(spec.shape) == 4]
    takes_batch = any(None in spec.shape[:1] for spec in images or inputs)
    takes_size = any(None in spec.shape[sides(spec)] for spec in images)
    filled = {}
    for spec in inputs:
        shape = [size or 0 for size in spec.shape]
        if shape and not (shape[0] and takes_batch):
            shape[0] = options.batch or shape[0] or 1
        if spec in images:
            height, width = shape[sides(spec)]
            if options.size and not (height and width and takes_size):
                width, height = options.size
            elif default_size:
                width, height = width or default_size.width, height or default_size.height
            shape[sides(spec)] = height, width
            if channels_last is not None and spec is images[0]:  # It is fed colour images.
                axis = 3 if channels_last else 1
                shape[axis] = shape[axis] or 3
        filled[spec.name] = tuple(shape)
    return filled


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
