"""Writing out an operator that a parser lacks, as simpler ones that give the same values."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, defs, helper, numpy_helper

from orchestrator.graph.graph import STANDARD_DOMAINS, Graph, copy_of, set_items
from orchestrator.graph.operators import ParserSupport
from orchestrator.graph.passes.opset import is_in_both_opsets
from orchestrator.graph.refusals import broken_limits
from orchestrator.graph.scopes import Scope, nodes_within, scopes_of
from orchestrator.graph.topology import attributes_of, names_read_by

_LAST_INDEX = 2**31 - 1  # Before TensorRT 10, an index has 32 bits.


def expand_operators(graph: Graph, support: ParserSupport, target_opset: int) -> Graph:
    """Write out what the parser cannot import, or `target_opset` lacks. The opset stays."""
    if not any(node.op_type in _EXPANSIONS for node in nodes_within(graph.proto.graph)):
        return graph
    expanded = replace(graph, proto=copy_of(graph.proto))
    opset, fp32_tensors = graph.opset, set(graph.fp32_tensors)

    def is_wanted(node: onnx.NodeProto, scope: Scope) -> bool:
        op = node.op_type
        if op not in _EXPANSIONS or node.domain not in STANDARD_DOMAINS or not defs.has(op, opset):
            return False
        is_read = support.imports(op) and is_in_both_opsets(op, opset, target_opset)
        return not is_read or any(broken_limits(node, scope, opset, support))

    for scope in scopes_of(expanded):
        nodes = []
        for node in scope.body.node:
            if is_wanted(node, scope) and (expansion := _expand(node, scope, opset)):
                nodes += expansion.nodes
                scope.body.initializer.extend(expansion.constants)
                if not scope.is_subgraph:
                    fp32_tensors |= expansion.fp32_tensors
            else:
                nodes.append(node)
        _set_nodes(scope.body, nodes)
    return replace(expanded, fp32_tensors=frozenset(fp32_tensors))


def _set_nodes(body: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    """Also drop the constants that no node reads now: a parser refuses some types even unread."""
    orphans = {name for node in body.node for name in node.input}
    orphans -= {name for node in nodes for name in names_read_by(node)}
    orphans -= {value.name for value in (*body.input, *body.output)}
    set_items(body.node, nodes)
    if orphans:
        set_items(body.initializer, [t for t in body.initializer if t.name not in orphans])


class _NotExact(Exception):
    """This node has no exact expansion, or too little is known of its inputs."""


class _Expansion:
    """Collects the nodes that replace one node. Calling it adds one, and names its output."""

    def __init__(self, node: onnx.NodeProto, scope: Scope, opset: int) -> None:
        self.node, self.scope, self.opset = node, scope, opset
        self.x = node.input[0]
        self.attributes = attributes_of(node)
        self.element_type = scope.element_type(self.x) or TensorProto.FLOAT
        """The type that numbers are given as operands."""
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.fp32_tensors: set[str] = set()

    def __call__(self, op: str, *operands: str | float, **attributes: Any) -> str:
        name = f"{self.node.output[0]}.{len(self.nodes)}.{op}"
        inputs = [
            o if isinstance(o, str) else self.constant(o, self.element_type) for o in operands
        ]
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, value: ArrayLike, element_type: int = TensorProto.INT64) -> str:
        name = f"{self.node.output[0]}.constant{len(self.constants)}"
        array = np.asarray(value, helper.tensor_dtype_to_np_dtype(element_type))
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def reduce(self, op: str, source: str, axes: Sequence[int]) -> str:
        if "axes" in defs.get_schema(op, self.opset).attributes:
            return self(op, source, axes=axes)
        return self(op, source, self.constant(axes))

    def axes_from(self, axis: int) -> list[int]:
        """The input's axes, from that one to the last."""
        if axis < 0:
            return list(range(axis, 0))
        if (shape := self.scope.shape(self.x)) is None or axis >= len(shape):
            raise _NotExact
        return list(range(axis, len(shape)))

    @contextmanager
    def in_fp32(self) -> Iterator[str]:
        """Give the input as FP32, and pin the nodes added in this block."""
        original = self.element_type
        is_half = original in (TensorProto.FLOAT16, TensorProto.BFLOAT16)
        source = self("Cast", self.x, to=TensorProto.FLOAT) if is_half else self.x
        first, self.element_type = len(self.nodes), TensorProto.FLOAT if is_half else original
        yield source
        self.fp32_tensors.update(node.output[0] for node in self.nodes[first:])
        self.element_type = original

    def in_input_type(self, tensor: str) -> str:
        """Undo the cast of `in_fp32`."""
        is_half = self.element_type in (TensorProto.FLOAT16, TensorProto.BFLOAT16)
        return self("Cast", tensor, to=self.element_type) if is_half else tensor

    def name_output(self, index: int, tensor: str) -> None:
        """Make a tensor the replaced node's output, if it has that one."""
        if name := "".join(self.node.output[index : index + 1]):
            for node in self.nodes:
                for names in (node.input, node.output):
                    names[:] = [name if old == tensor else old for old in names]
            for constant in self.constants:
                constant.name = name if constant.name == tensor else constant.name
            self.fp32_tensors = {name if old == tensor else old for old in self.fp32_tensors}


