"""Reading an SSD's settings from the Preprocessor and Postprocessor of its graph.

Exporters and optimisers arrange the Postprocessor's arithmetic in many ways, so no pattern is
matched: it is run on made-up predictions, and the settings are worked out from the results.
"""

from collections.abc import Mapping
from dataclasses import astuple, dataclass

import numpy as np

from orchestrator.arrays import Array
from orchestrator.formats.ssd.evaluator import Evaluator
from orchestrator.formats.ssd.frozen_graph import Endpoints, FrozenGraph, Node
from orchestrator.formats.ssd.layers import ARITHMETIC, SsdLayer, affine_of
from orchestrator.formats.ssd.pipeline_config import BoxScales, NmsSettings, Scoring, rounded
from orchestrator.options import MAX_SIDE, Size

POSTPROCESSOR = "Postprocessor"


@dataclass(frozen=True)
class Preprocessor:
    """What the graph does to an image: it resizes it, then scales and shifts it."""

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
        return Preprocessor(_input_size(graph, resizing), *pixels[image].affine or unchanged)


def _input_size(graph: FrozenGraph, resizing: list[Node]) -> Size | None:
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


def read_box_coding(
    graph: FrozenGraph, endpoints: Endpoints, tensors: Mapping[str, Array]
) -> tuple[Array, BoxScales] | None:
    """Anchors (ymin, xmin, ymax, xmax) and scales. `tensors` gives the network's shapes."""
    stacks = [node for node in graph.in_scope(f"{POSTPROCESSOR}/Decode") if node.op == "Pack"]
    if not stacks:
        return None
    shape = tensors[endpoints.boxes.joined].shape

    def decode(offsets: Array) -> tuple[Array, Array]:
        feeds = {**tensors, endpoints.boxes.joined: offsets.reshape(shape)}
        corners = Evaluator(graph, feeds)(stacks[-1].name).T.reshape(offsets.shape)
        return (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]

    with graph.reading(stacks[-1]), np.errstate(all="raise"):
        zeros = np.zeros(shape).reshape(-1, 4)
        centres, sizes = decode(zeros)

        def response(offsets: Array) -> Array:
            moved, resized = decode(offsets)
            return np.hstack([(moved - centres) / sizes, np.log(resized / sizes)])

        scales = BoxScales(*map(rounded, 1 / np.median(response(zeros + 0.5) * 2, axis=0)))
        trial = np.sin(np.arange(zeros.size)).reshape(-1, 4)
        if not np.allclose(response(trial), trial / astuple(scales), rtol=1e-3, atol=1e-4):
            raise ValueError("its boxes are not those of a faster_rcnn_box_coder")
        return np.hstack([centres - sizes / 2, centres + sizes / 2]), scales


def read_scoring(graph: FrozenGraph, endpoints: Endpoints, logits: Array) -> Scoring | None:
    nodes = [node for node in graph.in_scope(POSTPROCESSOR) if node.name.count("/") == 1]
    converters = [node for node in nodes if node.op in ("Sigmoid", "Softmax")] or [
        node for node in nodes if node.name.endswith("/convert_scores")
    ]
    if not converters:
        return None
    converter = converters[0]
    run = Evaluator(graph, {endpoints.classes.joined: np.ones_like(logits)})
    with graph.reading(converter):
        slice_starts = (run(node.inputs[1]).tolist() for node in nodes if node.op == "Slice")
        if [0, 0, 1] not in slice_starts:
            raise ValueError("only a model with a background class is supported")
        seen = run(converter.inputs[0])
        logit_scale = rounded(1 / seen.item(0))
        if converter.op == "Softmax":
            return Scoring("softmax", logit_scale, seen.shape[-1] == logits.shape[-1])
        return Scoring("sigmoid" if converter.op == "Sigmoid" else "identity", logit_scale)


def read_suppression(graph: FrozenGraph, classes: int) -> NmsSettings | None:
    nodes = graph.in_scope(POSTPROCESSOR)
    suppressions = [node for node in nodes if "NonMaxSuppression" in node.op]
    if not suppressions:
        return None
    first, run = suppressions[0], Evaluator(graph)

    def constant_operand(node: Node) -> float:
        """The constant of a comparison. Inside a loop, it may come through an Enter."""
        for tensor in node.inputs:
            source = graph.upstream([tensor], lambda node: node.op not in ("Enter", "Identity"))[0]
            if source.op == "Const":
                return float(run(tensor).item())
        raise ValueError(f"{node.name!r} has no constant limit")

    with graph.reading(first):
        if first.op == "CombinedNonMaxSuppression":
            total, iou, threshold = (run(tensor).item() for tensor in first.inputs[3:])
            return NmsSettings(
                max(rounded(threshold), 0), rounded(iou), int(total), clips_first=False
            )

        if len(suppressions) != classes - 1:
            raise ValueError("only NMS within each class is supported")
        settings = [run(tensor).item() for tensor in first.inputs[3:]]
        iou, *rest = settings or [first.attribute("iou_threshold").f]
        if any(rest[1:]):
            raise ValueError("soft NMS is not supported")
        before = graph.upstream(first.inputs[:2])
        filters = [n for n in before if n.op == "Greater" and "/FilterGreaterThan" in n.name]
        threshold = max([0, *rest[:1], *map(constant_operand, filters)])

        # The merged classes are cut to `range(minimum(total, found))`.
        per_class = {node.inputs[2] for node in suppressions}
        ends = [graph.producer(node.inputs[1]) for node in nodes if node.op == "Range"]
        totals = [node for node in ends if node.op == "Minimum" and node.name not in per_class]
        if not totals:
            return None
        clips_first = any("/ClipToWindow" in node.name for node in before)
        return NmsSettings(
            rounded(threshold), rounded(iou), int(constant_operand(totals[0])), clips_first
        )


def read_input_order(graph: FrozenGraph, endpoints: Endpoints) -> tuple[int, ...]:
    """Where boxes, scores and anchors come among the inputs of the Postprocessor, as one node."""
    roles = {endpoints.boxes.joined: "boxes", endpoints.classes.joined: "scores"}
    met = []
    for node in graph.in_scope(POSTPROCESSOR):
        for tensor in node.inputs:
            if not tensor.startswith((POSTPROCESSOR, "Preprocessor")):
                source = graph.upstream([tensor], lambda node: node.op != "Squeeze")[0]
                met.append(roles.get(source.name, "anchors"))
    wanted = ["boxes", "scores", "anchors"]
    return tuple(map(list(dict.fromkeys(met + wanted)).index, wanted))
