"""InstanceNormalization as plain operators.

Before TensorRT 10 it runs as a plugin that needs cuDNN, and 7.1's parser rejects some of them.
"""

import numpy as np
import onnx

from orchestrator.arrays import Array
from orchestrator.graph.builder import GraphBuilder, constant_of, rewrite_nodes
from orchestrator.graph.graph import Graph, Shape
from orchestrator.graph.topology import attributes_of


def expand_instance_norm(graph: Graph) -> Graph:
    """Rewrite each one whose rank is known and whose factors are constant."""
    return rewrite_nodes(graph, "InstanceNormalization", _expand)


def _expand(graph: Graph, builder: GraphBuilder, node: onnx.NodeProto, shape: Shape) -> None:
    source, result, rank = node.input[0], node.output[0], len(shape)
    scale, bias = (constant_of(graph, name) for name in node.input[1:])
    if rank < 3 or scale is None or bias is None:
        return

    def step(op: str, name: str, *inputs: str) -> str:
        return builder.node(op, inputs, f"{result}.{name}")

    def constant(name: str, values: Array | float) -> str:
        shaped = np.reshape(values, (1, -1) + (1,) * (rank - 2))
        return builder.constant(f"{result}.{name}", shaped, scale.dtype)

    def average(name: str, tensor: str) -> str:
        axes = list(range(2, rank))
        if builder.opset < 18:
            return builder.node("ReduceMean", [tensor], f"{result}.{name}", axes=axes)
        axes_input = builder.constant(f"{result}.{name}.axes", axes, np.int64)
        return step("ReduceMean", name, tensor, axes_input)

    # In FP16, the squares overflow and a sum over a whole image stops growing.
    with builder.in_fp32():
        centred = step("Sub", "centred", source, average("mean", source))
        variance = average("variance", step("Mul", "squares", centred, centred))
        epsilon = constant("epsilon", attributes_of(node).get("epsilon", 1e-5))
        deviation = step("Sqrt", "deviation", step("Add", "padded", variance, epsilon))
        normalised = step("Div", "normalised", centred, deviation)
    scaled = step("Mul", "scaled", normalised, constant("scale", scale))
    builder.node("Add", [scaled, constant("bias", bias)], result)
