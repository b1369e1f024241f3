"""An SSD as an ONNX graph: the network, the box decode, and NMS with outputs of a fixed shape."""

from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from orchestrator.arrays import Array
from orchestrator.formats.ssd.detector import Detector
from orchestrator.formats.ssd.frozen_graph import Predictors
from orchestrator.formats.ssd.layers import SsdLayer
from orchestrator.graph.builder import GraphBuilder
from orchestrator.graph.graph import Graph, Weight

OutputForm = Literal["raw", "plugin", "operator"]

_PLUGIN_DOMAIN = "trt.plugins"
_CANDIDATES_PER_CLASS = 512  # What the plugin compares in one pass of its threads.
INPUT = "Input"


class _NmsOutputs(NamedTuple):
    """Float tensors of (1, detections, n), best first. An unused row scores 0."""

    boxes: str
    scores: str
    columns: str
    """The column of `scores` that each detection came from."""


def to_onnx(detector: Detector, name: str, opset: int, form: OutputForm) -> Graph:
    builder = GraphBuilder(name, opset)
    encodings, logits = add_network(builder, detector)
    with builder.in_fp32():
        boxes = _add_boxes(builder, detector, encodings)
        scores = _add_scores(builder, detector, logits)
        if form != "raw" and detector.suppression.clips_first:
            boxes = builder.clip(boxes, 0, 1, "boxes.clipped")
    if form == "raw":
        builder.output(boxes, (1, len(detector.anchors), 4))
        builder.output(scores, (1, len(detector.anchors), detector.classes - 1))
        return builder.finish()

    count = detector.rows
    suppress = _suppress_by_plugin if form == "plugin" else _suppress_by_operator
    _add_rows(builder, suppress(builder, detector, boxes, scores), count)
    graph = builder.finish()
    if form == "plugin":
        graph.proto.opset_import.append(helper.make_opsetid(_PLUGIN_DOMAIN, 1))
        graph.proto.graph.value_info.extend(
            helper.make_tensor_value_info(tensor, *type_and_shape)
            for tensor, type_and_shape in _plugin_outputs(count).items()
        )
    return graph


def _plugin_outputs(count: int) -> dict[str, tuple[int, list[int]]]:
    return {
        "nms.count": (TensorProto.INT32, [1, 1]),
        "nms.boxes": (TensorProto.FLOAT, [1, count, 4]),
        "nms.scores": (TensorProto.FLOAT, [1, count]),
        "nms.columns": (TensorProto.FLOAT, [1, count]),
    }


def _suppress_by_plugin(
    builder: GraphBuilder, detector: Detector, boxes: str, scores: str
) -> _NmsOutputs:
    """EfficientNMS_TRT is newer, but fails on a Nano in 8.0 and gives negative scores in 8.2.1."""
    settings, anchors, count = detector.suppression, len(detector.anchors), detector.rows
    with builder.in_fp32():
        boxes = builder.reshape(boxes, (1, anchors, 1, 4), "nms.candidates")
    _, boxes, scores, columns = builder.node_with_outputs(
        "BatchedNMSDynamic_TRT",
        [boxes, scores],
        list(_plugin_outputs(count)),
        domain=_PLUGIN_DOMAIN,
        plugin_version="1",
        shareLocation=1,
        backgroundLabelId=-1,
        numClasses=detector.classes - 1,
        topK=max(count, min(_CANDIDATES_PER_CLASS, anchors)),
        keepTopK=count,
        scoreThreshold=float(settings.score_threshold),
        iouThreshold=float(settings.iou_threshold),
        isNormalized=1,
        clipBoxes=1,
        # These two are the defaults, but the parser warns of each field that is left out.
        scoreBits=16,
        caffeSemantics=1,
    )
    with builder.in_fp32():
        scores = builder.reshape(scores, (1, count, 1), "kept.scores")
        return _NmsOutputs(boxes, scores, builder.reshape(columns, (1, count, 1), "kept.columns"))


