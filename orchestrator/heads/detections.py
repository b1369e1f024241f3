"""Ground truth, and how well two boxes agree. The runtime has `Detections` and NMS."""

from dataclasses import dataclass

from orchestrate_runtime.detections import Detections
from orchestrate_runtime.nms import overlaps
from orchestrator.arrays import Array, np

SCORE_THRESHOLD = 0.3
NMS_THRESHOLD = 0.5
DOUBTFUL_SCORE = 0.15
"""Without labels, FP32's detections from here up to the usual threshold are ignored in mAP."""
_SMALLEST_SIDE = 0.002  # About a pixel.


@dataclass(frozen=True)
class GroundTruth:
    """The labelled boxes of one image, as parallel arrays."""

    boxes: Array
    """x1, y1, x2, y2, as fractions."""
    classes: Array
    ignored: Array
    """Finding such a box is neither right nor wrong."""
    crowd: Array
    """Such a box is ignored too, along with any number of detections inside it."""


def as_ground_truth(fp32: Detections) -> tuple[Detections, GroundTruth]:
    """Those of FP32's detections that stand in for labels, and the labels that they make."""
    kept = fp32.select(fp32.scores >= DOUBTFUL_SCORE)
    ignored, crowd = kept.scores < SCORE_THRESHOLD, np.zeros(len(kept), bool)
    return kept, GroundTruth(kept.boxes, kept.classes, ignored, crowd)


def agreement(first: Array, second: Array) -> Array:
    """As `overlaps`, but a box with no area, which overlaps nothing, agrees with its like."""
    is_empty = (first[:, 2:] - first[:, :2]).min(axis=1, initial=1) < _SMALLEST_SIDE
    ious = overlaps(first, second)
    gaps = np.abs(first[is_empty, None] - second).max(axis=-1, initial=0)
    ious[is_empty] = np.maximum(ious[is_empty], gaps <= _SMALLEST_SIDE)
    return ious
