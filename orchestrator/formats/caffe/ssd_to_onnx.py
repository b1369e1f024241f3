"""Caffe-SSD's priors as constants, and its DetectionOutput as a box decode followed by NMS."""

import math
from typing import Any

import numpy as np

from orchestrator.arrays import Array
from orchestrator.formats.caffe.network import CaffeLayer, CaffeNetwork
from orchestrator.formats.nms import Nms, OutputForm, add_nms
from orchestrator.graph.builder import GraphBuilder


def priors_of(layer: CaffeLayer) -> Array:
    """A PriorBox's top as (2, priors, 4): the corners as fractions of the image, then variances."""
    parameters = layer.parameters
    sizes = []
    for index, side in enumerate(parameters["min_size"]):
        square, *others = ((side * r**0.5, side / r**0.5) for r in parameters["aspect_ratio"])
        larger = [(math.sqrt(side * most),) * 2 for most in parameters["max_size"][index:][:1]]
        sizes += [square, *larger, *others]
    rows, columns = np.indices(layer.bottoms[0].shape[2:]).reshape(2, -1, 1)
    cells = np.stack([columns, rows], axis=-1)
    centres = (cells + parameters["offset"]) * (parameters["step_w"], parameters["step_h"])
    halves = np.array(sizes) / 2
    corners = np.concatenate([centres - halves, centres + halves], axis=-1).reshape(-1, 4)
    corners /= (parameters["img_w"], parameters["img_h"]) * 2
    if parameters["clip"]:
        corners = corners.clip(0, 1)
    return np.array(np.broadcast_arrays(corners, parameters["variance"]))


def add_detection_output(
    builder: GraphBuilder, network: CaffeNetwork, layer: CaffeLayer, form: OutputForm
) -> None:
    """Add the layer's nodes, and its outputs."""
    parameters = layer.parameters
    priors = np.concatenate([priors_of(each) for each in network.prior_boxes(layer)], axis=1)
    anchors, classes = priors.shape[1], parameters["num_classes"]
    # A background in the first column is cut off. Anywhere else it stays, and scores 0.
    first_class = int(parameters["background_label_id"] == 0)
    columns = classes - first_class
    boxes_per_anchor = 1 if parameters["share_location"] else columns
    offsets, scores, _ = (tensor.name for tensor in layer.bottoms)
    box_name, score_name = ("boxes", "scores") if form == "raw" else ("ssd.boxes", "ssd.scores")

    with builder.in_fp32():
        if first_class and not parameters["share_location"]:
            offsets = builder.reshape(offsets, (1, anchors, 4 * classes), "ssd.by_anchor")
            offsets = builder.slice(offsets, 2, 4, 4 * classes, "ssd.foreground")
        offsets = builder.reshape(offsets, (1, anchors * boxes_per_anchor, 4), "ssd.offsets")
        priors = priors.repeat(boxes_per_anchor, axis=1)
        boxes = _add_boxes(builder, parameters, offsets, priors, box_name)
        scores = _add_scores(builder, parameters, scores, (1, anchors, classes), score_name)
    if form == "raw":
        builder.output(boxes, (1, anchors * boxes_per_anchor, 4))
        builder.output(scores, (1, anchors, columns))
        return
    nms = Nms(
        anchors=anchors,
        columns=columns,
        rows=parameters["keep_top_k"],
        score_threshold=parameters["confidence_threshold"],
        iou_threshold=parameters["nms_param"]["nms_threshold"],
        first_class=first_class,
        candidates=parameters["nms_param"]["top_k"],
        boxes_per_anchor=boxes_per_anchor,
        clips=False,
    )
    rows, count = layer.tops
    add_nms(builder, nms, form, boxes, scores, (rows.name, count.name))


def _add_boxes(
    builder: GraphBuilder, parameters: dict[str, Any], offsets: str, priors: Array, name: str
) -> str:
    """x1, y1, x2, y2 as fractions of the image."""
    corners, variances = priors[:, np.newaxis]
    if parameters["variance_encoded_in_target"]:
        variances = np.ones_like(variances)
    sizes = corners[..., 2:] - corners[..., :2]
    decoded = "ssd.unclipped" if parameters["clip"] else name

    def apply(op: str, source: str, operand: Array, name: str) -> str:
        return builder.node(op, [source, builder.constant(f"{name}.operand", operand)], name)

    if parameters["code_type"] == "CENTER_SIZE":
        moves = builder.slice(offsets, 2, 0, 2, "ssd.moves")
        moves = apply("Mul", moves, variances[..., :2] * sizes, "ssd.shifts")
        centres = apply("Add", moves, corners[..., :2] + sizes / 2, "ssd.centres")
        growth = builder.slice(offsets, 2, 2, 4, "ssd.growth")
        growth = apply("Mul", growth, variances[..., 2:], "ssd.exponents")
        halves = apply("Mul", builder.node("Exp", [growth], "ssd.factors"), sizes / 2, "ssd.halves")
        starts = builder.node("Sub", [centres, halves], "ssd.starts")
        ends = builder.node("Add", [centres, halves], "ssd.ends")
        builder.node("Concat", [starts, ends], decoded, axis=2)
    else:
        units = np.tile(sizes, 2) if parameters["code_type"] == "CORNER_SIZE" else 1
        apply("Add", apply("Mul", offsets, variances * units, "ssd.shifts"), corners, decoded)
    return builder.clip(decoded, 0, 1, name) if parameters["clip"] else decoded


def _add_scores(
    builder: GraphBuilder,
    parameters: dict[str, Any],
    scores: str,
    shape: tuple[int, int, int],
    name: str,
) -> str:
    background, classes = parameters["background_label_id"], parameters["num_classes"]
    if background == -1:
        return builder.reshape(scores, shape, name)
    scores = builder.reshape(scores, shape, "ssd.all_scores")
    if background == 0:
        return builder.slice(scores, 2, 1, classes, name)
    is_object = builder.constant("ssd.is_object", [[np.arange(classes) != background]])
    return builder.node("Mul", [scores, is_object], name)
