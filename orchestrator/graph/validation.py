"""Refusing a damaged ONNX graph at once, so that later passes can trust what they read.

ONNX's own checker is too strict here: TensorRT takes unknown operators for plugins, and passes
over unknown attributes.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import onnx
from onnx import defs

from orchestrator.graph.graph import Graph

STANDARD_DOMAINS = ("", "ai.onnx")
ONNX_ERRORS = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    RuntimeError,
    ValueError,
)


def nodes_of(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Its nodes and those of its subgraphs."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes_of(attribute.g)


def has_garbled_text(graph: onnx.GraphProto) -> bool:
    """Protobuf gives bytes for a string that is not UTF-8."""
    texts = {value.name for value in (*graph.input, *graph.output, *graph.value_info)}
    texts.update(tensor.name for tensor in graph.initializer)
    for node in nodes_of(graph):
        texts.update((node.name, node.op_type, node.domain), node.input, node.output)
        texts.update(attribute.name for attribute in node.attribute)
    return any(isinstance(text, bytes) for text in texts)


def find_fault(graph: Graph) -> str | None:
    """What is wrong, as a clause."""
    body = graph.proto.graph
    known = {*graph.weights, "", *(value.name for value in body.input)}
    known.update(tensor.name for tensor in body.initializer)
    known.update(sparse.values.name for sparse in body.sparse_initializer)
    known.update(output for node in body.node for output in node.output)
    used = [source for node in body.node for source in node.input]
    for tensor in (*used, *(value.name for value in body.output)):
        if tensor not in known:
            return f"it uses the tensor {tensor!r}, which nothing makes"
    opset = graph.opset
    for node in nodes_of(body):
        if node.domain in STANDARD_DOMAINS and (problem := _misfit(node, opset)):
            return f"the {node.op_type} {node.name or next(iter(node.output), '')!r} {problem}"
    try:
        onnx.shape_inference.infer_shapes(graph.outline())
    except ONNX_ERRORS as error:
        return str(error).strip().partition("\n")[0].rstrip(".")
    return None


@cache
def _schema(op: str, opset: int) -> defs.OpSchema | None:
    return defs.get_schema(op, opset) if defs.has(op, opset) else None


def _misfit(node: onnx.NodeProto, opset: int) -> str | None:
    if not (schema := _schema(node.op_type, opset)):
        return None
    if not schema.min_input <= len(node.input) <= schema.max_input:
        return f"has {len(node.input)} inputs, which opset {opset} does not allow"
    if not any(node.output) or len(node.output) > schema.max_output:
        return f"has {len(node.output)} outputs, which opset {opset} does not allow"
    formal: dict[str, Any] = schema.attributes if node.attribute else {}
    for attribute in node.attribute:
        if attribute.name in formal and attribute.type != formal[attribute.name].type.value:
            return f"has the wrong type of {attribute.name}"
    return None
