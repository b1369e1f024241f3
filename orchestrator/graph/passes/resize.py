"""PyTorch's bilinear Resize for TensorRT 7.0, whose parser has no half-pixel mode."""

import numpy as np
import onnx

from orchestrator.arrays import Array
from orchestrator.graph.builder import GraphBuilder, constant_of, rewrite_nodes
from orchestrator.graph.graph import Graph, Shape
from orchestrator.graph.topology import attributes_of

_HALF_PIXEL = (b"half_pixel", b"pytorch_half_pixel")


def resize_by_matrices(graph: Graph) -> Graph:
    """Interpolate along each axis with a matrix product, which gives the same values."""
    return rewrite_nodes(graph, "Resize", _expand)


def _expand(graph: Graph, builder: GraphBuilder, node: onnx.NodeProto, shape: Shape) -> None:
    attributes = attributes_of(node)
    mode = attributes.get("coordinate_transformation_mode", b"half_pixel")
    # The last input is the sizes, if there are any, and otherwise the scales.
    target = constant_of(graph, [name for name in node.input if name][-1])
    if attributes.get("mode") != b"linear" or mode not in _HALF_PIXEL or target is None:
        return
    sides = np.array([side for side in shape if side])
    if not len(shape) == len(sides) == target.size == 4:
        return
    scales = target if target.dtype.kind == "f" else target / sides
    sizes = np.floor(sides * scales) if target.dtype.kind == "f" else target
    # PyTorch's mode takes the first pixel for a side of one, where the other takes the middle.
    if (sizes[:2] != sides[:2]).any() or (mode == b"pytorch_half_pixel" and 1 in sizes[2:]):
        return
    rows, columns = (_interpolation(sides[i], int(sizes[i]), scales[i]) for i in (2, 3))
    name = node.output[0]
    across = builder.constant(f"{name}.columns", columns.T[None, None])
    wide = builder.node("MatMul", [node.input[0], across], f"{name}.wide")
    builder.node("MatMul", [builder.constant(f"{name}.rows", rows[None, None]), wide], name)


def _interpolation(old: int, new: int, scale: float) -> Array:
    """For each new pixel, the share that each old one has in it."""
    centres = np.clip((np.arange(new) + 0.5) / scale - 0.5, 0, old - 1)
    return np.asarray(np.maximum(0, 1 - np.abs(centres[:, None] - np.arange(old))))
