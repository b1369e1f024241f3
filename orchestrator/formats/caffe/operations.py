"""Checking each Caffe layer's parameters, and inferring its shapes by Caffe's rules.

No layer may move values between the items of a batch.
"""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from orchestrator.formats.prototxt import Block

Shape = tuple[int, ...]
MAX_LRN_SIZE = 15  # TensorRT's limit
MAX_RANK = 8


@dataclass(frozen=True)
class Operation:
    """What a layer computes, once its parameters are checked and its defaults filled in."""

    tops: list[Shape]
    """The shape of each output, as Caffe has it."""
    parameters: dict[str, Any] = field(default_factory=dict)
    """In Caffe's own names. Nothing is left to a default, and no axis is negative."""
    blobs: tuple[Shape, ...] = ()
    """The shapes that the caffemodel must have for this layer."""


def padded(shape: Shape) -> Shape:
    """A blob's shape in an engine, where a fully connected output is (N, C, 1, 1)."""
    return shape + (1,) * (4 - len(shape))


def format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "a scalar"


def read_axis(block: Block, shape: Shape, default: int, key: str = "axis", least: int = 1) -> int:
    axis = block.integer(key, default)
    if not -len(shape) <= axis < len(shape):
        raise block.error(f"`{key}` is {axis}, but the input is {format_shape(shape)}", key=key)
    if axis % len(shape) < least:
        raise block.error(
            f"`{key}: {axis}` works across the batch, which is not supported",
            "Use an axis after the first.",
            key,
        )
    return axis % len(shape)


