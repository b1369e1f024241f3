"""The whole ONNX graph: the network, then one of two forms of NMS with outputs of a fixed shape."""

from typing import Literal, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from orchestrator.formats.ssd.detector import Detector
from orchestrator.formats.ssd.network import add_boxes, add_network, add_scores
from orchestrator.graph.builder import GraphBuilder
from orchestrator.graph.graph import Graph

Ending = Literal["raw", "plugin", "operator"]

_PLUGIN_DOMAIN = "trt.plugins"
_CANDIDATES_PER_CLASS = 512  # What the plugin compares in one pass of its threads.


class _Kept(NamedTuple):
    """Float tensors of (1, detections, n), best first. An unused row scores 0."""

    boxes: str
    scores: str
    columns: str
    """The column of `scores` that each detection came from."""


def to_graph(detector: Detector, name: str, opset: int, ending: Ending) -> Graph:
    builder = GraphBuilder(name, opset)
    encodings, logits = add_network(builder, detector)
    with builder.in_fp32():
        boxes = add_boxes(builder, detector, encodings)
        scores = add_scores(builder, detector, logits)
        if ending != "raw" and detector.suppression.clips_first:
            boxes = builder.clip(boxes, 0, 1, "boxes.clipped")
    if ending == "raw":
        builder.output(boxes, (1, len(detector.anchors), 4))
        builder.output(scores, (1, len(detector.anchors), detector.classes - 1))
        return builder.finish()

    count = detector.rows
    suppress = _suppress_by_plugin if ending == "plugin" else _suppress_by_operator
    _add_rows(builder, suppress(builder, detector, boxes, scores), count)
    graph = builder.finish()
    if ending == "plugin":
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
) -> _Kept:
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
        return _Kept(boxes, scores, builder.reshape(columns, (1, count, 1), "kept.columns"))


def _suppress_by_operator(
    builder: GraphBuilder, detector: Detector, boxes: str, scores: str
) -> _Kept:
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
        return _Kept(
            builder.clip(gather(boxes, places, "boxes", axis=1), 0, 1, "kept.boxes"),
            builder.reshape(best, (1, count, 1), "kept.scores"),
            builder.reshape(columns, (1, count, 1), "kept.columns"),
        )


def _add_rows(builder: GraphBuilder, kept: _Kept, count: int) -> None:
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
