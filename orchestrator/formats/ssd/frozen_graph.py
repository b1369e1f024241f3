"""Reading a frozen TensorFlow graph without TensorFlow, and finding the network inside it."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from orchestrator.errors import InputError
from orchestrator.formats.protobuf import message_class
from orchestrator.text import require_file

# The few fields of GraphDef that a detector needs. Protobuf skips the others.
_MESSAGES = {
    "GraphDef": {"node": (1, "[NodeDef]")},
    "NodeDef": {
        "name": (1, "string"),
        "op": (2, "string"),
        "input": (3, "[string]"),
        "attr": (5, "[Entry]"),
    },
    "Entry": {"key": (1, "string"), "value": (2, "Value")},
    "Value": {
        "list": (1, "List"),
        "s": (2, "bytes"),
        "i": (3, "int64"),
        "f": (4, "float"),
        "b": (5, "bool"),
        "type": (6, "int32"),
        "shape": (7, "Shape"),
        "tensor": (8, "Tensor"),
    },
    "List": {"i": (3, "[int64]")},
    "Shape": {"dim": (2, "[Dim]")},
    "Dim": {"size": (1, "int64")},
    "Tensor": {
        "dtype": (1, "int32"),
        "tensor_shape": (2, "Shape"),
        "tensor_content": (4, "bytes"),
        "float_val": (5, "[float]"),
        "double_val": (6, "[double]"),
        "int_val": (7, "[int32]"),
        "int64_val": (10, "[int64]"),
    },
}

GraphDef = message_class(_MESSAGES, "GraphDef")
Value = message_class(_MESSAGES, "Value")

MAX_GRAPH_BYTES = 1 << 30
MAX_NODES = 250_000  # The exporter writes about 70 nodes for each class.
EXPORT_AGAIN = (
    "Use the frozen_inference_graph.pb that export_inference_graph.py, of the TensorFlow 1 "
    "Object Detection API, writes for an SSD."
)
_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    inputs: tuple[str, ...]
    """Tensors: `node` for a node's first output, else `node:1`. Control edges are left out."""
    entries: Any

    def attribute(self, key: str, default: Any = None) -> Any:
        """The attribute as a protobuf value; an absent one is `default`, or reads as zero."""
        found = (entry.value for entry in self.entries if entry.key == key)
        return next(found, default or Value())


@dataclass(frozen=True)
class FrozenGraph:
    path: Path
    nodes: dict[str, Node]
    """In the file's order."""

    def producer(self, tensor: str) -> Node:
        if (node := self.nodes.get(tensor.partition(":")[0])) is None:
            raise self.error(f"it uses the tensor {tensor!r}, which no node makes")
        return node

    def in_scope(self, scope: str) -> list[Node]:
        return [node for node in self.nodes.values() if node.name.startswith(scope + "/")]

    def upstream(
        self, tensors: Iterable[str], stop: Callable[[Node], bool] = lambda _: False
    ) -> list[Node]:
        """The nodes that `tensors` depend on, back as far as those that `stop` accepts.

        Each comes after its inputs, unless they form a loop.
        """
        ordered: list[Node] = []
        seen: set[str] = set()
        pending = [(self.producer(tensor), False) for tensor in reversed(list(tensors))]
        while pending:
            node, is_expanded = pending.pop()
            if is_expanded:
                ordered.append(node)
            elif node.name not in seen:
                seen.add(node.name)
                pending.append((node, True))
                if not stop(node):
                    pending.extend((self.producer(name), False) for name in reversed(node.inputs))
        return ordered

    def error(self, problem: str, remedy: str = EXPORT_AGAIN) -> InputError:
        return InputError(f"{self.path}: {problem}.", remedy)

    @contextmanager
    def reading(self, node: Node) -> Iterator[None]:
        """Turn an error from bad inputs or attributes into an `InputError` that names `node`."""
        try:
            yield
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise self.error(f"cannot read the {node.op} node {node.name!r}: {error}") from error


def read_graph(path: Path) -> FrozenGraph:
    if (size := require_file(path)) > MAX_GRAPH_BYTES:
        raise InputError(
            f"{path} has {size:,} bytes; the limit for a frozen graph is {MAX_GRAPH_BYTES:,}.",
            "Check that it is the file you meant.",
        )
    try:
        definitions = GraphDef.FromString(path.read_bytes()).node
    except DecodeError as error:
        raise InputError(f"{path} is cut short, or is not a frozen graph.", EXPORT_AGAIN) from error
    if not definitions:
        raise InputError(f"{path} holds no nodes: it is empty, or a SavedModel.", EXPORT_AGAIN)
    if len(definitions) > MAX_NODES:
        raise InputError(
            f"{path} has {len(definitions):,} nodes; the limit is {MAX_NODES:,}.", EXPORT_AGAIN
        )
    return FrozenGraph(path, {node.name: node for node in map(_node, definitions)})


def _node(definition: Any) -> Node:
    inputs = (name.removesuffix(":0") for name in definition.input if not name.startswith("^"))
    return Node(definition.name, definition.op, tuple(inputs), definition.attr)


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
class Endpoints:
    """Where the network starts and ends, between the exporter's pre- and postprocessing."""

    image: str
    """The resized and normalised image that the first layer reads."""
    boxes: Predictors
    classes: Predictors


def find_endpoints(graph: FrozenGraph) -> Endpoints:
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
    return Endpoints(images[0], boxes[0], classes[0])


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
