"""Finding the layers that compute a normalisation's statistics, whose squares overflow FP16."""

from onnx import NodeProto

from orchestrator.graph.topology import Topology

_NORMALISING_OPS = frozenset(
    {"GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization"}
    | {"MeanVarianceNormalization", "RMSNormalization"}
)
_SQUARING_REDUCTIONS = frozenset({"ReduceL2", "ReduceSumSquare"})
_REDUCTIONS = _SQUARING_REDUCTIONS | {"GlobalAveragePool", "ReduceMean", "ReduceSum"}
_STEPS = frozenset(
    {"Abs", "Add", "Cast", "Clip", "Div", "Expand", "Identity", "Max", "Mul", "Pow", "Reciprocal"}
    | {"Relu", "Reshape", "Sqrt", "Squeeze", "Sub", "Tile", "Unsqueeze"}
)
"""What exporters put between a reduction and the division by it."""


def normalisation_layers(topology: Topology) -> list[NodeProto]:
    """The operators, and where one is written out, all from its mean to its division."""
    layers = [node for node in topology.nodes if node.op_type in _NORMALISING_OPS]
    statistics: set[str] = set()  # Reductions, and whatever is computed from those alone.
    spreads: set[str] = set()  # The statistics that come from a sum of squares.
    divisions = []
    for node in topology.nodes:
        sources = set(topology.sources(node))
        if node.op_type in _REDUCTIONS and sources:
            statistics.update(node.output)
            if node.op_type in _SQUARING_REDUCTIONS or _squaring(node.input[0], topology):
                spreads.update(node.output)
        elif node.op_type in ("Div", "Mul") and sources & spreads and sources - spreads:
            divisions.append(node)
        elif node.op_type in _STEPS and sources and sources <= statistics:
            statistics.update(node.output)
            if sources & spreads:
                spreads.update(node.output)
    return layers + _with_their_statistics(divisions, statistics, spreads, topology)


def _with_their_statistics(
    divisions: list[NodeProto], statistics: set[str], spreads: set[str], topology: Topology
) -> list[NodeProto]:
    found: dict[str, NodeProto] = {}
    pending = list(divisions)
    while pending:
        node = pending.pop()
        if node.output[0] in found:
            continue
        found[node.output[0]] = node
        for name in topology.sources(node):
            if not (producer := topology.producers.get(name)):
                continue
            if node.op_type in _REDUCTIONS:
                belongs = node.output[0] in spreads and _squaring(name, topology)
            else:
                is_centring = producer.op_type == "Sub" and producer.input[1] in statistics
                belongs = is_centring or name in statistics
            if belongs:
                pending.append(producer)
    return list(found.values())


def _squaring(name: str, topology: Topology) -> bool:
    """Whether the tensor is the square of another."""
    if not (node := topology.producers.get(name)):
        return False
    if node.op_type == "Pow":
        exponent = topology.constants.get(node.input[1])
        return exponent is not None and bool((exponent.read() == 2).all())
    return node.op_type == "Mul" and node.input[0] == node.input[1]
