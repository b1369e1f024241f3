"""Ground truth, and how well two boxes agree. The runtime has `Detections` and NMS."""

from dataclasses import dataclass

from orchestrate_runtime.nms import overlaps
from orchestrator.arrays import Array, np

SCORE_THRESHOLD = 0.3
NMS_THRESHOLD = 0.5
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


def agreement(first: Array, second: Array) -> Array:
    """As `overlaps`, but a box with no area, which overlaps nothing, agrees with its like."""
    is_empty = (first[:, 2:] - first[:, :2]).min(axis=1, initial=1) < _SMALLEST_SIDE
    ious = overlaps(first, second)
    gaps = np.abs(first[is_empty, None] - second).max(axis=-1, initial=0)
    ious[is_empty] = np.maximum(ious[is_empty], gaps <= _SMALLEST_SIDE)
    return ious
