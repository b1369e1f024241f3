"""Predicting DLA placement without a board."""

from collections import defaultdict

from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.dla.placement import Placement, placement_of
from orchestrator.dla.rules import Chip, fallback_reason
from orchestrator.graph.graph import Graph
from orchestrator.graph.topology import Topology, label_of


def predict_placement(graph: Graph, chip: Chip, tensorrt: TensorRTCapabilities) -> Placement:
    """Apply the documented rules. The DLA's compiler also refuses layers for lack of memory."""
    topology = Topology(graph)
    kinds, reasons = {}, {}
    # DLA layers can share a subgraph if no path between them goes through the GPU, so they are
    # grouped by how often the data has come back from there.
    returns = {spec.name: 0 for spec in graph.inputs}
    groups: dict[int, list[str]] = defaultdict(list)
    on_dla: set[str] = set()
    for node in topology.nodes:
        if not topology.activations.intersection(node.output):
            continue
        name, reason = label_of(node), fallback_reason(node, topology, chip, tensorrt)
        kinds[name] = node.op_type
        count = max(returns[s] + (bool(reason) and s in on_dla) for s in topology.sources(node))
        returns |= dict.fromkeys(node.output, count)
        if reason:
            reasons[name] = reason
        else:
            groups[count].append(name)
            on_dla.update(node.output)
    limit = 16 if tensorrt.at_least(8) else 8
    largest = sorted(groups, key=lambda count: -len(groups[count]))
    for count in largest[limit:]:
        reasons |= dict.fromkeys(groups.pop(count), f"a DLA core holds only {limit} subgraphs")
    spans = ["...".join(dict.fromkeys([names[0], names[-1]])) for names in groups.values()]
    return placement_of("prediction", spans, kinds, reasons)
