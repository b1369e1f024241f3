"""The nodes from candidates to a fixed number of detections, best first: each form of NMS."""

import math
from dataclasses import replace
from functools import reduce

import numpy as np
from onnx import TensorProto

from orchestrator.end_to_end.decode import Candidates
from orchestrator.end_to_end.nodes import Nodes
from orchestrator.end_to_end.rules import NmsForm
from orchestrator.options import Options

MAX_ORIENTED_CANDIDATES = 1000  # Each is compared with every other.
_CANDIDATES_PER_CLASS = 1024  # For BatchedNMSDynamic_TRT.
_SMALLEST_DETERMINANT = 1e-4
_PLUGIN_UNIT = 1024
"""In pixels. A pin is only a preference, and in FP16 an area of 256 x 256 pixels overflows."""


def select(
    n: Nodes, found: Candidates, form: NmsForm | None, classes: int, options: Options
) -> tuple[str, Candidates]:
    """How many rows are used, and the rows. Their classes are int32, and unused rows are zeros."""
    count = min(options.max_detections, found.rows)
    if form == "EfficientNMS_TRT":
        number, kept = _efficient_nms(n, found, classes, count, options)
        if not found.extras:
            return number, kept
        kept = replace(kept, classes=n("Cast", kept.classes, to=TensorProto.FLOAT))
        kept = _with_extras(n, _as_columns(n, kept), found)
    elif form == "BatchedNMSDynamic_TRT":
        kept = _with_extras(n, _batched_nms(n, found, classes, count, options), found)
    elif form == "NonMaxSuppression":
        kept = _best(n, _by_operator(n, found, classes, count, options), count)
    elif form == "Fast NMS":
        found = _best(n, found, min(found.rows, MAX_ORIENTED_CANDIDATES))
        kept = _best(n, _fast_nms(n, found, options.iou_threshold), count)
    else:
        kept = _best(n, found, count)
    return _above_threshold(n, kept, options.score_threshold)


def _efficient_nms(
    n: Nodes, found: Candidates, classes: int, count: int, options: Options
) -> tuple[str, Candidates]:
    number, boxes, scores, kinds = n.builder.plugin(
        "EfficientNMS_TRT",
        [n("Mul", found.boxes, 1 / _PLUGIN_UNIT), _by_class(n, found, classes)],
        {
            n.name("EfficientNMS"): ([found.batch, 1], np.int32),
            n.name("boxes"): ([found.batch, count, 4], np.float32),
            n.name("scores"): ([found.batch, count], np.float32),
            n.name("classes"): ([found.batch, count], np.int32),
        },
        plugin_version="1",
        score_threshold=float(options.score_threshold),
        iou_threshold=float(options.iou_threshold),
        max_output_boxes=count,
        background_class=-1,
        score_activation=0,
        box_coding=0,
    )
    return number, Candidates(found.batch, count, n("Mul", boxes, _PLUGIN_UNIT), scores, kinds)


def _batched_nms(
    n: Nodes, found: Candidates, classes: int, count: int, options: Options
) -> Candidates:
    boxes = n("Mul", found.boxes, 1 / _PLUGIN_UNIT)
    _, boxes, scores, kinds = n.builder.plugin(
        "BatchedNMSDynamic_TRT",
        [n.reshape(boxes, found.batch, found.rows, 1, 4), _by_class(n, found, classes)],
        {
            n.name("BatchedNMS"): ([found.batch, 1], np.int32),
            n.name("boxes"): ([found.batch, count, 4], np.float32),
            n.name("scores"): ([found.batch, count], np.float32),
            n.name("classes"): ([found.batch, count], np.float32),
        },
        plugin_version="1",
        shareLocation=1,
        backgroundLabelId=-1,
        numClasses=classes,
        topK=min(_CANDIDATES_PER_CLASS, found.rows),
        keepTopK=count,
        scoreThreshold=float(options.score_threshold),
        iouThreshold=float(options.iou_threshold),
        isNormalized=1,  # Or else it adds a pixel to each side.
        clipBoxes=0,
        scoreBits=16,
        caffeSemantics=1,
    )
    boxes = n("Mul", boxes, _PLUGIN_UNIT)
    return _as_columns(n, Candidates(found.batch, count, boxes, scores, kinds))


def _by_operator(
    n: Nodes, found: Candidates, classes: int, count: int, options: Options
) -> Candidates:
    """The same rows, with a score of 0 for those that are dropped. So every shape stays fixed."""
    by_class = n("Transpose", _by_class(n, found, classes), perm=[0, 2, 1])
    limits = n.integers([count]), [options.iou_threshold], [options.score_threshold]
    chosen = n("NonMaxSuppression", found.boxes, by_class, *limits)
    places = n("Gather", chosen, n.integers([0, 2]), axis=1)  # Of image, class and row.
    zeros = n("Mul", found.scores, 0)
    return replace(found, scores=n("ScatterND", zeros, places, n("GatherND", found.scores, places)))


