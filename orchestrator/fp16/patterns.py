"""`--keep-fp32`: from patterns to layers, and from layers to flags that can be pasted."""

import shlex
from collections.abc import Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from onnx import NodeProto

from orchestrator.errors import InputError
from orchestrator.graph.topology import Topology, label_of
from orchestrator.text import first_few

MAX_FLAGS = 8


def matching_layers(patterns: Sequence[str], built: Topology, source: Topology) -> list[NodeProto]:
    """The layers of `built` that the patterns name, there or in the graph that it was made from."""
    nodes = [*source.nodes, *built.nodes]
    pending = [
        name for pattern in patterns for node in _matches(pattern, nodes) for name in node.output
    ]
    found: dict[str, NodeProto] = {}
    while pending:
        name = pending.pop()
        if name and name not in found and (node := built.producers.get(name)):
            found[name] = node
            # A node that was written out for an older parser has become several.
            pending += [each for each in node.input if each not in source.producers]
    return list(found.values())


def flags_for(labels: Sequence[str]) -> str:
    """Flags that pin these layers. Many are shortened to their scopes, such as `/model.9/*`."""
    if len(labels) > MAX_FLAGS:
        scopes = (label.rpartition("/")[0] for label in labels)
        labels = [f"{s}/*" if s else label for s, label in zip(scopes, labels, strict=True)]
    return shlex.join(word for label in dict.fromkeys(labels) for word in ("--keep-fp32", label))


def _matches(pattern: str, nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Names hold brackets and even stars, so the most literal reading that matches is taken."""
    if exact := [node for node in nodes if pattern in (node.op_type, *_names(node))]:
        return exact
    for glob in (pattern.replace("[", "[[]"), pattern):
        if found := [n for n in nodes if any(fnmatchcase(name, glob) for name in _names(n))]:
            return found
    names = sorted({name for node in nodes for name in (node.op_type, *_names(node))})
    bare = pattern.strip("*")
    near = [name for name in names if bare and bare.lower() in name.lower()]
    if near := near[:3] or get_close_matches(bare, names):
        remedy = f"Did you mean {' or '.join(map(shlex.quote, near))}?"
    else:
        remedy = f"Its layers are {first_few(list(dict.fromkeys(map(label_of, nodes))))}."
    raise InputError(f"--keep-fp32 {shlex.quote(pattern)} matches no layer of the model.", remedy)


def _names(node: NodeProto) -> list[str]:
    return list(filter(None, (node.name, *node.output)))
