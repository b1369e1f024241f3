"""What a detector finds in one image, and taking it back to the frame's pixels."""

import copy
import math
from functools import lru_cache
from typing import Iterator, List, NamedTuple, Optional, Sequence, Tuple, Union

from orchestrate_runtime.arrays import Array, np
from orchestrate_runtime.frames import Fractions, WidthHeight, sample

Box = Tuple[float, float, float, float]
WHOLE: Box = (0.0, 0.0, 1.0, 1.0)
_BY_ROW = ("boxes", "scores", "classes", "keypoints", "corners", "coefficients")


class Mask(NamedTuple):
    """`pixels` are booleans, from that corner on."""

    left: int
    top: int
    pixels: Array

    @property
    def area(self) -> int:
        return int(self.pixels.sum())

    @property
    def region(self) -> Tuple[slice, slice]:
        """Its rows and columns of the frame."""
        height, width = self.pixels.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)


class Detected(NamedTuple):
    """One row of `Detections`."""

    class_id: int
    name: str
    score: float
    box: Array
    keypoints: Optional[Array]
    corners: Optional[Array]
    mask: Optional[Mask]


class Detections:
    """Parallel arrays. Places are fractions of the input, until `in_frame` makes them pixels."""

    def __init__(
        self,
        boxes: Array,
        scores: Array,
        classes: Array,
        keypoints: Optional[Array] = None,
        corners: Optional[Array] = None,
    ) -> None:
        self.boxes = boxes
        """Left, top, right, bottom."""
        self.scores, self.classes = scores, classes
        self.keypoints = keypoints
        """The x, y and score of each."""
        self.corners = corners
        """The x and y of an oriented box's four. `boxes` then has the upright box around them."""
        self.coefficients: Optional[Array] = None
        """A mask is where the prototypes' sum, weighted by these, is positive within its box."""
        self.prototypes: Optional[Array] = None
        self.prototype_box = WHOLE
        """What the prototypes cover."""
        self.names: Sequence[str] = ()
        """By class."""

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detected]:
        masks = self.masks()
        for row, (kind, score) in enumerate(zip(self.classes.tolist(), self.scores.tolist())):
            keypoints = None if self.keypoints is None else self.keypoints[row]
            corners = None if self.corners is None else self.corners[row]
            name, mask = name_of(kind, self.names), masks[row] if masks else None
            yield Detected(kind, name, score, self.boxes[row], keypoints, corners, mask)

    def __getitem__(self, row: int) -> Detected:
        return next(iter(self.select(np.array([range(len(self))[row]]))))

    def __repr__(self) -> str:
        rows = zip(self.classes.tolist(), self.scores.tolist(), self.boxes.tolist())
        texts = [
            f"{name_of(kind, self.names)} {score:.2f} at {','.join(f'{x:.4g}' for x in box)}"
            for kind, score, box in rows
        ]
        return f"<Detections: {'; '.join(texts) or 'none'}>"

    def select(self, which: Union[Array, slice]) -> "Detections":
        chosen = copy.copy(self)
        for name in _BY_ROW:
            values = getattr(self, name)
            if values is not None:
                setattr(chosen, name, values[which])
        return chosen

    def best_first(self) -> "Detections":
        return self.select(np.argsort(-self.scores, kind="mergesort"))

    def mask_logits(self) -> Array:
        """A plane for each detection, at the prototypes' resolution."""
        assert self.coefficients is not None
        assert self.prototypes is not None
        return np.tensordot(self.coefficients, self.prototypes, axes=1)

    def masks(self) -> List[Mask]:
        """A segmenter's masks, once the places are pixels. Other models have none."""
        if self.coefficients is None:
            return []
        planes = zip(self.mask_logits(), self.boxes)
        return [_mask(logits, box, self.prototype_box) for logits, box in planes]

    def in_frame(self, placement: Fractions, frame: WidthHeight) -> "Detections":
        """Boxes and keypoints are clipped to the frame. Corners are not, so they keep their shape.

        `placement` is where the frame lies, in the places' units. The result shares no memory.
        """
        scale, shift, zero, limit = _to_pixels(placement, frame)
        # Unlike `clip`, these turn NaN into a number, and take a tenth of the time.
        boxes = np.fmin(np.fmax(self.boxes * scale + shift, zero), limit)
        moved = Detections(boxes, self.scores.copy(), self.classes.copy())
        moved.names = self.names
        if self.keypoints is not None:
            points = np.fmin(np.fmax(self.keypoints[..., :2] * scale[:2] + shift[:2], 0), frame)
            moved.keypoints = np.concatenate([points, self.keypoints[..., 2:]], axis=-1)
        if self.corners is not None:
            moved.corners = np.nan_to_num(self.corners) * scale[:2] + shift[:2]
        if self.coefficients is not None and self.prototypes is not None:
            moved.coefficients, moved.prototypes = self.coefficients.copy(), self.prototypes.copy()
            left, top, right, bottom = (self.prototype_box * scale + shift).tolist()
            moved.prototype_box = (left, top, right, bottom)
        return moved


def name_of(kind: int, names: Sequence[str]) -> str:
    return (names[kind] if 0 <= kind < len(names) else "") or str(kind)


@lru_cache(maxsize=16)
def _to_pixels(placement: Fractions, frame: WidthHeight) -> Sequence[Array]:
    """The factor, the offset and both limits of each side of a box. Mixed types would be slow."""
    scale = np.divide(frame * 2, placement[2:] * 2)
    return list(np.array([scale, -scale * (placement[:2] * 2), (0,) * 4, frame * 2], np.float32))


def _mask(logits: Array, box: Array, covered: Box) -> Mask:
    """The logits are interpolated before they are thresholded, which gives smooth edges."""
    left, top, right, bottom = map(math.ceil, box.tolist())
    if right <= left or bottom <= top:
        return Mask(left, top, np.zeros((0, 0), bool))
    x1, y1, x2, y2 = covered
    rows = (np.arange(top, bottom) + 0.5 - y1) * (logits.shape[0] / (y2 - y1)) - 0.5
    columns = (np.arange(left, right) + 0.5 - x1) * (logits.shape[1] / (x2 - x1)) - 0.5
    return Mask(left, top, sample(logits, rows, columns) > 0)
