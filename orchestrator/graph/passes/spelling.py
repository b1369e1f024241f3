"""Where ONNX has two spellings of a node, choosing the one that every parser reads."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from orchestrator.graph.graph import STANDARD_DOMAINS, Graph, copy_of, set_items
from orchestrator.graph.scopes import Scope, nodes_within, scopes_of
from orchestrator.graph.topology import attributes_of

# Early TensorRT 10 takes the first for `nearest`, and refuses the second.
_BETTER_LEFT_OUT = {"GridSample": ("mode", b"linear"), "ScatterND": ("reduction", b"none")}
_PLAIN_CONSTANTS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def respell(graph: Graph) -> Graph:
    if not any(map(_needs_respelling, nodes_within(graph.proto.graph))):
        return graph
    respelt = replace(graph, proto=copy_of(graph.proto))
    for scope in scopes_of(respelt):
        for node in filter(_needs_respelling, scope.body.node):
            if node.op_type == "Conv":
                _add_kernel_shape(node, scope)
            elif node.op_type == "DequantizeLinear":
                _add_zero_point(node, scope)
            elif node.op_type == "Constant":
                _store_as_tensor(node)
            else:
                name, _ = _BETTER_LEFT_OUT[node.op_type]
                set_items(node.attribute, [a for a in node.attribute if a.name != name])
    return respelt


def _needs_respelling(node: onnx.NodeProto) -> bool:
    if node.domain not in STANDARD_DOMAINS:
        return False
    if node.op_type in _BETTER_LEFT_OUT:
        return _BETTER_LEFT_OUT[node.op_type] in attributes_of(node).items()
    if node.op_type == "Constant":
        return len(node.attribute) == 1 and node.attribute[0].name in _PLAIN_CONSTANTS
    if node.op_type == "Conv":
        return "kernel_shape" not in attributes_of(node)
    return node.op_type == "DequantizeLinear" and not any(node.input[2:])


def _add_kernel_shape(node: onnx.NodeProto, scope: Scope) -> None:
    """Before 10.4 it is inferred only from an initializer, and not from dequantised weights."""
    kernel = (scope.shape(node.input[1]) or ())[2:]
    if kernel and None not in kernel:
        node.attribute.append(helper.make_attribute("kernel_shape", kernel))


def _store_as_tensor(node: onnx.NodeProto) -> None:
    """TensorRT 8.5 loses the shape of a plain list, and opset 11 has only tensors."""
    [(name, values)] = attributes_of(node).items()
    tensor = numpy_helper.from_array(np.asarray(values, _PLAIN_CONSTANTS[name]))
    set_items(node.attribute, [helper.make_attribute("value", tensor)])


def _add_zero_point(node: onnx.NodeProto, scope: Scope) -> None:
    """TensorRT 8 wants all three inputs."""
    shape = scope.shape(node.input[1])
    if scope.element_type(node.input[0]) == TensorProto.INT8 and shape is not None and all(shape):
        zeros = np.zeros([side for side in shape if side], np.int8)
        node.input[2:] = [scope.add_constant(f"{node.output[0]}.zero_point", zeros)]