def _fast_nms(n: Nodes, found: Candidates, iou: float) -> Candidates:
    """The runtime's `oriented_nms`, on sorted rows. Those that are dropped get a score of 0."""
    assert found.extras

    def other(column: str) -> str:
        return n.reshape(column, found.batch, 1, found.rows)

    def product(*factors: str | float) -> str:
        return str(reduce(lambda a, b: n("Mul", a, b), factors))

    def determinant(xx: str, xy: str, yy: str) -> str:
        return n("Max", n("Sub", product(xx, yy), product(xy, xy)), _SMALLEST_DETERMINANT)

    x0, y0, x1, y1, x2, y2 = (n.slice(found.extras, k, k + 1) for k in range(6))
    sides = (n("Sub", x0, x1), n("Sub", y0, y1)), (n("Sub", x1, x2), n("Sub", y1, y2))
    # A side adds a twelfth of its square to the covariance.
    own = [
        product(n("Add", *(product(side[i], side[j]) for side in sides)), 1 / 12)
        for i, j in ((0, 0), (0, 1), (1, 1))
    ]
    xx, xy, yy = (product(n("Add", each, other(each)), 0.5) for each in own)
    centre = product(n("Add", x0, x2), 0.5), product(n("Add", y0, y2), 0.5)
    dx, dy = (n("Sub", each, other(each)) for each in centre)
    joint, spread = determinant(xx, xy, yy), product(n("Log", determinant(*own)), 0.25)
    apart = n("Sub", n("Add", product(yy, dx, dx), product(xx, dy, dy)), product(xy, dx, dy, 2))
    distance = n("Add", product(n("Div", apart, joint), 1 / 8), product(n("Log", joint), 0.5))
    distance = n("Sub", distance, n("Add", spread, other(spread)))
    # The Bhattacharyya distance at which ProbIoU is `iou`.
    overlaps = n.is_positive(n("Sub", -math.log1p(-((1 - iou) ** 2)), distance))
    # Not two constants, whose difference TensorRT would store as a matrix.
    ranks = n("Add", product(found.classes, 0), np.arange(found.rows)[:, None])
    is_better = n.clip(n("Sub", other(ranks), ranks), 0, 1)
    beats = product(overlaps, is_better, n.are_equal(found.classes, other(found.classes)))
    beaten = n.reshape(n.reduce("ReduceMax", beats, axis=1), found.batch, found.rows, 1)
    return replace(found, scores=product(found.scores, n("Sub", 1, beaten)))


def _by_class(n: Nodes, found: Candidates, classes: int) -> str:
    """A score for each class: the row's own for its class, and 0 for the others."""
    return n("Mul", n.are_equal(found.classes, np.arange(classes)), found.scores)


def _as_columns(n: Nodes, kept: Candidates) -> Candidates:
    scores, classes = (n.reshape(t, kept.batch, kept.rows, 1) for t in (kept.scores, kept.classes))
    return replace(kept, scores=scores, classes=classes)


def _with_extras(n: Nodes, kept: Candidates, found: Candidates) -> Candidates:
    """A plugin does not say which rows it kept, so each is found again by its score and corner."""
    if not found.extras:
        return kept

    def marks(rows: Candidates) -> tuple[str, str, str]:
        return rows.scores, n.slice(rows.boxes, 0, 1), n.slice(rows.boxes, 1, 2)

    gaps = [
        n("Abs", n("Sub", ours, n.reshape(theirs, found.batch, 1, found.rows)))
        for ours, theirs in zip(marks(kept), marks(found), strict=True)
    ]
    rows = n.top(n("Neg", reduce(lambda a, b: n("Add", a, b), gaps)), 1, axis=2)
    extras = _take(n, found, found.extras, rows)
    return replace(kept, extras=extras, extra_values=found.extra_values)


def _best(n: Nodes, found: Candidates, count: int) -> Candidates:
    table = n.join([found.boxes, found.scores, found.classes, *filter(None, [found.extras])])
    best = _take(n, found, table, n.top(found.scores, count, axis=1))
    return replace(
        found,
        rows=count,
        boxes=n.slice(best, 0, 4),
        scores=n.slice(best, 4, 5),
        classes=n.slice(best, 5, 6),
        extras=found.extras and n.slice(best, 6, 6 + found.extra_values),
    )


def _take(n: Nodes, found: Candidates, table: str, rows: str) -> str:
    """Each image's own `rows` of a table that has one for each candidate."""
    rows = n.reshape(rows, found.batch, -1)
    if found.batch > 1:
        rows = n("Add", rows, n.integers(np.arange(found.batch)[:, None] * found.rows))
    return n("Gather", n.reshape(table, found.batch * found.rows, -1), rows, axis=0)


def _above_threshold(n: Nodes, kept: Candidates, threshold: float) -> tuple[str, Candidates]:
    used = n.is_positive(n("Sub", kept.scores, np.nextafter(np.float32(threshold), np.float32(0))))
    shape = kept.batch, kept.rows
    number = n.reshape(n.reduce("ReduceSum", used, axis=1), kept.batch, 1)
    classes = n.reshape(n("Mul", kept.classes, used), *shape)
    return n("Cast", number, to=TensorProto.INT32), replace(
        kept,
        boxes=n("Mul", kept.boxes, used),
        scores=n.reshape(n("Mul", kept.scores, used), *shape),
        classes=n("Cast", classes, to=TensorProto.INT32),
        extras=kept.extras and n("Mul", kept.extras, used),
    )
