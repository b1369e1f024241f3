"""Settling the shape of each input from the file, `--shape`, `--batch` and `--size`."""

import math

from orchestrator.errors import InputError, suggest
from orchestrator.graph.graph import TensorSpec
from orchestrator.options import MAX_TENSOR_VALUES, ModelOptions, ShapeRange


def input_ranges(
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
    if unsettled := [spec for spec in inputs if 0 in filled.get(spec.name, ())]:
        first = unsettled[0]
        flags = " ".join(f"--shape {spec.name}=MIN:OPT:MAX" for spec in unsettled)
        size_hint = ", or --size WxH" if len(first.shape) == 4 else ""
        raise InputError(
            f"The input {first.name!r} has the dynamic shape {_written(first)}.",
            f"Give a range or one shape for each such input: {flags}{size_hint}.",
        )
    ranges = {name: ShapeRange(*[shape] * 3) for name, shape in filled.items()} | options.shape
    return {spec.name: _checked(spec, ranges[spec.name]) for spec in inputs}


def _fill(spec: TensorSpec, options: ModelOptions, channels_last: bool) -> tuple[int, ...]:
    """0 stands for a size that nothing settles."""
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
                f"The file fixes the input {spec.name!r} at {_written(spec)}, "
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


def _written(spec: TensorSpec) -> str:
    return "x".join(str(size or "?") for size in spec.shape)
