"""The end of an SSD's graph, in any format: NMS, then a fixed number of rows of 7."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from onnx import TensorProto

from orchestrator.graph.builder import GraphBuilder

OutputForm = Literal["raw", "plugin", "operator"]
"""No NMS, TensorRT's BatchedNMSDynamic_TRT, or ONNX's NonMaxSuppression."""

_CANDIDATES_PER_CLASS = 512  # What the plugin compares in one pass of its threads.


@dataclass(frozen=True, kw_only=True)
class Nms:
    anchors: int
    columns: int
    """The scores that each anchor has, one for each class."""
    rows: int
    score_threshold: float
    iou_threshold: float
    first_class: int = 1
    """The class of column 0."""
    candidates: int | None = None
    """How many of each class's best boxes take part, if the model says."""
    boxes_per_anchor: int = 1
    """One that the classes share, or one for each column."""
    clips: bool = True
    """Whether the boxes that are kept are clipped to the image."""


class _NmsOutputs(NamedTuple):
    """Float tensors of (1, detections, n), best first. An unused row scores 0."""

    boxes: str
    scores: str
    columns: str
    """The column of `scores` that each detection came from."""


def add_nms(
    builder: GraphBuilder,
    nms: Nms,
    form: OutputForm,
    boxes: str,
    scores: str,
    outputs: tuple[str, str],
) -> None:
    """Add `outputs`: the rows, as (1, 1, rows, 7), and how many of them are used.

    `boxes` is (1, anchors * boxes_per_anchor, 4), and `scores` is (1, anchors, columns).
    """
    suppress = _suppress_by_plugin if form == "plugin" else _suppress_by_operator
    _add_rows(builder, nms, suppress(builder, nms, boxes, scores), outputs)


def _only_candidates(builder: GraphBuilder, nms: Nms, scores: str, axis: int) -> str:
    """Zero all but each class's best scores. The anchors lie along `axis`."""
    if nms.candidates is None or nms.candidates >= nms.anchors:
        return scores
    limit = builder.constant("candidates.limit", [nms.candidates], np.int64)
    best, _ = builder.node_with_outputs(
        "TopK", [scores, limit], ["candidates.best", "candidates.anchors"], axis=axis
    )
    least = builder.slice(best, axis, nms.candidates - 1, nms.candidates, "candidates.least")
    is_out = builder.node("Less", [scores, least], "candidates.is_out")
    zero = builder.constant("candidates.zero", [[[0]]])
    return builder.node("Where", [is_out, zero, scores], "candidates.scores")


def _suppress_by_plugin(builder: GraphBuilder, nms: Nms, boxes: str, scores: str) -> _NmsOutputs:
    """EfficientNMS_TRT is newer, but fails on a Nano in 8.0 and gives negative scores in 8.2.1."""
    count, anchors = nms.rows, max(nms.anchors, nms.rows)
    candidates = nms.candidates or min(_CANDIDATES_PER_CLASS, anchors)

    def padded(source: str, *shape: int) -> str:
        zeros = builder.constant(f"{source}.zeros", np.zeros((1, anchors - nms.anchors, *shape)))
        return builder.node("Concat", [source, zeros], f"{source}.padded", axis=1)

    # The plugin needs at least as many candidates, and anchors, as it has rows.
    with builder.in_fp32():
        boxes = builder.reshape(boxes, (1, nms.anchors, nms.boxes_per_anchor, 4), "nms.candidates")
        if candidates < count:
            scores = _only_candidates(builder, nms, scores, axis=1)
        if anchors > nms.anchors:
            boxes, scores = padded(boxes, nms.boxes_per_anchor, 4), padded(scores, nms.columns)
    _, boxes, scores, columns = builder.plugin(
        "BatchedNMSDynamic_TRT",
        [boxes, scores],
        {
            "nms.count": ([1, 1], np.int32),
            "nms.boxes": ([1, count, 4], np.float32),
            "nms.scores": ([1, count], np.float32),
            "nms.columns": ([1, count], np.float32),
        },
        plugin_version="1",
        shareLocation=int(nms.boxes_per_anchor == 1),
        backgroundLabelId=-1,
        numClasses=nms.columns,
        topK=max(count, candidates),
        keepTopK=count,
        scoreThreshold=float(nms.score_threshold),
        iouThreshold=float(nms.iou_threshold),
        isNormalized=1,
        clipBoxes=int(nms.clips),
        # These two are the defaults, but the parser warns of each field that is left out.
        scoreBits=16,
        caffeSemantics=1,
    )
    with builder.in_fp32():
        scores = builder.reshape(scores, (1, count, 1), "kept.scores")
        return _NmsOutputs(boxes, scores, builder.reshape(columns, (1, count, 1), "kept.columns"))


