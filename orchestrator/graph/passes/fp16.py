"""Writing FP16 into a graph, for the generations that take precision from it.

onnxruntime's converter needs every weight in memory, and rounds to FP16 between any two nodes
that it is told to leave alone. A box decode needs neither to happen.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
from onnx import TensorProto, defs, helper, numpy_helper

from orchestrator.arrays import Array
from orchestrator.errors import Blocked
from orchestrator.graph.graph import Graph, Weight, copy_of

_LARGEST = float(np.finfo(np.float16).max)
_SMALLEST = float(np.finfo(np.float16).smallest_subnormal)
_TRAINED_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_FP32_OPS = frozenset(
    {"Cast", "CastLike", "CumSum", "Range", "QuantizeLinear", "DequantizeLinear", "Size"}
    | {"EyeLike", "RandomNormalLike", "RandomUniformLike", "GridSample", "RoiAlign"}
)


def to_fp16(graph: Graph) -> Graph:
    """Compute in FP16, except for `fp32_tensors`. Inputs and outputs keep their types."""
    return _Converter(graph).convert()


def _half(name: str) -> str:
    return f"{name}.fp16"


class _Converter:
    """Gives a tensor an FP16 twin, and casts between the two only where a reader needs it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.model = copy_of(graph.proto)
        self.weights = dict(graph.weights)
        self.constants = {tensor.name: tensor for tensor in graph.proto.graph.initializer}
        inferred = onnx.shape_inference.infer_shapes(graph.outline()).graph
        values = (*inferred.input, *inferred.value_info, *inferred.output)
        self.types = {value.name: value.type.tensor_type.elem_type for value in values}
        self.types |= {name: tensor.data_type for name, tensor in self.constants.items()}
        self.activations = {spec.name for spec in graph.inputs}
        self.quantised: set[str] = set()
        self.twinned: set[str] = set()
        self.only_half: dict[str, None] = {}
        self.nodes: list[onnx.NodeProto] = []

    def convert(self) -> Graph:
        for node in self.model.graph.node:
            self._convert(node)
        for spec in self.graph.outputs:
            self._restore(spec.name)
        result = self.model.graph
        del result.node[:]
        result.node.extend(self.nodes)
        del result.value_info[:]
        used = {name for node in self.nodes for name in _names_read_by(node)}
        used.update(spec.name for spec in self.graph.outputs)
        constants = [tensor for tensor in result.initializer if tensor.name in used]
        del result.initializer[:]
        result.initializer.extend(constants)
        weights = {name: weight for name, weight in self.weights.items() if name in used}
        return replace(self.graph, proto=self.model, weights=weights)

    def _convert(self, node: onnx.NodeProto) -> None:
        # Arithmetic on shapes and constants is no activation, and stays exact.
        if node.op_type != "Shape" and self.activations.intersection(_names_read_by(node)):
            self.activations.update(node.output)
        inputs, outputs = self._half_positions(node)
        for index, name in enumerate(_names_read_by(node)):
            if index in inputs:
                node.input[index] = self._twin(name)
            else:
                self._restore(name)
        for index in outputs:
            self.twinned.add(node.output[index])
            self.only_half[node.output[index]] = None
            node.output[index] = _half(node.output[index])
        self.nodes.append(node)

    def _half_positions(self, node: onnx.NodeProto) -> tuple[list[int], list[int]]:
        """Which inputs and outputs of a node become FP16."""
        if self._stays_as_it_is(node):
            return [], []
        schema = defs.get_schema(node.op_type, self.graph.opset)
        input_kinds = _kinds(node.input, schema.inputs)
        half_kinds = {
            constraint.type_param_str
            for constraint in schema.type_constraints
            if "tensor(float16)" in constraint.allowed_type_strs
        } & {
            kind
            for name, kind in zip(node.input, input_kinds, strict=True)
            if name in self.activations and self.types.get(name) == TensorProto.FLOAT
        }
        inputs = [i for i, kind in enumerate(input_kinds) if kind in half_kinds and node.input[i]]
        if not all(self._fits(node.input[index]) for index in inputs):
            return [], []
        output_kinds = _kinds(node.output, schema.outputs)
        return inputs, [i for i, k in enumerate(output_kinds) if k in half_kinds and node.output[i]]

    def _stays_as_it_is(self, node: onnx.NodeProto) -> bool:
        # A cast between Q/DQ nodes would stop TensorRT from fusing them into INT8 kernels.
        follows_quantised = [name in self.quantised for name in node.input]
        is_trained = node.op_type in _TRAINED_OPS
        if node.op_type == "DequantizeLinear" or any(follows_quantised[is_trained:]):
            self.quantised.update(node.output)
            return True
        return (
            node.domain not in ("", "ai.onnx")
            or node.op_type in _FP32_OPS
            or not defs.has(node.op_type, self.graph.opset)
            or any(attribute.HasField("g") for attribute in node.attribute)
            or any(name in self.graph.fp32_tensors for name in node.output)
        )

    def _fits(self, name: str) -> bool:
        """Whether a constant survives rounding: an epsilon or a mask value may not."""
        if name not in self.constants:
            return True
        sizes = np.abs(numpy_helper.to_array(self.constants[name]))
        largest = sizes[np.isfinite(sizes)].max(initial=0)
        return bool(largest == 0 or _SMALLEST <= largest <= _LARGEST)

    def _twin(self, name: str) -> str:
        if name in self.twinned:
            return _half(name)
        self.twinned.add(name)
        if weight := self.weights.get(name):
            read = partial(_rounded, name, weight)
            self.weights[_half(name)] = Weight(weight.shape, read, np.dtype(np.float16))
        elif name in self.constants:
            values = numpy_helper.to_array(self.constants[name]).astype(np.float16)
            self.model.graph.initializer.append(numpy_helper.from_array(values, _half(name)))
        else:
            self._cast(name, _half(name), TensorProto.FLOAT16)
        return _half(name)

    def _restore(self, name: str) -> None:
        if name in self.only_half:
            del self.only_half[name]
            self._cast(_half(name), name, TensorProto.FLOAT)

    def _cast(self, source: str, name: str, to: int) -> None:
        self.nodes.append(helper.make_node("Cast", [source], [name], f"{name}.cast", to=to))


def _kinds(names: Sequence[str], formals: Sequence[defs.OpSchema.FormalParameter]) -> list[str]:
    """The type parameter of each argument; the last formal one may repeat."""
    return [formals[min(index, len(formals) - 1)].type_str for index in range(len(names))]


def _names_read_by(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, then whatever its subgraphs read."""
    inner = [n for attribute in node.attribute for n in attribute.g.node]
    results = [value.name for attribute in node.attribute for value in attribute.g.output]
    return [*node.input, *(name for n in inner for name in _names_read_by(n)), *results]


def _rounded(name: str, weight: Weight) -> Array:
    try:
        with np.errstate(over="raise"):
            return weight.read().astype(np.float16)
    except FloatingPointError:
        raise Blocked(
            f"The weights {name!r} hold values too large for FP16.", "Use --precision fp32."
        ) from None
