"""Boxes as arrays: detections, ground truth, their overlaps and NMS."""

from dataclasses import dataclass, replace

from orchestrator.arrays import Array, np

SCORE_THRESHOLD = 0.3
NMS_THRESHOLD = 0.5
_SMALLEST_SIDE = 0.002  # About a pixel.


@dataclass(frozen=True)
class Detections:
    """Parallel arrays for one image. Places are fractions of the network's input."""

    boxes: Array
    """x1, y1, x2, y2."""
    scores: Array
    classes: Array
    keypoints: Array | None = None
    """The x, y and score of each."""
    corners: Array | None = None
    """The x and y of an oriented box's four. `boxes` then has the upright box around them."""
    coefficients: Array | None = None
    """A mask is where the sum of the prototypes, weighted by these, is positive within its box."""
    prototypes: Array | None = None
    """Planes that span the input. All detections share them."""

    def __len__(self) -> int:
        return len(self.scores)

    def select(self, which: Array | slice) -> "Detections":
        rows = {k: v for k, v in vars(self).items() if v is not None and k != "prototypes"}
        return replace(self, **{name: values[which] for name, values in rows.items()})

    def best_first(self) -> "Detections":
        return self.select(np.argsort(-self.scores, kind="stable"))

    def mask_logits(self) -> Array:
        """A plane for each detection, at the prototypes' resolution."""
        assert self.coefficients is not None
        assert self.prototypes is not None
        return np.tensordot(self.coefficients, self.prototypes, axes=1)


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


def boxes_around(centres_and_sizes: Array) -> Array:
    """x1, y1, x2, y2 from rows of x, y, width, height."""
    centres, halves = centres_and_sizes[:, :2], centres_and_sizes[:, 2:4] / 2
    return np.hstack([centres - halves, centres + halves])


def nms(found: Detections, iou: float, limit: int) -> Detections:
    """Non-maximum suppression within each class. `found` must be sorted, best first."""
    kept: list[int] = []
    alive = np.ones(len(found), bool)
    for index in range(len(found)):
        if alive[index] and len(kept) < limit:
            kept.append(index)
            overlapping = overlaps(found.boxes[index : index + 1], found.boxes)[0] > iou
            alive &= ~(overlapping & (found.classes == found.classes[index]))
    return found.select(np.array(kept, int))


def agreement(first: Array, second: Array) -> Array:
    """As `overlaps`, but a box with no area, which overlaps nothing, agrees with its like."""
    is_empty = (first[:, 2:] - first[:, :2]).min(axis=1, initial=1) < _SMALLEST_SIDE
    ious = overlaps(first, second)
    gaps = np.abs(first[is_empty, None] - second).max(axis=-1, initial=0)
    ious[is_empty] = np.maximum(ious[is_empty], gaps <= _SMALLEST_SIDE)
    return ious


def overlaps(first: Array, second: Array) -> Array:
    """The intersection over union of each box in `first` with each in `second`."""
    a, b = first[:, None].astype(np.float64), second[None].astype(np.float64)
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(min=0).prod(axis=-1)
    areas = (a[..., 2:] - a[..., :2]).prod(axis=-1) + (b[..., 2:] - b[..., :2]).prod(axis=-1)
    return np.asarray(shared / np.maximum(areas - shared, 1e-12))
