"""The layers that only move values about. None may move them between the items of a batch."""

import math
from itertools import pairwise

from orchestrator.formats.caffe.operation import Operation, Shape, format_shape, read_axis
from orchestrator.formats.prototxt import Block

MAX_RANK = 8


def concat(block: Block, bottoms: list[Shape]) -> Operation:
    first = bottoms[0]
    axis = read_axis(block, first, 1, "concat_dim" if "concat_dim" in block else "axis")
    for other in bottoms:
        if len(other) != len(first) or _resized(other, axis, first[axis]) != first:
            shapes = f"{format_shape(first)} and {format_shape(other)}"
            raise block.error(f"{shapes} cannot be joined on axis {axis}")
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
