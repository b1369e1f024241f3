"""Finding the network between the exporter's preprocessing and its postprocessing."""

import re
from dataclasses import dataclass

from orchestrator.formats.ssd.frozen_graph import FrozenGraph, Node

_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")


@dataclass(frozen=True)
class Predictors:
    """One kind of prediction, boxes or classes, made on each feature map."""

    joined: str
    """The tensor with a row for each anchor."""
    reshapes: tuple[Node, ...]
    """The nodes that turn each map into rows."""

    @property
    def maps(self) -> list[str]:
        return [reshape.inputs[0] for reshape in self.reshapes]


@dataclass(frozen=True)
class Outline:
    image: str
    """The resized and normalised image that the first layer reads."""
    boxes: Predictors
    classes: Predictors


def find_outline(graph: FrozenGraph) -> Outline:
    # The exporter names the two joins in no fixed order.
    joins = [node for node in graph.nodes.values() if re.fullmatch(r"concat(_\d)?", node.name)]
    found = [heads for join in joins if (heads := _heads_of(graph, join))]
    classes = [heads for heads in found if _predicts_classes(graph, heads)]
    boxes = [heads for heads in found if heads not in classes]
    if len(boxes) != 1 or len(classes) != 1:
        raise graph.error("it is not an SSD: it has no joined box and class predictions")

    def is_preprocessing(node: Node) -> bool:
        return node.name.startswith("Preprocessor/") and node.op != "Const"

    network = graph.upstream(boxes[0].maps + classes[0].maps, is_preprocessing)
    images = [node.name for node in network if is_preprocessing(node)]
    if len(images) != 1:
        raise graph.error("its network does not start at one picture from a Preprocessor")
    return Outline(images[0], boxes[0], classes[0])


def _heads_of(graph: FrozenGraph, join: Node) -> Predictors | None:
    # TensorFlow writes the join of a single map as an Identity.
    parts = join.inputs[:-1] if join.op == "ConcatV2" else join.inputs
    reshapes = tuple(
        graph.upstream([part], lambda node: node.op not in ("Identity", "Squeeze"))[0]
        for part in parts
    )
    if reshapes and all(node.op == "Reshape" and node.inputs for node in reshapes):
        return Predictors(join.name, reshapes)
    return None


def _predicts_classes(graph: FrozenGraph, heads: Predictors) -> bool:
    last_layer = graph.upstream(heads.maps[:1], lambda node: node.op in _CONVOLUTIONS)
    return any("ClassPredictor" in node.name for node in last_layer)