def _suppress_by_operator(builder: GraphBuilder, nms: Nms, boxes: str, scores: str) -> _NmsOutputs:
    anchors, count, is_shared = nms.anchors, nms.rows, nms.boxes_per_anchor == 1

    def integers(name: str, value: int | list[int]) -> str:
        return builder.constant(f"nms.{name}", value, np.int64)

    def gather(source: str, indices: str, name: str, axis: int = 0) -> str:
        return builder.node("Gather", [source, indices], f"nms.{name}", axis=axis)

    with builder.in_fp32():
        by_class = builder.node("Transpose", [scores], "nms.by_class", perm=[0, 2, 1])
        by_class = _only_candidates(builder, nms, by_class, axis=2)
        if not is_shared:  # The operator's classes share their boxes, so each becomes an image.
            boxes = builder.reshape(boxes, (anchors, nms.columns, 4), "nms.by_anchor")
            boxes = builder.node("Transpose", [boxes], "nms.images", perm=[1, 0, 2])
            by_class = builder.reshape(by_class, (nms.columns, 1, anchors), "nms.image_scores")
        limits = [
            integers("limit", [count]),
            builder.constant("nms.iou", [nms.iou_threshold]),
            builder.constant("nms.threshold", [nms.score_threshold]),
        ]
        # Rows of image, column and anchor. How many there are depends on the image.
        chosen = builder.node("NonMaxSuppression", [boxes, by_class, *limits], "nms.chosen")
        columns = gather(chosen, integers("column_field", 1 if is_shared else 0), "columns", axis=1)
        places = gather(chosen, integers("anchor_field", 2), "anchors", axis=1)
        starts = builder.node("Mul", [columns, integers("anchor_count", [anchors])], "nms.starts")
        cells = builder.node("Add", [starts, places], "nms.cells")
        found = gather(builder.reshape(by_class, (-1,), "nms.flat"), cells, "scores")
        if not is_shared:
            boxes, places = builder.reshape(boxes, (1, -1, 4), "nms.every_box"), cells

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
        boxes = gather(boxes, places, "boxes", axis=1)
        return _NmsOutputs(
            builder.clip(boxes, 0, 1, "kept.boxes") if nms.clips else boxes,
            builder.reshape(best, (1, count, 1), "kept.scores"),
            builder.reshape(columns, (1, count, 1), "kept.columns"),
        )


def _add_rows(builder: GraphBuilder, nms: Nms, kept: _NmsOutputs, outputs: tuple[str, str]) -> None:
    """The outputs of NMS_TRT, made with no boolean or integer arithmetic."""
    with builder.in_fp32():
        used = builder.node("Ceil", [builder.clip(kept.scores, 0, 1, "rows.scores")], "rows.used")
        # Class ids are one too high until the unused rows have been zeroed, which leaves those
        # with class -1.
        offset = builder.constant("rows.two", [[[nms.first_class + 1]]])
        ids = builder.node("Add", [kept.columns, offset], "rows.ids")
        images = builder.constant("rows.pictures", np.zeros((1, nms.rows, 1)))
        fields = [images, ids, kept.scores, kept.boxes]
        rows = builder.node("Concat", fields, "rows.all", axis=2)
        rows = builder.node("Mul", [rows, used], "rows.zeroed")
        one = builder.constant("rows.one", [[[0, 1, 0, 0, 0, 0, 0]]])
        rows = builder.node("Sub", [rows, one], "rows")
        total = builder.node("ReduceSum", [used], "rows.count")
        shapes = (1, 1, nms.rows, 7), (1, 1, 1, 1)
        for name, source, shape in zip(outputs, (rows, total), shapes, strict=True):
            builder.output(builder.reshape(source, shape, name), shape)
