"""The nodes that each version's ONNX parser refuses, and those that it misreads."""

from onnx import TensorProto, numpy_helper

from . import _nms, _plugins
from ._importers import importers_of
from ._strict import VERSION_TEXT, Refusal, within

IMPORTERS = importers_of(VERSION_TEXT)
QDQ = ("QuantizeLinear", "DequantizeLinear")
NO_PLUGIN = "Plugin not found, are the plugin name, version, and namespace correct?"


def import_plugins(model):
    """Refuse unknown operators, and turn libraries' nodes into copies. Returns the plugins."""
    # Old releases of onnx have no functions.
    functions = {each.name for each in getattr(model, "functions", ()) if within("10")}
    plugins = set()
    for index, node in _nodes_of(model.graph):
        operator = node.op_type
        if operator in IMPORTERS or operator in functions:
            continue
        if not within("7.1"):
            raise Refusal(f"No importer registered for op: {operator}", index)
        if operator in _plugins.from_libraries():
            plugins.add(operator)
            node.op_type, node.domain = "Identity", ""
            del node.input[1:], node.attribute[:]
        elif operator in _nms.SINCE and operator in _plugins.registered():
            plugins.add(operator)
        elif operator.endswith("_TRT"):
            raise Refusal(f"The tensorrt double cannot compute the plugin {operator}.", index)
        else:
            raise Refusal(f"{operator}: {NO_PLUGIN}", index)
    return plugins


def ignore_shape_bounds(model):
    """Before 10, a Shape gives every axis. Returns whether that changed the model."""
    nodes = [node for _, node in _nodes_of(model.graph) if node.op_type == "Shape"]
    bounded = [node for node in nodes if node.attribute and not within("10")]
    for node in bounded:
        del node.attribute[:]
    return bool(bounded)


def check_limits(graph):
    """Refuse the forms of an operator that its importer does not take."""
    nodes = graph.model.graph.node
    constants = {tensor.name: tensor for tensor in graph.model.graph.initializer}
    constants.update({n.output[0]: n.attribute[0].t for n in nodes if n.op_type == "Constant"})
    dequantised = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    uint8_inputs = {name for name in graph.inputs if graph.dtypes[name] == "uint8"}
    if uint8_inputs and not within("8.5"):
        raise Refusal("Unsupported ONNX data type: UINT8 (2)")
    for index, node in enumerate(nodes):
        operator, problem = node.op_type, None
        if uint8_inputs.intersection(node.input) and operator not in ("Cast", "Shape"):
            problem = "Found unsupported input type of UINT8"
        elif operator in QDQ:
            problem = _qdq_problem(node, constants)
        elif operator == "Conv" and node.input[1] in dequantised and not within("11"):
            if all(attribute.name != "kernel_shape" for attribute in node.attribute):
                problem = "The input tensor shape misaligns with the input kernel shape."
        elif operator == "Range" and not within("8.4"):
            is_float = graph.dtypes.get(node.input[0], "").startswith("float")
            if is_float and not all(name in constants for name in node.input):
                problem = "A Range with dynamic inputs must be INT32."
        if problem:
            raise Refusal(f"{operator}: {problem}", index)


def _qdq_problem(node, constants):
    data, zero_point = (constants.get(name) for name in [*node.input, ""][0:3:2])
    stored = data and data.data_type
    if len(node.input) < 3 and not within("10"):
        return "This version of TensorRT requires 3 inputs."
    if zero_point and numpy_helper.to_array(zero_point).any():
        return "TensorRT only supports symmetric quantization."
    is_unsigned = zero_point and zero_point.data_type == TensorProto.UINT8
    if stored == TensorProto.UINT8 or (is_unsigned and not within("10")):
        return "Found unsupported input type of UINT8"
    if stored == TensorProto.INT32:
        return "only activation types allowed as input to this layer."
    if stored == TensorProto.INT8 and within("8", "10"):
        return "invalid weights type of Int8"
    return None


def _nodes_of(graph):
    """Each node with its index. One in a subgraph has that of the node that holds it."""
    for index, node in enumerate(graph.node):
        yield index, node
        for attribute in node.attribute:
            yield from ((index, inner) for _, inner in _nodes_of(attribute.g))
