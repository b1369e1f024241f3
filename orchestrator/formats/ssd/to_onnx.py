"""An SSD as an ONNX graph: the network, the box decode, and NMS with outputs of a fixed shape."""

from functools import partial

import numpy as np

from orchestrator.arrays import Array
from orchestrator.formats.nms import Nms, OutputForm, add_nms
from orchestrator.formats.ssd.detector import Detector
from orchestrator.formats.ssd.frozen_graph import Predictors
from orchestrator.formats.ssd.layers import SsdLayer
from orchestrator.graph.builder import GraphBuilder
from orchestrator.graph.graph import Graph, Weight

INPUT = "Input"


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

    settings = detector.suppression
    nms = Nms(
        anchors=len(detector.anchors),
        columns=detector.classes - 1,
        rows=detector.rows,
        score_threshold=settings.score_threshold,
        iou_threshold=settings.iou_threshold,
    )
    add_nms(builder, nms, form, boxes, scores, ("NMS", "NMS_1"))
    return builder.finish()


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
