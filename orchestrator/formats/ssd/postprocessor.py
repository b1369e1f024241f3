"""Reading the graph's Postprocessor.

Exporters and optimisers arrange its arithmetic in many ways, so it is measured and not matched:
it is run on made-up predictions, and the settings follow from what comes out.
"""

from collections.abc import Mapping
from dataclasses import astuple

import numpy as np

from orchestrator.formats.ssd.evaluator import Array, Evaluator
from orchestrator.formats.ssd.frozen_graph import FrozenGraph, Node
from orchestrator.formats.ssd.outline import Outline
from orchestrator.formats.ssd.postprocessing import BoxScales, Scoring, Suppression, tidy

SCOPE = "Postprocessor"


def read_box_coding(
    graph: FrozenGraph, outline: Outline, tensors: Mapping[str, Array]
) -> tuple[Array, BoxScales] | None:
    """Anchors (ymin, xmin, ymax, xmax) and scales. `tensors` gives the network's shapes."""
    stacks = [node for node in graph.in_scope(f"{SCOPE}/Decode") if node.op == "Pack"]
    if not stacks:
        return None
    shape = tensors[outline.boxes.joined].shape

    def decode(offsets: Array) -> tuple[Array, Array]:
        feeds = {**tensors, outline.boxes.joined: offsets.reshape(shape)}
        corners = Evaluator(graph, feeds)(stacks[-1].name).T.reshape(offsets.shape)
        return (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]

    with graph.reading(stacks[-1]), np.errstate(all="raise"):
        zeros = np.zeros(shape).reshape(-1, 4)
        centres, sizes = decode(zeros)

        def response(offsets: Array) -> Array:
            moved, resized = decode(offsets)
            return np.hstack([(moved - centres) / sizes, np.log(resized / sizes)])

        scales = BoxScales(*map(tidy, 1 / np.median(response(zeros + 0.5) * 2, axis=0)))
        trial = np.sin(np.arange(zeros.size)).reshape(-1, 4)
        if not np.allclose(response(trial), trial / astuple(scales), rtol=1e-3, atol=1e-4):
            raise ValueError("its boxes are not those of a faster_rcnn_box_coder")
        return np.hstack([centres - sizes / 2, centres + sizes / 2]), scales


def read_scoring(graph: FrozenGraph, outline: Outline, logits: Array) -> Scoring | None:
    nodes = [node for node in graph.in_scope(SCOPE) if node.name.count("/") == 1]
    converters = [node for node in nodes if node.op in ("Sigmoid", "Softmax")] or [
        node for node in nodes if node.name.endswith("/convert_scores")
    ]
    if not converters:
        return None
    converter = converters[0]
    run = Evaluator(graph, {outline.classes.joined: np.ones_like(logits)})
    with graph.reading(converter):
        if not any(node.op == "Slice" and _drops_background(node, run) for node in nodes):
            raise ValueError("only a model with a background class is supported")
        seen = run(converter.inputs[0])
        logit_scale = tidy(1 / seen.item(0))
        if converter.op == "Softmax":
            return Scoring("softmax", logit_scale, seen.shape[-1] == logits.shape[-1])
        return Scoring("sigmoid" if converter.op == "Sigmoid" else "identity", logit_scale)


def _drops_background(slicing: Node, run: Evaluator) -> bool:
    return bool(run(slicing.inputs[1]).tolist() == [0, 0, 1])


def read_suppression(graph: FrozenGraph, classes: int) -> Suppression | None:
    nodes = graph.in_scope(SCOPE)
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
            return Suppression(max(tidy(threshold), 0), tidy(iou), int(total), clips_first=False)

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
        return Suppression(
            tidy(threshold), tidy(iou), int(constant_operand(totals[0])), clips_first
        )


def read_input_order(graph: FrozenGraph, outline: Outline) -> tuple[int, ...]:
    """Where boxes, scores and anchors come among the inputs of the Postprocessor, as one node."""
    roles = {outline.boxes.joined: "boxes", outline.classes.joined: "scores"}
    met = []
    for node in graph.in_scope(SCOPE):
        for tensor in node.inputs:
            if not tensor.startswith((SCOPE, "Preprocessor")):
                source = graph.upstream([tensor], lambda node: node.op != "Squeeze")[0]
                met.append(roles.get(source.name, "anchors"))
    wanted = ["boxes", "scores", "anchors"]
    return tuple(map(list(dict.fromkeys(met + wanted)).index, wanted))
