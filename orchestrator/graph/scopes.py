"""A graph and the subgraphs of its If, Loop and Scan nodes, with what each knows of its tensors."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator

import onnx
from onnx import numpy_helper

from orchestrator.arrays import Array
from orchestrator.graph.graph import Graph, Shape
from orchestrator.graph.topology import names_read_by


class Scope:
    """One graph or subgraph. It sees its own tensors, then those of the graphs around it."""

    def __init__(
        self, body: onnx.GraphProto, inferred: onnx.GraphProto, outer: Scope | None
    ) -> None:
        self.body = body
        self.is_subgraph = outer is not None
        self._types: ChainMap[str, onnx.TypeProto.Tensor] = ChainMap()
        self._constants: ChainMap[str, onnx.TensorProto] = ChainMap()
        self._variables = {value.name for value in body.input}
        if outer:
            self._types, self._constants = outer._types.new_child(), outer._constants.new_child()
            self._variables |= outer._variables
        for value in (*inferred.input, *inferred.value_info, *inferred.output):
            self._types[value.name] = value.type.tensor_type
        for tensor in body.initializer:
            self._constants[tensor.name] = tensor
            self._variables.discard(tensor.name)
        for node in body.node:
            if node.op_type == "Constant" and [a.name for a in node.attribute] == ["value"]:
                self._constants[node.output[0]] = node.attribute[0].t
            elif self._runs_in_the_engine(node):
                self._variables.update(filter(None, node.output))

    def element_type(self, name: str) -> int:
        """A tensor's `onnx.TensorProto` type, which is UNDEFINED if it cannot be inferred."""
        if name in self._constants:
            return int(self._constants[name].data_type)
        return int(self._types[name].elem_type) if name in self._types else 0

    def shape(self, name: str) -> Shape | None:
        """None if even the rank is unknown."""
        if name in self._constants:
            return tuple(self._constants[name].dims)
        if name not in self._types or not self._types[name].HasField("shape"):
            return None
        dims = self._types[name].shape.dim
        return tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in dims)

    def value(self, name: str) -> Array | None:
        """The values of a constant that is not among the graph's weights."""
        return numpy_helper.to_array(self._constants[name]) if name in self._constants else None

    def add_constant(self, name: str, values: Array) -> str:
        self._constants[name] = numpy_helper.from_array(values, name)
        self.body.initializer.append(self._constants[name])
        return name

    def is_variable(self, name: str) -> bool:
        """Whether it depends on an input's values, a dynamic shape or a DequantizeLinear."""
        return name in self._variables

    def _runs_in_the_engine(self, node: onnx.NodeProto) -> bool:
        if node.op_type in ("Shape", "Size") and node.input:
            shape = self.shape(node.input[0])
            if shape is not None and None not in shape:
                return False
        reads_variable = not self._variables.isdisjoint(names_read_by(node))
        return reads_variable or node.op_type == "DequantizeLinear"


def scopes_of(graph: Graph) -> list[Scope]:
    """Subgraphs come before the graph that holds them, so each can be edited in its turn."""
    inferred = onnx.shape_inference.infer_shapes(graph.without_weights())
    return list(_scopes(graph.proto.graph, inferred.graph, None))


def _scopes(
    body: onnx.GraphProto, inferred: onnx.GraphProto, outer: Scope | None
) -> Iterator[Scope]:
    scope = Scope(body, inferred, outer)
    for node, twin in zip(body.node, inferred.node, strict=True):
        for inner, inner_twin in zip(_subgraphs(node), _subgraphs(twin), strict=True):
            yield from _scopes(inner, inner_twin, scope)
    yield scope


def nodes_within(body: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The graph's nodes and those of its subgraphs."""
    for node in body.node:
        yield node
        for inner in _subgraphs(node):
            yield from nodes_within(inner)


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]