def _expand(node: onnx.NodeProto, scope: Scope, opset: int) -> _Expansion | None:
    expansion = _Expansion(node, scope, opset)
    try:
        expansion.name_output(0, _EXPANSIONS[node.op_type](expansion))
    except _NotExact:
        return None
    return expansion


def _standardise(f: _Expansion, x: str, axes: Sequence[int]) -> tuple[str, str, str]:
    """The result, the mean and the deviation. In FP16 the squares would overflow."""
    mean = f.reduce("ReduceMean", x, axes)
    centred = f("Sub", x, mean)
    variance = f.reduce("ReduceMean", f("Mul", centred, centred), axes)
    deviation = f("Sqrt", f("Add", variance, f.attributes.get("epsilon", 1e-5)))
    return f("Div", centred, deviation), mean, deviation


def _layer_normalization(f: _Expansion) -> str:
    with f.in_fp32() as x:
        result, mean, deviation = _standardise(f, x, f.axes_from(f.attributes.get("axis", -1)))
        if any(f.node.output[2:]):
            f.name_output(2, f("Reciprocal", deviation))
    f.name_output(1, mean)
    scaled = f("Mul", f.in_input_type(result), f.node.input[1])
    return f("Add", scaled, f.node.input[2]) if any(f.node.input[2:]) else scaled


def _group_normalization(f: _Expansion) -> str:
    rank, groups = len(f.axes_from(0)), f.attributes.get("num_groups", 1)

    def affine(tensor: str, dimensions: int) -> str:
        column = f.constant([1, -1] + [1] * (dimensions - 2))
        scale, bias = (f("Reshape", name, column) for name in f.node.input[1:])
        return f("Add", f("Mul", tensor, scale), bias)

    with f.in_fp32() as x:
        result, _, _ = _standardise(f, f("Reshape", x, f.constant([0, groups, -1])), [2])
    result = f.in_input_type(result)
    sides = (f.scope.shape(f.x) or ())[1:]
    shape = f("Shape", f.x) if None in sides else f.constant([0, *filter(None, sides)])
    # Before opset 21 each group has a scale and a bias, and from then on each channel.
    if f.opset < 21:
        return f("Reshape", affine(result, 3), shape)
    return affine(f("Reshape", result, shape), rank)


def _rms_normalization(f: _Expansion) -> str:
    with f.in_fp32() as x:
        mean = f.reduce("ReduceMean", f("Mul", x, x), f.axes_from(f.attributes.get("axis", -1)))
        result = f("Div", x, f("Sqrt", f("Add", mean, f.attributes.get("epsilon", 1e-5))))
    return f("Mul", f.in_input_type(result), f.node.input[1])


