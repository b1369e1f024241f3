"""Replacing the nodes of one operator with others."""

from collections.abc import Callable
from dataclasses import replace

import onnx
from onnx import numpy_helper

from orchestrator.arrays import Array
from orchestrator.graph.builder import GraphBuilder
from orchestrator.graph.graph import Graph, Shape, copy_of, spec_of

Rewrite = Callable[[GraphBuilder, onnx.NodeProto, Shape], None]
"""Builds a node's stand-ins, given the shape of its first input. Building nothing keeps it."""


def rewrite_nodes(graph: Graph, op: str, rewrite: Rewrite) -> Graph:
    if not any(node.op_type == op for node in graph.proto.graph.node):
        return graph
    inferred = onnx.shape_inference.infer_shapes(graph.outline(), data_prop=True).graph
    values = (*inferred.input, *inferred.value_info, *inferred.output)
    shapes = {v.name: spec_of(v).shape for v in values if v.type.tensor_type.elem_type}
    model, fp32_tensors = copy_of(graph.proto), set(graph.fp32_tensors)
    del model.graph.node[:]
    for node in graph.proto.graph.node:
        if node.op_type != op or node.domain not in ("", "ai.onnx") or not node.input:
            model.graph.node.append(node)
            continue
        builder = GraphBuilder(op, graph.opset)
        rewrite(builder, node, shapes.get(node.input[0], ()))
        part = builder.finish()
        model.graph.node.extend(part.proto.graph.node or [node])
        model.graph.initializer.extend(part.proto.graph.initializer)
        fp32_tensors |= part.fp32_tensors
    return replace(graph, proto=model, fp32_tensors=frozenset(fp32_tensors))


def constant_of(graph: Graph, name: str) -> Array | None:
    if name in graph.weights:
        return graph.weights[name].read()
    tensor = next((t for t in graph.proto.graph.initializer if t.name == name), None)
    return None if tensor is None else numpy_helper.to_array(tensor)
