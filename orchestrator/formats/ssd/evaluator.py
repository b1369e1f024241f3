"""Running the small parts of a graph in numpy: weights, shapes, anchors and the box decode."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from orchestrator.arrays import Array
from orchestrator.formats.ssd.frozen_graph import FrozenGraph, Node

MAX_TENSOR_VALUES = 1 << 25
MAX_TOTAL_VALUES = 1 << 28

# TensorFlow's type number: numpy's type, and the field that lists such values.
_TYPES = {
    1: ("<f4", "float_val"),
    2: ("<f8", "double_val"),
    3: ("<i4", "int_val"),
    9: ("<i8", "int64_val"),
}


class Evaluator:
    """Call it with a tensor's name. `feeds` replace nodes, as they do in a session."""

    def __init__(self, graph: FrozenGraph, feeds: Mapping[str, Array] | None = None) -> None:
        self._graph = graph
        self._outputs = {name: [value] for name, value in (feeds or {}).items()}
        self._values_made = 0

    def __call__(self, tensor: str) -> Array:
        for node in self._graph.upstream([tensor], lambda node: node.name in self._outputs):
            if node.name not in self._outputs:
                with self._graph.reading(node), np.errstate(all="ignore"):
                    self._outputs[node.name] = self._run(node)
        with self._graph.reading(self._graph.producer(tensor)):
            return self._known(tensor)

    def _known(self, tensor: str) -> Array:
        name, _, index = tensor.partition(":")
        if name not in self._outputs:
            raise ValueError("it depends on itself")
        return self._outputs[name][int(index or 0)]

    def _run(self, node: Node) -> list[Array]:
        if node.op not in _OPERATORS:
            raise ValueError("a constant was expected here, and that operator does not give one")
        inputs = [self._known(tensor) for tensor in node.inputs]
        result = _OPERATORS[node.op](node, *inputs)
        outputs = [np.asarray(part) for part in (result if node.op == "Unpack" else [result])]
        if node.op != "Identity":
            self._values_made += sum(output.size for output in outputs)
        if self._values_made > MAX_TOTAL_VALUES:
            raise ValueError(f"the graph's constants pass the limit of {MAX_TOTAL_VALUES:,} values")
        return outputs


def _checked_shape(shape: Sequence[int] | Array) -> tuple[int, ...]:
    """Return the shape, or raise if it is too large to allocate."""
    sides = tuple(int(side) for side in shape[:33])
    if min(sides, default=0) < 0 or math.prod(sides) > MAX_TENSOR_VALUES:
        raise ValueError(f"its shape {sides} is outside the limit of {MAX_TENSOR_VALUES:,} values")
    return sides


def _type(number: int) -> tuple[str, str]:
    if number not in _TYPES:
        raise ValueError(f"TensorFlow's type number {number} is not supported")
    return _TYPES[number]


def _constant(node: Node) -> Array:
    tensor = node.attribute("value").tensor
    dtype, field = _type(tensor.dtype)
    shape = _checked_shape([dim.size for dim in tensor.tensor_shape.dim])
    if content := tensor.tensor_content:
        return np.frombuffer(content, dtype).reshape(shape)
    # The last listed value stands for all that follow it.
    listed = np.array(getattr(tensor, field)[: math.prod(shape)] or [0], dtype)
    values = np.full(math.prod(shape), listed[-1])
    values[: len(listed)] = listed
    return values.reshape(shape)


def _broadcasting(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def run(_: Node, first: Array, second: Array) -> Array:
        _checked_shape(np.broadcast_shapes(first.shape, second.shape))
        return function(first, second)

    return run


def _checked_parts(parts: Sequence[Array]) -> Sequence[Array]:
    _checked_shape([sum(part.size for part in parts)])
    return parts


def _range(_: Node, start: Array, stop: Array, step: Array) -> Array:
    _checked_shape([abs(math.ceil((stop.item() - start.item()) / step.item()))])
    return np.arange(start.item(), stop.item(), step.item(), dtype=start.dtype)


def _tile(_: Node, source: Array, counts: Array) -> Array:
    _checked_shape([source.size, *np.maximum(counts, 1)])
    return np.tile(source, counts)


def _unpack(node: Node, source: Array) -> list[Array]:
    parts = np.moveaxis(source, node.attribute("axis").i, 0)
    if len(parts) > 32:
        raise ValueError(f"it has {len(parts):,} outputs, where a box has four sides")
    return list(parts)


def _slice(_: Node, source: Array, starts: Array, sizes: Array) -> Array:
    bounds = zip(starts, sizes, strict=True)
    return source[tuple(slice(start, None if size < 0 else start + size) for start, size in bounds)]


def _strided_slice(node: Node, source: Array, starts: Array, stops: Array, steps: Array) -> Array:
    def flagged(mask: str, axis: int) -> bool:
        return bool(node.attribute(f"{mask}_mask").i >> axis & 1)

    def index(axis: int) -> Any:
        if flagged("ellipsis", axis):
            return ...
        if flagged("new_axis", axis):
            return np.newaxis
        if flagged("shrink_axis", axis):
            return int(starts[axis])
        start = None if flagged("begin", axis) else starts[axis]
        return slice(start, None if flagged("end", axis) else stops[axis], steps[axis])

    return np.asarray(source[tuple(map(index, range(len(starts[:33]))))])


_OPERATORS: dict[str, Callable[..., Any]] = {
    "Const": _constant,
    "Identity": lambda _, x: x,
    "Enter": lambda _, x: x,
    "Cast": lambda node, x: x.astype(_type(node.attribute("DstT").type)[0]),
    "Add": _broadcasting(np.add),
    "AddV2": _broadcasting(np.add),
    "Sub": _broadcasting(np.subtract),
    "Mul": _broadcasting(np.multiply),
    "RealDiv": _broadcasting(np.divide),
    "Minimum": _broadcasting(np.minimum),
    "Maximum": _broadcasting(np.maximum),
    "Exp": lambda _, x: np.exp(x),
    "Sqrt": lambda _, x: np.sqrt(x),
    "Rsqrt": lambda _, x: 1 / np.sqrt(x),
    "Shape": lambda _, x: np.array(x.shape, np.int32),
    "Rank": lambda _, x: np.int32(x.ndim),
    "Range": _range,
    "Fill": lambda _, shape, value: np.full(_checked_shape(shape), value),
    "Tile": _tile,
    "Reshape": lambda _, x, shape: x.reshape(shape),
    "ExpandDims": lambda _, x, axis: np.expand_dims(x, axis.item()),
    "Squeeze": lambda node, x: x.squeeze(tuple(node.attribute("squeeze_dims").list.i) or None),
    "Transpose": lambda _, x, order: x.transpose(order),
    "ConcatV2": lambda _, *inputs: np.concatenate(_checked_parts(inputs[:-1]), inputs[-1].item()),
    "Pack": lambda node, *parts: np.stack(_checked_parts(parts), node.attribute("axis").i),
    "Unpack": _unpack,
    "Slice": _slice,
    "StridedSlice": _strided_slice,
}
