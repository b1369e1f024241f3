"""Computing a node's outputs from constant inputs.

Shape arithmetic is evaluated on every load, so its operators are in numpy here: ONNX's evaluator
is slow to import, and cannot carry a dynamic axis along. It computes the other operators.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from orchestrator.arrays import Array
from orchestrator.graph.inference import TensorType
from orchestrator.graph.topology import attributes_of


class Operands(NamedTuple):
    inputs: Sequence[Any]
    """An array each, or `None` for one that is left out."""
    attributes: dict[str, Any]
    output: TensorType
    """The first output's, which saves working it out from the attributes again."""


def is_in_numpy(node: NodeProto, opset: int) -> bool:
    return node.op_type in _OPERATORS and opset >= 7  # Broadcasting was not numpy's before.


def evaluate(
    node: NodeProto, inputs: Sequence[Array | None], outputs: Sequence[TensorType], opset: int
) -> list[Array]:
    """The node's outputs, which have the given static types."""
    with np.errstate(all="ignore"):
        if is_in_numpy(node, opset):
            results = [_OPERATORS[node.op_type](Operands(inputs, attributes_of(node), outputs[0]))]
        else:
            results = _evaluate_in_onnx(node, inputs, opset)
        return [
            np.asarray(result, output.dtype).reshape(output.shape)
            for result, output in zip(results, outputs, strict=True)
        ]


def evaluate_symbolic(node: NodeProto, inputs: Sequence[Any], output: TensorType) -> Array | None:
    """Follow a shape with dynamic axes, an array of numbers and symbols, through a node."""
    if node.op_type == "Equal":  # PyTorch's `expand` looks for -1, which no axis equals.
        can_follow = any(not is_symbolic(each) and (each < 0).all() for each in inputs)
    elif node.op_type in ("Gather", "Slice"):
        can_follow = not any(map(is_symbolic, inputs[1:]))
    else:
        can_follow = node.op_type in _SELECTING and output.dtype in (np.int32, np.int64)
    if not can_follow:
        return None
    result = _OPERATORS[node.op_type](Operands(inputs, attributes_of(node), output))
    return as_shape_values(np.asarray(result, object).reshape(output.shape), output)


def as_shape_values(values: Array, output: TensorType) -> Array:
    """An array of objects as one of numbers, unless there is a symbol in it."""
    return values if any(isinstance(v, str) for v in values.flat) else values.astype(output.dtype)


def is_symbolic(values: Array | None) -> bool:
    return values is not None and values.dtype == object


def _evaluate_in_onnx(node: NodeProto, inputs: Sequence[Array | None], opset: int) -> list[Any]:
    from onnx.reference import ReferenceEvaluator

    feeds = {name: values for name, values in zip(node.input, inputs, strict=True) if name}
    # Given a bare node, the evaluator would ignore the opset.
    alone = helper.make_graph([node], "node", [], [])
    return list(ReferenceEvaluator(alone, {"": opset}).run(list(node.output), feeds))


def _slice(operands: Operands) -> Any:
    data, *bounds = operands.inputs
    bounds = bounds or [operands.attributes.get(name) for name in ("starts", "ends", "axes")]
    starts, ends, *optional = bounds
    axes, steps = [*optional, None, None][:2]
    index = [slice(None)] * data.ndim
    for n, axis in enumerate(range(len(starts)) if axes is None else axes):
        # Going backwards, ONNX clamps a start to the first element, and Python to before it.
        start = max(int(starts[n]), -data.shape[axis])
        index[axis] = slice(start, int(ends[n]), 1 if steps is None else int(steps[n]))
    return data[tuple(index)]


def _divide(dividend: Array, divisor: Array) -> Any:
    if dividend.dtype.kind == "f":
        return dividend / divisor
    return (dividend - np.fmod(dividend, divisor)) // divisor  # Towards zero.


def _fill(operands: Operands) -> Any:
    value = operands.attributes.get("value")
    return np.full(operands.output.shape, numpy_helper.to_array(value).item() if value else 0)


def _elementwise(function: Callable[..., Any]) -> Callable[[Operands], Any]:
    return lambda operands: function(*operands.inputs)


_RESHAPING = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
"""`evaluate` gives each result its type and shape, which is all that these do."""

_SELECTING = {*_RESHAPING, "Concat", "Where"}

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Div": _divide,
    "Equal": np.equal,
    "Exp": np.exp,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *inputs: reduce(np.maximum, inputs),
    "Min": lambda *inputs: reduce(np.minimum, inputs),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": np.float_power,
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tile": np.tile,
    "Where": np.where,
}

_OPERATORS: dict[str, Callable[[Operands], Any]] = {
    **dict.fromkeys(_RESHAPING, lambda o: o.inputs[0]),
    **{name: _elementwise(function) for name, function in _ELEMENTWISE.items()},
    "Concat": lambda o: np.concatenate(o.inputs, o.attributes["axis"]),
    "ConstantOfShape": _fill,
    "Expand": lambda o: np.broadcast_to(o.inputs[0], o.output.shape),
    "Gather": lambda o: np.take(o.inputs[0], o.inputs[1], o.attributes.get("axis", 0)),
    "Mod": lambda o: (np.fmod if o.attributes.get("fmod") else np.mod)(*o.inputs),
    "Range": lambda o: o.inputs[0] + np.arange(o.output.shape[0]) * o.inputs[2],
    "Slice": _slice,
    "Transpose": lambda o: np.transpose(o.inputs[0], o.attributes.get("perm")),
}
