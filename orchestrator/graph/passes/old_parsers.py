"""The same graph, written as the oldest ONNX parsers need it."""

from dataclasses import replace

from onnx import helper

from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.graph.graph import Graph, copy_of, set_items


def for_old_parsers(graph: Graph, tensorrt: TensorRTCapabilities) -> Graph:
    if not tensorrt.at_least(6):
        return _with_initializers_as_inputs(graph)
    if not tensorrt.at_least(7, 2):
        return _with_empty_tensors_as_nodes(graph)
    return graph


def _with_initializers_as_inputs(graph: Graph) -> Graph:
    """TensorRT 5 reads only the initializers that are also declared as inputs."""
    model = graph.without_weights()
    declared = {value.name for value in model.graph.input}
    model.graph.input.extend(
        helper.make_tensor_value_info(tensor.name, tensor.data_type, list(tensor.dims))
        for tensor in model.graph.initializer
        if tensor.name not in declared
    )
    return replace(graph, proto=model)


def _with_empty_tensors_as_nodes(graph: Graph) -> Graph:
    """TensorRT 7.0 refuses an empty initializer, such as a Resize's `roi`, but not a Constant."""
    model = copy_of(graph.proto)
    empty = {tensor.name: tensor for tensor in model.graph.initializer if 0 in tensor.dims}
    for name, tensor in empty.items():
        model.graph.node.insert(0, helper.make_node("Constant", [], [name], name, value=tensor))
    for values in (model.graph.initializer, model.graph.input):
        set_items(values, [value for value in values if value.name not in empty])
    return replace(graph, proto=model)
