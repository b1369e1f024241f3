"""Weights that are stored as INT8, as onnxruntime's quantiser leaves them.

Before TensorRT 10, the parser wants floats that go through a QuantizeLinear.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from onnx import NodeProto, TensorProto, helper

from orchestrator.arrays import Array
from orchestrator.graph.graph import Graph, Weight, copy_of, set_items
from orchestrator.graph.topology import Topology, attributes_of, names_read_by


def requantise_int8_weights(graph: Graph) -> Graph:
    """Exact, since each float is a whole number of steps. A DequantizeLinear needs a zero point."""
    stored = {t.name for t in graph.proto.graph.initializer if t.data_type == TensorProto.INT8}

    def reads_stored(node: NodeProto) -> bool:
        return node.op_type == "DequantizeLinear" and node.input[0] in stored

    if not any(map(reads_stored, graph.proto.graph.node)):
        return graph
    constants, model = Topology(graph).constants, copy_of(graph.proto)
    nodes, weights = [], dict(graph.weights)
    for node in model.graph.node:
        if reads_stored(node) and len(node.input) == 3 and set(node.input) <= constants.keys():
            integers, scale, zero_point = (constants[name] for name in node.input)
            floats, again = f"{node.output[0]}.floats", f"{node.output[0]}.integers"
            axis = attributes_of(node).get("axis", 1)
            values = partial(_dequantised, integers, scale, zero_point, axis)
            weights[floats] = Weight(integers.shape, values, scale.dtype)
            nodes.append(
                helper.make_node("QuantizeLinear", [floats, *node.input[1:]], [again], again)
            )
            nodes[-1].attribute.extend(node.attribute)
            node.input[0] = again
        nodes.append(node)
    set_items(model.graph.node, nodes)
    unread = stored - {name for node in nodes for name in names_read_by(node)}
    set_items(model.graph.initializer, [t for t in model.graph.initializer if t.name not in unread])
    return replace(graph, proto=model, weights=weights)


def _dequantised(integers: Weight, scale: Weight, zero_point: Weight, axis: int) -> Array:
    shape = [1] * len(integers.shape)
    if (steps := scale.read()).size > 1:
        shape[axis] = -1
    centred = integers.read().astype(steps.dtype) - zero_point.read().reshape(shape)
    return np.asarray(centred * steps.reshape(shape))
