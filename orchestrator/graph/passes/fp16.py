"""Writing FP16 into a graph, for the generations that take precision from it.

onnxruntime's converter needs every weight in memory, and rounds to FP16 between any two nodes
that it is told to leave alone. That would spoil a box decode.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
from onnx import TensorProto, defs, helper, numpy_helper

from orchestrator.arrays import Array
from orchestrator.errors import Blocked
from orchestrator.graph.graph import STANDARD_DOMAINS, Graph, Weight, copy_of, set_items
from orchestrator.graph.topology import WEIGHTED_OPS, Topology, names_read_by

FP16_LARGEST = float(np.finfo(np.float16).max)
FP16_SMALLEST = float(np.finfo(np.float16).smallest_subnormal)
_FP32_OPS = frozenset(
    {"Cast", "CastLike", "CumSum", "Range", "QuantizeLinear", "DequantizeLinear", "Size"}
    | {"EyeLike", "RandomNormalLike", "RandomUniformLike", "GridSample", "RoiAlign"}
)


def to_fp16(graph: Graph) -> Graph:
    """Compute in FP16, except for `fp32_tensors`. Inputs and outputs keep their types."""
    return _Fp16Converter(graph).convert()


def fp16_tensors_by_node(graph: Graph) -> list[set[str]]:
    """For each node, the inputs and outputs that `to_fp16` would have in FP16."""
    converter = _Fp16Converter(graph)
    converter.convert()
    return converter.halved


def largest_magnitude(values: Array) -> float:
    """Of the finite values, since FP16 has infinities of its own."""
    largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    return largest if math.isfinite(largest) else largest_magnitude(values[np.isfinite(values)])


def _fp16_name(name: str) -> str:
    return f"{name}.fp16"


class _Fp16Converter:
    """Gives a tensor an FP16 copy, and casts between the two only where a reader needs it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.model = copy_of(graph.proto)
        self.weights = dict(graph.weights)
        self.constants = {tensor.name: tensor for tensor in graph.proto.graph.initializer}
        self.types = Topology(graph).types
        self.activations = {spec.name for spec in graph.inputs}
        self.quantised: set[str] = set()
        self.has_fp16: set[str] = set()
        self.only_fp16: set[str] = set()
        self.nodes: list[onnx.NodeProto] = []
        self.halved: list[set[str]] = []

    def convert(self) -> Graph:
        for node in self.model.graph.node:
            self._convert(node)
        for spec in self.graph.outputs:
            self._ensure_fp32(spec.name)
        result = self.model.graph
        set_items(result.node, self.nodes)
        del result.value_info[:]
        used = {name for node in self.nodes for name in names_read_by(node)}
        used.update(spec.name for spec in self.graph.outputs)
        set_items(result.initializer, [t for t in result.initializer if t.name in used])
        weights = {name: weight for name, weight in self.weights.items() if name in used}
        return replace(self.graph, proto=self.model, weights=weights)

    def _convert(self, node: onnx.NodeProto) -> None:
        # Arithmetic on shapes and constants is not an activation, and stays exact.
        if node.op_type != "Shape" and self.activations.intersection(names_read_by(node)):
            self.activations.update(node.output)
        inputs, outputs = self._fp16_positions(node)
        self.halved.append({node.input[i] for i in inputs} | {node.output[i] for i in outputs})
        for index, name in enumerate(names_read_by(node)):
            if index in inputs:
                node.input[index] = self._as_fp16(name)
            else:
                self._ensure_fp32(name)
        for index in outputs:
            self.has_fp16.add(node.output[index])
            self.only_fp16.add(node.output[index])
            node.output[index] = _fp16_name(node.output[index])
        self.nodes.append(node)

    def _fp16_positions(self, node: onnx.NodeProto) -> tuple[list[int], list[int]]:
        """Which inputs and outputs of a node become FP16."""
        if self._keeps_its_types(node):
            return [], []
        schema = defs.get_schema(node.op_type, self.graph.opset)
        input_vars = _type_vars(node.input, schema.inputs)
        fp16_vars = {
            constraint.type_param_str
            for constraint in schema.type_constraints
            if "tensor(float16)" in constraint.allowed_type_strs
        } & {
            kind
            for name, kind in zip(node.input, input_vars, strict=True)
            if name in self.activations and self.types.get(name) == TensorProto.FLOAT
        }
        inputs = [i for i, kind in enumerate(input_vars) if kind in fp16_vars and node.input[i]]
        if not all(self._fits_fp16(node.input[index]) for index in inputs):
            return [], []
        output_vars = _type_vars(node.output, schema.outputs)
        return inputs, [i for i, k in enumerate(output_vars) if k in fp16_vars and node.output[i]]

    def _keeps_its_types(self, node: onnx.NodeProto) -> bool:
        # A cast between Q/DQ nodes would stop TensorRT from fusing them into INT8 kernels.
        follows_quantised = [name in self.quantised for name in node.input]
        is_weighted = node.op_type in WEIGHTED_OPS
        if node.op_type == "DequantizeLinear" or any(follows_quantised[is_weighted:]):
            self.quantised.update(node.output)
            return True
        return (
            node.domain not in STANDARD_DOMAINS
            or node.op_type in _FP32_OPS
            or not defs.has(node.op_type, self.graph.opset)
            or any(attribute.HasField("g") for attribute in node.attribute)
            or any(name in self.graph.fp32_tensors for name in node.output)
        )

    def _fits_fp16(self, name: str) -> bool:
        """Whether a constant survives rounding: an epsilon or a mask value may not."""
        if name not in self.constants:
            return True
        largest = largest_magnitude(numpy_helper.to_array(self.constants[name]))
        return largest == 0 or FP16_SMALLEST <= largest <= FP16_LARGEST

    def _as_fp16(self, name: str) -> str:
        if name in self.has_fp16:
            return _fp16_name(name)
        self.has_fp16.add(name)
        if weight := self.weights.get(name):
            read = partial(_rounded, name, weight)
            self.weights[_fp16_name(name)] = Weight(weight.shape, read, np.dtype(np.float16))
        elif name in self.constants:
            values = numpy_helper.to_array(self.constants[name]).astype(np.float16)
            self.model.graph.initializer.append(numpy_helper.from_array(values, _fp16_name(name)))
        else:
            self._cast(name, _fp16_name(name), TensorProto.FLOAT16)
        return _fp16_name(name)

    def _ensure_fp32(self, name: str) -> None:
        if name in self.only_fp16:
            self.only_fp16.remove(name)
            self._cast(_fp16_name(name), name, TensorProto.FLOAT)

    def _cast(self, source: str, name: str, to: int) -> None:
        self.nodes.append(helper.make_node("Cast", [source], [name], f"{name}.cast", to=to))


def _type_vars(names: Sequence[str], formals: Sequence[defs.OpSchema.FormalParameter]) -> list[str]:
    """The type variable, such as `T`, of each argument; the last formal one may repeat."""
    return [formals[min(index, len(formals) - 1)].type_str for index in range(len(names))]


def _rounded(name: str, weight: Weight) -> Array:
    try:
        with np.errstate(over="raise"):
            return weight.read().astype(np.float16)
    except FloatingPointError:
        raise Blocked(
            f"The weights {name!r} hold values too large for FP16.", "Use --precision fp32."
        ) from None