def _suppress_by_operator(
    builder: GraphBuilder, detector: Detector, boxes: str, scores: str
) -> _NmsOutputs:
    settings, anchors, count = detector.suppression, len(detector.anchors), detector.rows

    def integers(name: str, value: int | list[int]) -> str:
        return builder.constant(f"nms.{name}", value, np.int64)

    def gather(source: str, indices: str, name: str, axis: int = 0) -> str:
        return builder.node("Gather", [source, indices], f"nms.{name}", axis=axis)

    with builder.in_fp32():
        by_class = builder.node("Transpose", [scores], "nms.by_class", perm=[0, 2, 1])
        limits = [
            integers("limit", [count]),
            builder.constant("nms.iou", [settings.iou_threshold]),
            builder.constant("nms.threshold", [settings.score_threshold]),
        ]
        # Rows of image, column and anchor. How many there are depends on the image.
        chosen = builder.node("NonMaxSuppression", [boxes, by_class, *limits], "nms.chosen")
        columns = gather(chosen, integers("column_field", 1), "columns", axis=1)
        places = gather(chosen, integers("anchor_field", 2), "anchors", axis=1)
        starts = builder.node("Mul", [columns, integers("anchor_count", [anchors])], "nms.starts")
        cells = builder.node("Add", [starts, places], "nms.cells")
        found = gather(builder.reshape(by_class, (-1,), "nms.flat"), cells, "scores")

        # With `count` rows of zeros added, TopK always has enough, and gives a fixed shape.
        def padded(source: str, zeros: str) -> str:
            return builder.node("Concat", [source, zeros], f"{source}.padded", axis=0)

        found = padded(found, builder.constant("nms.no_scores", np.zeros(count)))
        best, order = builder.node_with_outputs(
            "TopK", [found, limits[0]], ["nms.best", "nms.order"], axis=0
        )
        zeros = integers("no_places", [0] * count)
        places = gather(padded(places, zeros), order, "best_anchors")
        columns = gather(padded(columns, zeros), order, "best_columns")
        columns = builder.node("Cast", [columns], "nms.columns.float", to=TensorProto.FLOAT)
        return _NmsOutputs(
            builder.clip(gather(boxes, places, "boxes", axis=1), 0, 1, "kept.boxes"),
            builder.reshape(best, (1, count, 1), "kept.scores"),
            builder.reshape(columns, (1, count, 1), "kept.columns"),
        )


def _add_rows(builder: GraphBuilder, kept: _NmsOutputs, count: int) -> None:
    """The outputs of NMS_TRT, made with no boolean or integer arithmetic."""
    with builder.in_fp32():
        used = builder.node("Ceil", [builder.clip(kept.scores, 0, 1, "rows.scores")], "rows.used")
        # Class ids are columns + 1. One more is added here and taken off after the unused rows
        # have been zeroed, which leaves those with class -1.
        ids = builder.node("Add", [kept.columns, builder.constant("rows.two", [[[2]]])], "rows.ids")
        images = builder.constant("rows.pictures", np.zeros((1, count, 1)))
        fields = [images, ids, kept.scores, kept.boxes]
        rows = builder.node("Concat", fields, "rows.all", axis=2)
        rows = builder.node("Mul", [rows, used], "rows.zeroed")
        one = builder.constant("rows.one", [[[0, 1, 0, 0, 0, 0, 0]]])
        rows = builder.node("Sub", [rows, one], "rows")
        total = builder.node("ReduceSum", [used], "rows.count")
        for name, source, shape in ("NMS", rows, (1, 1, count, 7)), ("NMS_1", total, (1, 1, 1, 1)):
            builder.output(builder.reshape(source, shape, name), shape)


def add_network(builder: GraphBuilder, detector: Detector) -> tuple[str, str]:
    """Add `box_encodings` (1, anchors, 4) and `class_logits` (1, anchors, classes)."""
    image = builder.input(INPUT, (1, 3, detector.size.height, detector.size.width))
    if correction := detector.input_correction:
        image = _affine(builder, image, *correction, f"{INPUT}.normalised")

    tensors: dict[SsdLayer, str] = {}
    for layer in _needed_layers(detector):
        inputs = [tensors[source] for source in layer.inputs]
        tensors[layer] = _add_layer(builder, layer, inputs) if inputs else image

    def join(heads: Predictors, row: int, name: str) -> str:
        parts = []
        for index, (tensor, grid) in enumerate(zip(heads.maps, detector.maps, strict=True)):
            source = tensors[detector.layers[tensor]]
            cells = builder.node("Transpose", [source], f"{name}.{index}.cells", perm=[0, 2, 3, 1])
            parts.append(builder.reshape(cells, (1, grid.anchor_count, row), f"{name}.{index}"))
        return builder.node("Concat", parts, name, axis=1)

    encodings = join(detector.endpoints.boxes, 4, "box_encodings")
    return encodings, join(detector.endpoints.classes, detector.classes, "class_logits")


