"""Predicting which nodes one TensorRT's ONNX parser will refuse, or misread."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import onnx
from onnx import defs, helper

from orchestrator.graph.graph import STANDARD_DOMAINS, Graph
from orchestrator.graph.operators import Limit, ParserSupport
from orchestrator.graph.scopes import Scope, scopes_of
from orchestrator.graph.topology import attributes_of

RefusalKind = Literal["operator", "limit", "opset", "input"]
"""There is no importer; the importer has a limit; the opset cannot be lowered; an input's type."""

NOT_CONSTANT = "is not a constant"
_TAKE_UINT8 = ("Cast", "DequantizeLinear", "Identity", "Shape", "Size")


@dataclass(frozen=True)
class ParserRefusal:
    kind: RefusalKind
    subject: str
    """The operator, or `an input`."""
    name: str
    """Of the node or input."""
    detail: str = ""
    """What follows the subject in a message, such as `on int32`."""

    @classmethod
    def of(cls, kind: RefusalKind, node: onnx.NodeProto, detail: str = "") -> ParserRefusal:
        return cls(kind, node.op_type, node.name or "".join(node.output[:1]), detail)


def find_refusals(graph: Graph, support: ParserSupport) -> list[ParserRefusal]:
    """What is unknown, such as a type that cannot be inferred, is never a reason."""
    scopes, opset = scopes_of(graph), graph.opset
    found = [
        ParserRefusal("input", "an input", spec.name, f"of type {kind}")
        for spec in graph.inputs
        if (kind := _type_name(scopes[-1].element_type(spec.name))) not in support.types
    ]
    for scope in scopes:
        for node in scope.body.node:
            if not support.imports(node.op_type):
                found.append(ParserRefusal.of("operator", node))
            for detail in broken_limits(node, scope, opset, support):
                found.append(ParserRefusal.of("limit", node, detail))
    return found


def broken_limits(
    node: onnx.NodeProto, scope: Scope, opset: int, support: ParserSupport
) -> Iterator[str]:
    """Describe each limit of its importer that the node breaks."""
    op = node.op_type
    if (
        op not in support.operators
        or node.domain not in STANDARD_DOMAINS
        or not defs.has(op, opset)
    ):
        return
    yield from _broken_type_rules(node, scope, support)
    for limit in support.limits.get(op, ()):
        yield from _broken_rules(limit, node, scope, defs.get_schema(op, opset))


def _broken_type_rules(node: onnx.NodeProto, scope: Scope, support: ParserSupport) -> Iterator[str]:
    if node.op_type == "Cast":
        if (kind := _type_name(attributes_of(node).get("to", 0))) not in support.types:
            yield f"to {kind}"
    elif "uint8" in support.types and node.op_type not in _TAKE_UINT8:
        types = [scope.element_type(name) for name in node.input if scope.is_variable(name)]
        if onnx.TensorProto.UINT8 in types:
            yield "on uint8"


def _broken_rules(
    limit: Limit, node: onnx.NodeProto, scope: Scope, schema: defs.OpSchema
) -> Iterator[str]:
    attributes = _attributes_with_defaults(node, schema)
    inputs = {formal.name: name for formal, name in zip(schema.inputs, node.input, strict=False)}
    tensor = inputs.get(limit.input or schema.inputs[0].name, "")
    kind, shape = _type_name(scope.element_type(tensor)), scope.shape(tensor)
    if not limit.when.items() <= attributes.items() or (limit.on and kind not in limit.on):
        return
    for name in limit.constant:
        if scope.is_variable(inputs.get(name, "")):
            yield f"{f'on {kind} ' if limit.on else ''}whose input {name} {NOT_CONSTANT}"
    if limit.zero in inputs:
        values = scope.value(inputs[limit.zero])
        if values is not None and values.any():
            yield f"whose input {limit.zero} is not zero"
    for name, allowed in limit.only.items():
        value = attributes.get(name, [])
        if not set(value if isinstance(value, list) else [value]).issubset(allowed):
            yield f"with {name}={value}"
    for name, pattern in limit.never.items():
        if re.search(pattern, attributes.get(name, "")):
            yield f"with {name}={attributes[name]}"
    if kind in limit.not_on:
        yield f"on {kind}"
    if limit.ranks and shape is not None and len(shape) not in limit.ranks:
        yield f"on {len(shape)} dimensions"
    if limit.outputs and any(node.output[limit.outputs :]):
        yield f"with {len(node.output)} outputs"


def _attributes_with_defaults(node: onnx.NodeProto, schema: defs.OpSchema) -> dict[str, Any]:
    """Those that the operator has in this opset."""
    formal = schema.attributes
    defaults = [item.default_value for item in formal.values() if item.default_value.type]
    values = {a.name: helper.get_attribute_value(a) for a in (*defaults, *node.attribute)}
    return {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value
        for name, value in values.items()
        if name in formal
    }


def _type_name(element_type: int) -> str:
    known = element_type in onnx.TensorProto.DataType.values()
    return str(onnx.TensorProto.DataType.Name(element_type if known else 0)).lower()