def _gelu(f: _Expansion) -> str:
    if f.attributes.get("approximate") == b"tanh":
        cubic = f("Add", f.x, f("Mul", f("Mul", f.x, f("Mul", f.x, f.x)), 0.044715))
        curve = f("Tanh", f("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        curve = f("Erf", f("Mul", f.x, math.sqrt(0.5)))
    return f("Mul", f("Mul", f.x, 0.5), f("Add", curve, 1.0))


def _celu(f: _Expansion) -> str:
    if (alpha := f.attributes.get("alpha", 1.0)) <= 0:
        raise _NotExact
    return f("Mul", f("Elu", f("Div", f.x, alpha)), alpha)


def _mod(f: _Expansion) -> str:
    """Only for integers: a rounded quotient can put a float's remainder out by a whole divisor."""
    divisor = f.node.input[1]
    types = {f.scope.element_type(name) for name in f.node.input}
    if types.isdisjoint((TensorProto.INT32, TensorProto.INT64)):
        raise _NotExact

    def remainder(dividend: str) -> str:
        return f("Sub", dividend, f("Mul", f("Div", dividend, divisor), divisor))

    # Div truncates, which leaves the dividend's sign. Without `fmod`, the divisor's is wanted.
    truncated = remainder(f.x)
    return truncated if f.attributes.get("fmod") else remainder(f("Add", truncated, divisor))


def _power(f: _Expansion) -> str:
    """A float to an integer's power, with the exponent as a float."""
    if f.scope.element_type(f.x) not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        raise _NotExact
    if (exponent := f.scope.value(f.node.input[1])) is not None:
        return f("Pow", f.x, f.constant(exponent, f.element_type))
    return f("Pow", f.x, f("Cast", f.node.input[1], to=f.element_type))


def _dequantised_bias(f: _Expansion) -> str:
    """onnxruntime's quantiser stores a bias as int32, where TensorRT wants the floats."""
    if f.element_type != TensorProto.INT32:
        raise _NotExact
    bias, scale, *zero_point = (f.scope.value(name) for name in f.node.input if name)
    if bias is None or scale is None or bias.ndim != 1:
        raise _NotExact
    if scale.size not in (1, bias.size) or any(z is None or z.any() for z in zero_point):
        raise _NotExact
    return f.constant(bias * scale.ravel(), f.scope.element_type(f.node.input[1]))


def _shape(f: _Expansion) -> str:
    start, end = f.attributes.get("start", 0), f.attributes.get("end", _LAST_INDEX)
    return f("Slice", f("Shape", f.x), *(f.constant([value]) for value in (start, end, 0, 1)))


def _cast_like(f: _Expansion) -> str:
    if not (element_type := f.scope.element_type(f.node.input[1])):
        raise _NotExact
    return f("Cast", f.x, to=element_type, **f.attributes)


def _sign(f: _Expansion) -> str:
    if not f.scope.element_type(f.x):
        raise _NotExact
    above, below = (f("Cast", f(op, f.x, 0), to=f.element_type) for op in ("Greater", "Less"))
    return f("Sub", above, below)


_EXPANSIONS: dict[str, Callable[[_Expansion], str]] = {
    "CastLike": _cast_like,
    "Celu": _celu,
    "DequantizeLinear": _dequantised_bias,
    "Gelu": _gelu,
    "GreaterOrEqual": lambda f: f("Or", f("Greater", *f.node.input), f("Equal", *f.node.input)),
    "GroupNormalization": _group_normalization,
    "HardSwish": lambda f: f("Mul", f.x, f("HardSigmoid", f.x, alpha=1 / 6, beta=0.5)),
    "LayerNormalization": _layer_normalization,
    "LessOrEqual": lambda f: f("Or", f("Less", *f.node.input), f("Equal", *f.node.input)),
    "Mish": lambda f: f("Mul", f.x, f("Tanh", f("Softplus", f.x))),
    "Mod": _mod,
    "Pow": _power,
    "RMSNormalization": _rms_normalization,
    "Shape": _shape,
    "Sign": _sign,
    "Swish": lambda f: f("Mul", f.x, f("Sigmoid", f("Mul", f.x, f.attributes.get("alpha", 1.0)))),
    "Xor": lambda f: f("And", f("Or", *f.node.input), f("Not", f("And", *f.node.input))),
}