def _add_boxes(builder: GraphBuilder, detector: Detector, encodings: str) -> str:
    """Add `boxes` (1, anchors, 4): x1, y1, x2, y2 as fractions of the image, unclipped."""
    corners = detector.anchors[np.newaxis][..., [1, 0, 3, 2]]
    centres, sizes = (corners[..., :2] + corners[..., 2:]) / 2, corners[..., 2:] - corners[..., :2]
    scales = detector.box_scales

    def apply(op: str, source: str, operand: Array, name: str) -> str:
        # Operands have the full shape because TensorRT 5 and 6 broadcast constants poorly.
        constant = builder.constant(f"{name}.operand", np.broadcast_to(operand, sizes.shape))
        return builder.node(op, [source, constant], name)

    y, x, height, width = (builder.slice(encodings, 2, i, i + 1, f"boxes.{i}") for i in range(4))
    moves = builder.node("Concat", [x, y], "boxes.moves", axis=2)
    moves = apply("Mul", moves, sizes / (scales.x, scales.y), "boxes.offsets")
    middles = apply("Add", moves, centres, "boxes.centres")
    growth = builder.node("Concat", [width, height], "boxes.growth", axis=2)
    growth = apply("Mul", growth, 1 / np.array([scales.width, scales.height]), "boxes.exponents")
    halves = apply("Mul", builder.node("Exp", [growth], "boxes.factors"), sizes / 2, "boxes.halves")
    starts = builder.node("Sub", [middles, halves], "boxes.starts")
    ends = builder.node("Add", [middles, halves], "boxes.ends")
    return builder.node("Concat", [starts, ends], "boxes", axis=2)


def _add_scores(builder: GraphBuilder, detector: Detector, logits: str) -> str:
    """Add `scores` (1, anchors, classes - 1): column 0 is class 1, as the background is gone."""
    scoring = detector.scoring
    if scoring.logit_scale != 1:
        factor = builder.constant("scores.factor", [[[1 / scoring.logit_scale]]])
        logits = builder.node("Mul", [logits, factor], "scores.scaled")

    def foreground(source: str, name: str) -> str:
        return builder.slice(source, 2, 1, detector.classes, name)

    if scoring.function == "identity":
        return foreground(logits, "scores")
    if scoring.function == "sigmoid":
        return builder.node("Sigmoid", [foreground(logits, "scores.logits")], "scores")
    if scoring.with_background:
        return foreground(builder.node("Softmax", [logits], "scores.all", axis=2), "scores")
    return builder.node("Softmax", [foreground(logits, "scores.logits")], "scores", axis=2)


def _needed_layers(detector: Detector) -> list[SsdLayer]:
    """The layers in order, without those that were folded into a later one."""
    endpoints = detector.endpoints
    needed = {detector.layers[tensor] for tensor in endpoints.boxes.maps + endpoints.classes.maps}
    ordered = list(dict.fromkeys(detector.layers.values()))
    for layer in reversed(ordered):
        if layer in needed:
            needed.update(layer.inputs)
    return [layer for layer in ordered if layer in needed]


def _add_layer(builder: GraphBuilder, layer: SsdLayer, inputs: list[str]) -> str:
    name = layer.name
    if layer.affine:
        scale, shift = layer.affine
        if layer.kernel is None:
            return _affine(builder, inputs[0], scale, shift, name)
        kernel = Weight(layer.kernel.shape, partial(_scaled, layer.kernel, scale))
        bias = builder.constant(f"{name}.bias", shift)
        inputs = [*inputs, builder.weight(f"{name}.weight", kernel), bias]
    if layer.op == "Relu6":
        return builder.clip(inputs[0], 0, 6, name)
    if layer.op == "Pad" and builder.opset >= 11:
        pads = builder.constant(f"{name}.pads", layer.attributes["pads"], np.int64)
        return builder.node("Pad", [*inputs, pads], name)
    return builder.node(layer.op, inputs, name, **layer.attributes)


def _scaled(kernel: Array, scale: Array) -> Array:
    return np.asarray(kernel * scale.reshape(-1, 1, 1, 1), np.float32)


def _affine(builder: GraphBuilder, source: str, scale: Array, shift: Array, name: str) -> str:
    factors = builder.constant(f"{name}.scale", scale.reshape(1, -1, 1, 1))
    offsets = builder.constant(f"{name}.shift", shift.reshape(1, -1, 1, 1))
    scaled = builder.node("Mul", [source, factors], f"{name}.scaled")
    return builder.node("Add", [scaled, offsets], name)
