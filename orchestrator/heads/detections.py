"""Reading detections out of a detector's output tensor."""

from dataclasses import dataclass

import numpy as np

from orchestrator.errors import InputError
from orchestrator.graph.graph import Array
from orchestrator.options import Layout, Size

DETECTOR_LAYOUTS = ("darknet", "yolov5", "yolov8", "ssd")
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


def candidates(output: Array, layout: Layout, size: Size) -> Detections:
    """Every row of one image's share of the first output, before any threshold or NMS."""
    output = output.astype(np.float32)
    if layout in ("darknet", "ssd"):
        if output.size % 7:
            raise _wrong_layout(output, layout)
        rows = output.reshape(-1, 7)
        if layout == "ssd":
            return Detections(rows[:, 3:], rows[:, 2], rows[:, 1].round().astype(int))
        boxes = np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]])
        return Detections(boxes, rows[:, 4] * rows[:, 6], rows[:, 5].round().astype(int))

    rows = output if layout == "yolov5" else output.T
    if rows.ndim != 2 or rows.shape[1] < (6 if layout == "yolov5" else 5):
        raise _wrong_layout(output, layout)
    scores = rows[:, 5:] * rows[:, 4:5] if layout == "yolov5" else rows[:, 4:]
    centres, halves = rows[:, :2] / size, rows[:, 2:4] / size / 2
    boxes = np.hstack([centres - halves, centres + halves])
    return Detections(boxes, scores.max(axis=1), scores.argmax(axis=1))


def detect(
    output: Array, layout: Layout, size: Size, threshold: float = SCORE_THRESHOLD, limit: int = 300
) -> Detections:
    """What an application would report, best first: a score threshold, then NMS per class."""
    found = candidates(output, layout, size)
    found = found.select(found.scores >= threshold)
    found = found.select(np.argsort(-found.scores, kind="stable"))
    if layout == "ssd":  # The engine has done the NMS.
        return found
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


def _wrong_layout(output: Array, layout: Layout) -> InputError:
    return InputError(
        f"An output of shape {output.shape} for each picture does not have the {layout} layout.",
        "Correct the model's preset or layout.",
    )