def convolution(block: Block, bottoms: list[Shape], *, transposed: bool = False) -> Operation:
    batch, channels, *sides = require_4d(block, bottoms[0])
    if read_axis(block, bottoms[0], 1) != 1:
        raise block.error("a convolution's `axis` must be 1", key="axis")
    filters, group = block.integer("num_output", least=1), block.integer("group", 1, least=1)
    if channels % group or filters % group:
        cause = f"`group: {group}` must divide the {channels} inputs and the {filters} outputs"
        raise block.error(cause, key="group")
    kernel, stride, pad = _window(block)
    dilation = _pair(block, "dilation", default=1, least=1)
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True)]
    axes = list(zip(sides, spans, stride, pad, strict=True))
    if transposed:
        new_sides = [(side - 1) * step + span - 2 * edge for side, span, step, edge in axes]
        weights = (channels, filters // group, *kernel)
    else:
        new_sides = [(side + 2 * edge - span) // step + 1 for side, span, step, edge in axes]
        weights = (filters, channels // group, *kernel)
    has_bias = block.flag("bias_term", True)
    return Operation(
        [(batch, filters, *new_sides)],
        {
            "num_output": filters,
            "group": group,
            "bias_term": has_bias,
            "dilation": list(dilation),
            **_window_parameters(kernel, stride, pad),
        },
        (weights, (filters,)) if has_bias else (weights,),
    )


def pooling(block: Block, bottoms: list[Shape]) -> Operation:
    batch, channels, *sides = require_4d(block, bottoms[0])
    method = block.choice("pool", ("MAX", "AVE"), "MAX")
    is_global = block.flag("global_pooling", False)
    kernel, stride, pad = _window(block, tuple(sides) if is_global else None)
    if is_global and (kernel, stride, pad) != (tuple(sides), (1, 1), (0, 0)):
        raise block.error("global pooling takes no kernel, stride or padding", "Remove them.")
    if any(edge >= size for edge, size in zip(pad, kernel, strict=True)):
        raise block.error("a pooling's padding must be smaller than its kernel", key="pad")
    # BVLC's Caffe, and two widespread forks, each have their own word for this.
    rounds_down = any(
        [
            block.choice("round_mode", ("CEIL", "FLOOR"), "CEIL") == "FLOOR",
            not block.flag("ceil_mode", True),
            block.flag("torch_pooling", False),
        ]
    )
    new_sides = []
    for side, size, step, edge in zip(sides, kernel, stride, pad, strict=True):
        last = (side + 2 * edge - size + (0 if rounds_down else step - 1)) // step
        if last * step >= side + edge:
            # Caffe drops a last window that starts past the image, but only if it is padded.
            if not any(pad):
                raise block.error(
                    f"the last window lies wholly outside the {format_shape(bottoms[0])} input",
                    "Use another --size, or `round_mode: FLOOR`.",
                )
            last -= 1
        new_sides.append(last + 1)
    parameters = {"pool": method, "torch_pooling": rounds_down}
    return Operation(
        [(batch, channels, *new_sides)], parameters | _window_parameters(kernel, stride, pad)
    )


def lrn(block: Block, bottoms: list[Shape]) -> Operation:
    block.choice("norm_region", ("ACROSS_CHANNELS",), "ACROSS_CHANNELS")
    size = block.integer("local_size", 5, least=1)
    if size % 2 == 0 or size > MAX_LRN_SIZE:
        raise block.error(f"`local_size` must be odd, and {MAX_LRN_SIZE} at most", key="local_size")
    parameters: dict[str, float] = {"local_size": size}
    for key, default in (("alpha", 1.0), ("beta", 0.75), ("k", 1.0)):
        parameters[key] = block.number(key, default)
        if parameters[key] <= 0:
            raise block.error(f"`{key}` must be above 0", key=key)
    return Operation([require_4d(block, bottoms[0])], parameters)


def require_4d(block: Block, shape: Shape) -> Shape:
    if len(shape) != 4:
        raise block.error(
            f"this layer needs an input of 4 dimensions, not {format_shape(shape)}",
            "Reshape it first.",
        )
    return shape


def _window(block: Block, whole: Shape | None = None) -> tuple[Shape, Shape, Shape]:
    kernel = _pair(block, "kernel_size", default=0, least=1)
    if kernel == (0, 0):
        if whole is None:
            raise block.error("`kernel_size` is missing", "Add it.")
        kernel = whole
    return kernel, _pair(block, "stride", default=1, least=1), _pair(block, "pad", 0, least=0)


def _pair(block: Block, key: str, default: int, least: int) -> Shape:
    """Height and width, from one value, two, or the fields that end in `_h` and `_w`."""
    values = block.integers(key, least)
    apart = [] if key == "dilation" else [key.removesuffix("_size") + end for end in ("_h", "_w")]
    if any(name in block for name in apart):
        if values:
            raise block.error(f"give `{key}`, or `{apart[0]}` and `{apart[1]}`, not both", key=key)
        return tuple(block.integer(name, 0 if key == "pad" else None, least) for name in apart)
    if len(values) > 2:
        raise block.error(f"`{key}` has more than 2 values, for height and width", key=key)
    return tuple(((values or [default]) * 2)[:2])


def _window_parameters(kernel: Shape, stride: Shape, pad: Shape) -> dict[str, int]:
    pairs = {"kernel": kernel, "stride": stride, "pad": pad}
    return {f"{key}_{end}": pair[i] for key, pair in pairs.items() for i, end in enumerate("hw")}


def unchanged(block: Block, bottoms: list[Shape]) -> Operation:
    return Operation(bottoms)


def relu(block: Block, bottoms: list[Shape]) -> Operation:
    return Operation(bottoms, {"negative_slope": block.number("negative_slope", 0.0)})


def prelu(block: Block, bottoms: list[Shape]) -> Operation:
    shared = block.flag("channel_shared", False)
    return Operation(bottoms, {"channel_shared": shared}, ((1 if shared else bottoms[0][1],),))


def normalize(block: Block, bottoms: list[Shape]) -> Operation:
    shape, shared = require_4d(block, padded(bottoms[0])), block.flag("channel_shared", True)
    parameters = {
        "across_spatial": block.flag("across_spatial", True),
        "channel_shared": shared,
        "eps": block.number("eps", 1e-10),
    }
    return Operation(bottoms, parameters, ((1 if shared else shape[1],),))


def softmax(block: Block, bottoms: list[Shape]) -> Operation:
    return Operation(bottoms, {"axis": read_axis(block, bottoms[0], 1)})


def inner_product(block: Block, bottoms: list[Shape]) -> Operation:
    shape = bottoms[0]
    axis = read_axis(block, shape, 1)
    outputs, inputs = block.integer("num_output", least=1), math.prod(shape[axis:])
    has_bias, transpose = block.flag("bias_term", True), block.flag("transpose", False)
    weights = (inputs, outputs) if transpose else (outputs, inputs)
    return Operation(
        [(*shape[:axis], outputs)],
        {"num_output": outputs, "bias_term": has_bias, "axis": axis, "transpose": transpose},
        (weights, (outputs,)) if has_bias else (weights,),
    )


def batch_norm(block: Block, bottoms: list[Shape]) -> Operation:
    if not block.flag("use_global_stats", True):
        raise block.error(
            "`use_global_stats: false` normalises by each batch, as in training",
            "Set it to true, or remove it.",
            "use_global_stats",
        )
    channels = (bottoms[0][1],)
    return Operation(bottoms, {"eps": block.number("eps", 1e-5)}, (channels, channels, (1,)))


def scale(block: Block, bottoms: list[Shape]) -> Operation:
    """The factors are learned, or are a second bottom, as in a squeeze-and-excite block."""
    shape = bottoms[0]
    axis, count = read_axis(block, shape, 1, least=0), block.integer("num_axes", 1, least=-1)
    has_bias = block.flag("bias_term", False)
    if len(bottoms) == 2:
        if has_bias or axis != 0 or bottoms[1] != shape[: len(bottoms[1])]:
            raise block.error(
                "a Scale with two bottoms needs `axis: 0`, no bias, and a second bottom whose "
                f"shape starts the first's, but they are {_format_shapes(bottoms)}"
            )
        return Operation([shape])
    factors = shape[axis:] if count == -1 else shape[axis : axis + count]
    if len(factors) < count or (axis == 0 and factors):
        raise block.error(f"the scaled axes must lie after the batch of {format_shape(shape)}")
    return Operation(
        [shape],
        {"axis": axis, "num_axes": len(factors), "bias_term": has_bias},
        (factors, factors) if has_bias else (factors,),
    )


def eltwise(block: Block, bottoms: list[Shape]) -> Operation:
    for other in bottoms:
        if other != bottoms[0]:
            raise block.error(f"the bottoms differ in shape: {_format_shapes([bottoms[0], other])}")
    operation = block.choice("operation", ("PROD", "SUM", "MAX"), "SUM")
    coefficients = block.numbers("coeff")
    if coefficients and (operation != "SUM" or len(coefficients) != len(bottoms)):
        raise block.error("`coeff` is for a SUM, with one value for each bottom", key="coeff")
    coefficients = coefficients or [1.0] * len(bottoms)
    return Operation(bottoms[:1], {"operation": operation, "coeff": coefficients})


def _format_shapes(shapes: list[Shape]) -> str:
    return " and ".join(map(format_shape, shapes))


def concat(block: Block, bottoms: list[Shape]) -> Operation:
    first = bottoms[0]
    axis = read_axis(block, first, 1, "concat_dim" if "concat_dim" in block else "axis")
    for other in bottoms:
        if len(other) != len(first) or _resized(other, axis, first[axis]) != first:
            raise block.error(f"{_format_shapes([first, other])} cannot be joined on axis {axis}")
    return Operation([_resized(first, axis, sum(s[axis] for s in bottoms))], {"axis": axis})


def slice_into(block: Block, bottoms: list[Shape], tops: int = 1) -> Operation:
    shape = bottoms[0]
    axis = read_axis(block, shape, 1, "slice_dim" if "slice_dim" in block else "axis")
    length, points = shape[axis], block.integers("slice_point")
    if not points and length % tops == 0:
        points = [length // tops * index for index in range(1, tops)]
    bounds = list(pairwise([0, *points, length]))
    if len(bounds) != tops or any(start >= stop for start, stop in bounds):
        raise block.error(
            f"axis {axis} of {format_shape(shape)} cannot be cut into these {tops} tops",
            "Give a rising `slice_point` between each two tops.",
        )
    shapes = [_resized(shape, axis, stop - start) for start, stop in bounds]
    return Operation(shapes, {"axis": axis, "slice_point": points})


def crop(block: Block, bottoms: list[Shape]) -> Operation:
    shape, pattern = bottoms
    axis = read_axis(block, shape, 2)
    offsets = block.integers("offset", least=0) or [0]
    if len(offsets) == 1:
        offsets *= len(shape) - axis
    if not len(shape) == len(pattern) == axis + len(offsets) or any(
        offset + pattern[i] > shape[i] for i, offset in enumerate(offsets, axis)
    ):
        shapes = f"{format_shape(shape)} cannot be cropped to {format_shape(pattern)}"
        raise block.error(f"{shapes} at these offsets")
    return Operation([shape[:axis] + pattern[axis:]], {"axis": axis, "offset": offsets})


def flatten(block: Block, bottoms: list[Shape]) -> Operation:
    shape = bottoms[0]
    first, last = read_axis(block, shape, 1), read_axis(block, shape, -1, "end_axis")
    if last < first:
        raise block.error("`end_axis` comes before `axis`", key="end_axis")
    return Operation([(*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])])


def reshape(block: Block, bottoms: list[Shape]) -> Operation:
    shape = bottoms[0]
    axis, count = block.integer("axis", 0), block.integer("num_axes", -1, least=-1)
    start = axis if axis >= 0 else len(shape) + axis + 1
    stop = len(shape) if count == -1 else start + count
    if not 0 <= start <= stop <= len(shape):
        raise block.error(f"the axes to replace lie outside the {format_shape(shape)} input")
    asked = read_dims(block.block("shape"), least=-1)
    dims = [dim or math.prod(shape[i : i + 1]) for i, dim in enumerate(asked, start)]
    new = [*shape[:start], *dims, *shape[stop:]]
    if new.count(-1) == 1:
        new[new.index(-1)] = math.prod(shape) // -math.prod(new)
    if -1 in new or math.prod(new) != math.prod(shape):
        raise block.error(f"{format_shape(shape)} cannot be reshaped to {format_shape(asked)}")
    if len(new) < 2 or new[0] != shape[0]:
        raise block.error(
            "this Reshape changes the batch axis, which is not supported",
            "Start the shape with `dim: 0`, and give at least one more.",
        )
    return Operation([tuple(new)])


def permute(block: Block, bottoms: list[Shape]) -> Operation:
    shape = bottoms[0]
    order = block.integers("order", least=0)
    order += [axis for axis in range(len(shape)) if axis not in order]
    if sorted(order) != list(range(len(shape))) or order[0] != 0:
        cause = f"`order` must start with 0, and name no axis of {format_shape(shape)} twice"
        raise block.error(cause, key="order")
    return Operation([tuple(shape[axis] for axis in order)], {"order": order})


def read_dims(block: Block, least: int) -> Shape:
    dims = tuple(block.integers("dim", least))
    block.refuse_others()
    if len(dims) > MAX_RANK:
        raise block.error(f"a shape has at most {MAX_RANK} dimensions")
    return dims


def _resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])
