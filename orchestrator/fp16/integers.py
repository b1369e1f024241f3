"""Finding the layers that carry integers, such as indices, in floats."""

from collections.abc import Mapping

from onnx import NodeProto, TensorProto

from orchestrator.graph.topology import Topology, attributes_of

LARGEST_EXACT = 2048
"""FP16 has every integer up to this, and then only some."""

_WIDE_INTEGERS = (TensorProto.INT32, TensorProto.INT64, TensorProto.UINT32, TensorProto.UINT64)
_ARITHMETIC_OPS = frozenset(
    {"Abs", "Add", "Ceil", "Clip", "Div", "Floor", "Max", "Min", "Mod", "Mul", "Neg", "Round"}
    | {"Sub", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
)
_COPYING_OPS = frozenset(
    {"Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad"}
    | {"Reshape", "ScatterND", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
    | {"Where"}
)


def layers_carrying_integers(topology: Topology, largest: Mapping[str, float]) -> list[NodeProto]:
    """`largest` has the measured magnitude of each tensor."""
    return [*_after_casts_to_float(topology), *_before_casts_to_integer(topology, largest)]


def _after_casts_to_float(topology: Topology) -> list[NodeProto]:
    """Whatever their measured size: one input says little about where an ArgMax can point."""
    layers, carriers, types = [], set[str](), topology.types
    for node in topology.nodes:
        floats = {name for name in topology.sources(node) if types.get(name) == TensorProto.FLOAT}
        if node.op_type == "Cast":
            is_source = topology.sources(node) and types.get(node.input[0]) in _WIDE_INTEGERS
            if is_source and attributes_of(node)["to"] == TensorProto.FLOAT:
                layers.append(node)
                carriers.update(node.output)
        elif node.op_type in _ARITHMETIC_OPS | _COPYING_OPS and floats & carriers:
            layers.append(node)
            if node.op_type in _COPYING_OPS or floats <= carriers:
                carriers.update(node.output)
    return layers


def _before_casts_to_integer(topology: Topology, largest: Mapping[str, float]) -> list[NodeProto]:
    layers, carriers = [], set[str]()
    for node in reversed(topology.nodes):
        if node.op_type == "Cast" and attributes_of(node)["to"] in _WIDE_INTEGERS:
            carriers.update(n for n in topology.sources(node) if largest.get(n, 0) > LARGEST_EXACT)
        elif node.op_type in _ARITHMETIC_OPS | _COPYING_OPS and carriers.intersection(node.output):
            layers.append(node)
            carriers.update(n for n in topology.sources(node) if n in largest)
    return layers
