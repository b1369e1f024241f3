"""What the graph's Preprocessor does to an image: one size, then a scale and a shift."""

from dataclasses import dataclass

import numpy as np

from orchestrator.formats.ssd.evaluator import Array, Evaluator
from orchestrator.formats.ssd.frozen_graph import FrozenGraph, Node
from orchestrator.formats.ssd.layers import ARITHMETIC, SsdLayer, affine_of
from orchestrator.options import MAX_SIDE, Size


@dataclass(frozen=True)
class Preprocessor:
    size: Size | None
    """None if the graph takes any size, and does not resize."""
    scale: Array
    shift: Array
    """The network reads `pixel * scale + shift`, for red, green and blue."""


def read_preprocessor(graph: FrozenGraph, image: str) -> Preprocessor:
    def ends_arithmetic(node: Node) -> bool:
        return node.op not in (*ARITHMETIC, "Identity")

    steps = graph.upstream([image], ends_arithmetic)
    sources = [node for node in steps if ends_arithmetic(node) and node.op != "Const"]
    resizing = graph.upstream(node.name for node in sources)
    if len(sources) != 1 or any(node.op in ("Mul", "RealDiv", "Sub") for node in resizing):
        raise graph.error(
            "its Preprocessor does more than resize to one size and normalise",
            "Export the model with a fixed_shape_resizer.",
        )

    constant = Evaluator(graph)
    unchanged = (np.ones(3), np.zeros(3))
    pixels = {sources[0].name: SsdLayer("", "Affine", (3, 1, 1), affine=unchanged)}
    for node in steps:
        if node.name not in pixels and any(tensor in pixels for tensor in node.inputs):
            with graph.reading(node), np.errstate(all="raise"):
                if node.op == "Identity":
                    pixels[node.name] = pixels[node.inputs[0]]
                else:
                    inputs = (pixels.get(tensor) or constant(tensor) for tensor in node.inputs)
                    pixels[node.name] = affine_of(node, *inputs)
    with graph.reading(graph.producer(image)):
        return Preprocessor(_size(graph, resizing), *pixels[image].affine or unchanged)


def _size(graph: FrozenGraph, resizing: list[Node]) -> Size | None:
    resizes = [node for node in resizing if node.op.startswith("Resize")]
    for node in resizes or [node for node in resizing if node.op == "Placeholder"]:
        with graph.reading(node):
            if resizes:
                sides = Evaluator(graph)(node.inputs[1]).tolist()
            else:
                sides = [dim.size for dim in node.attribute("shape").shape.dim][1:3]
                if min(sides, default=-1) < 0:
                    continue
            height, width = map(int, sides)
            if not 0 < min(height, width) <= max(height, width) <= MAX_SIDE:
                raise ValueError(f"each side of the picture must be from 1 to {MAX_SIDE}")
            return Size(width, height)
    return None
