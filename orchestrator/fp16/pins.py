"""Choosing the layers to pin in FP32, each for a reason."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from onnx import NodeProto, TensorProto

from orchestrator.fp16.integers import layers_carrying_integers
from orchestrator.fp16.normalisations import normalisation_layers
from orchestrator.fp16.ranges import Ranges, layers_with_extreme_constants, overflowing_layers
from orchestrator.graph.graph import Graph
from orchestrator.graph.topology import QDQ_OPS, Topology, label_of


@dataclass(frozen=True)
class PinnedGraph:
    graph: Graph
    layers: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The names of the pinned layers, by reason."""


def pin_layers(topology: Topology, ranges: Ranges, asked: Sequence[NodeProto] = ()) -> PinnedGraph:
    """Add to the graph's `fp32_tensors`. A layer is listed once, and a box decode is not listed."""
    already = topology.graph.fp32_tensors

    def new(nodes: Sequence[NodeProto]) -> list[NodeProto]:
        return [node for node in nodes if already.isdisjoint(node.output)]

    by_reason = {
        "normalisation": normalisation_layers(topology),
        "large values": new(overflowing_layers(topology, ranges)),
        "extreme constants": new(layers_with_extreme_constants(topology)),
        "integers in floats": new(layers_carrying_integers(topology, ranges.largest)),
        "--keep-fp32": asked,
    }
    # Reversed, so that the first reason wins.
    reasons = {n.output[0]: reason for reason, nodes in reversed(by_reason.items()) for n in nodes}
    tensors = set(already)
    layers: dict[str, list[str]] = {reason: [] for reason in by_reason}
    for node in topology.nodes:
        if node.output[0] in reasons and _can_be_pinned(node, topology):
            tensors.update(filter(None, node.output))
            layers[reasons[node.output[0]]].append(label_of(node))
    return PinnedGraph(
        replace(topology.graph, fp32_tensors=frozenset(tensors)),
        {reason: tuple(labels) for reason, labels in layers.items() if labels},
    )


def _can_be_pinned(node: NodeProto, topology: Topology) -> bool:
    """Not one that only handles integers, nor one that the file itself has in FP16 or INT8."""
    types = {topology.types.get(name) for name in (*node.input, *node.output) if name}
    return node.op_type not in QDQ_OPS and not types.isdisjoint({TensorProto.FLOAT, None})
