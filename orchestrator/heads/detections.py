"""Boxes as arrays: detections, ground truth, their overlaps and NMS."""

from dataclasses import dataclass

from orchestrator.arrays import Array, np

SCORE_THRESHOLD = 0.3
NMS_THRESHOLD = 0.5


@dataclass(frozen=True)
class Detections:
    """Parallel arrays for one image."""

    boxes: Array
    """x1, y1, x2, y2, as fractions of the network's input."""
    scores: Array
    classes: Array

    def __len__(self) -> int:
        return len(self.scores)

    def select(self, which: Array | slice) -> "Detections":
        return Detections(self.boxes[which], self.scores[which], self.classes[which])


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


def nms(found: Detections, limit: int) -> Detections:
    """Non-maximum suppression within each class. `found` must be sorted, best first."""
    kept: list[int] = []
    alive = np.ones(len(found), bool)
    for index in range(len(found)):
        if alive[index] and len(kept) < limit:
            kept.append(index)
            overlapping = overlaps(found.boxes[index : index + 1], found.boxes)[0] > NMS_THRESHOLD
            alive &= ~(overlapping & (found.classes == found.classes[index]))
    return found.select(np.array(kept, int))


def overlaps(first: Array, second: Array) -> Array:
    """The intersection over union of each box in `first` with each in `second`."""
    a, b = first[:, None].astype(np.float64), second[None].astype(np.float64)
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(min=0).prod(axis=-1)
    areas = (a[..., 2:] - a[..., :2]).prod(axis=-1) + (b[..., 2:] - b[..., :2]).prod(axis=-1)
    return np.asarray(shared / np.maximum(areas - shared, 1e-12))
