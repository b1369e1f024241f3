"""Average precision as the COCO benchmark defines it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.graph.graph import Array
from orchestrator.heads.detections import Detections, overlaps

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class GroundTruth:
    """What one image really holds, as parallel arrays."""

    boxes: Array
    """x1, y1, x2, y2, as fractions."""
    classes: Array
    ignored: Array
    """Finding such a box is neither right nor wrong."""
    crowd: Array
    """Such a box is ignored too, along with any number of detections inside it."""


def average_precision(
    found: Sequence[Detections], truths: Sequence[GroundTruth], *, by_frequency: bool = False
) -> Array | None:
    """The mean over classes at each IoU threshold, in points; `None` with nothing to find.

    `by_frequency` weights each class by its count, so that one rare box cannot swing the result.
    """
    wanted = np.concatenate([truth.classes[~(truth.ignored | truth.crowd)] for truth in truths])
    classes, counts = np.unique(wanted, return_counts=True)
    if not classes.size:
        return None
    order = np.argsort(-np.concatenate([each.scores for each in found]), kind="stable")
    found_classes = np.concatenate([each.classes for each in found])[order]
    outcomes = np.hstack([_match(*pair) for pair in zip(found, truths, strict=True)])[:, order]
    areas = [
        [_area_under_curve(row, count) for row in outcomes[:, found_classes == kind]]
        for kind, count in zip(classes, counts, strict=True)
    ]
    return np.asarray(100 * np.average(areas, axis=0, weights=counts if by_frequency else None))


def _match(found: Detections, truth: GroundTruth) -> Array:
    """For each threshold and detection, best first: 1 if right, -1 if wrong, 0 if ignored."""
    outcomes = np.full((len(IOU_THRESHOLDS), len(found)), -1, np.int8)
    fits = overlaps(found.boxes, truth.boxes)
    if truth.crowd.any():
        fits[:, truth.crowd] = _shares_inside(found.boxes, truth.boxes[truth.crowd])
    fits[found.classes[:, None] != truth.classes] = 0
    counts = ~(truth.ignored | truth.crowd)
    taken = np.zeros((len(IOU_THRESHOLDS), len(truth.classes)), bool)
    for index in np.flatnonzero((fits >= IOU_THRESHOLDS[0]).any(axis=1)):
        free = (fits[index] >= IOU_THRESHOLDS[:, None]) & (~taken | truth.crowd)
        levels = np.flatnonzero(free.any(axis=1))
        best = ((fits[index] + counts) * free[levels]).argmax(axis=1)
        taken[levels, best] = True
        outcomes[levels, index] = counts[best]
    return outcomes


def _shares_inside(boxes: Array, regions: Array) -> Array:
    low, high = boxes[:, None, :2], boxes[:, None, 2:]
    shared = (np.minimum(high, regions[:, 2:]) - np.maximum(low, regions[:, :2])).clip(min=0)
    return np.asarray(shared.prod(axis=-1) / (high - low).prod(axis=-1).clip(min=1e-12))


def _area_under_curve(outcomes: Array, wanted: int) -> float:
    right = np.cumsum(outcomes[outcomes != 0] > 0)
    precision = right / np.arange(1, len(right) + 1)
    best_from_here = np.maximum.accumulate(np.append(precision, 0)[::-1])[::-1]
    return float(best_from_here[np.searchsorted(right / wanted, _RECALLS)].mean())
