"""Questions about how a graph's nodes connect, answered without reading its weights."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any

import onnx
from onnx import NodeProto, helper, numpy_helper

from orchestrator.graph.graph import Graph, Shape, TensorSpec, Weight, copy_of, spec_of

WEIGHTED_OPS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})


class Topology:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[NodeProto] = list(graph.proto.graph.node)
        self.outputs = {spec.name for spec in graph.outputs}
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.input):
                self.consumers[name].append(node)

    @cached_property
    def constants(self) -> dict[str, Weight]:
        """Every tensor whose values are written in the graph."""
        small = {tensor.name: tensor for tensor in self.graph.proto.graph.initializer}
        for node in self.nodes:
            if node.op_type == "Constant" and "value" in (attributes := attributes_of(node)):
                small[node.output[0]] = attributes["value"]
        values = {name: Weight.of(numpy_helper.to_array(tensor)) for name, tensor in small.items()}
        return values | self.graph.weights

    @cached_property
    def activations(self) -> set[str]:
        """The tensors whose values depend on an input's values."""
        found = {spec.name for spec in self.graph.inputs}
        for node in self.nodes:
            if node.op_type not in ("Shape", "Size") and found.intersection(node.input):
                found.update(filter(None, node.output))
        return found

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        """The tensors whose type and rank ONNX can infer."""
        inferred = onnx.shape_inference.infer_shapes(self.graph.outline(), data_prop=True).graph
        return {
            value.name: spec_of(value)
            for value in (*inferred.input, *inferred.value_info, *inferred.output)
            if value.type.tensor_type.elem_type and value.type.tensor_type.HasField("shape")
        }

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: spec.shape for name, spec in self.specs.items()}

    def sources(self, node: NodeProto) -> list[str]:
        """The inputs of a node that are activations."""
        return [name for name in node.input if name in self.activations]

    def is_weighted(self, node: NodeProto) -> bool:
        """Whether the node is a convolution or a matrix product with constant weights."""
        return (
            node.op_type in WEIGHTED_OPS
            and node.input[0] in self.activations
            and node.input[1] in self.constants
        )


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {item.name: helper.get_attribute_value(item) for item in node.attribute}


def label_of(node: NodeProto) -> str:
    """What TensorRT calls the node's layer, where it has a name."""
    return str(node.name or node.output[0])


def with_nodes(graph: Graph, nodes: list[NodeProto], weights: dict[str, Weight]) -> Graph:
    """The graph with other nodes and more weights, less the weights that nothing reads now."""
    proto = copy_of(graph.proto)
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    orphans = {name for node in graph.proto.graph.node for name in node.input}
    orphans -= _names_read(proto.graph) | {value.name for value in proto.graph.input}
    for index in reversed(range(len(proto.graph.initializer))):
        if proto.graph.initializer[index].name in orphans:
            del proto.graph.initializer[index]
    kept = {name: weight for name, weight in graph.weights.items() if name not in orphans}
    return replace(graph, proto=proto, weights=kept | weights)


def _names_read(graph: onnx.GraphProto) -> set[str]:
    names = {value.name for value in graph.output}
    for node in graph.node:
        names.update(node.input)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                names |= _names_read(attribute.g)
    return names


_PICKED_POSITIONS = {"TopK": 1, "NonMaxSuppression": 0}
"""Which output of the operator holds positions. A TopK's values are sorted, and so are steady."""


def reordered_outputs(graph: Graph) -> frozenset[str]:
    picked: set[str] = set()
    for node in graph.proto.graph.node:
        _follow(node, picked)
    return frozenset(picked.intersection(spec.name for spec in graph.outputs))


def _follow(node: NodeProto, picked: set[str]) -> None:
    if (position := _PICKED_POSITIONS.get(node.op_type)) is not None:
        picked.update(filter(None, node.output[position : position + 1]))
    sources = list(node.input)
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        for inner in body.node:
            _follow(inner, picked)
        sources += [value.name for value in body.output]
    if picked.intersection(sources):
        picked.update(filter(None, node.output))
