"""Which of a graph's outputs describe the same selected rows."""

from onnx import NodeProto

from orchestrator.graph.graph import Graph

_SELECTING_OPS = ("TopK", "NonMaxSuppression")


def row_groups(graph: Graph) -> list[list[str]]:
    """The outputs that come after a TopK or NMS, grouped where they come after the same one."""
    origins: dict[str, set[int]] = {}
    for number, node in enumerate(graph.proto.graph.node):
        found = {origin for name in node.input for origin in origins.get(name, ())}
        if found := found | ({number} if _selects(node) else set()):
            origins.update((name, found) for name in node.output if name)
    groups: list[tuple[set[int], list[str]]] = []
    for name in (spec.name for spec in graph.outputs if spec.name in origins):
        related = [group for group in groups if group[0] & origins[name]]
        groups = [group for group in groups if group not in related]
        shared = origins[name].union(*(nodes for nodes, _ in related))
        groups.append((shared, [*(each for _, names in related for each in names), name]))
    return [names for _, names in groups]


def _selects(node: NodeProto) -> bool:
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return node.op_type in _SELECTING_OPS or any(map(_selects, inner))
