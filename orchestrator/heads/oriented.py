"""Oriented boxes: a centre and size in pixels, even in end-to-end rows, and last an angle."""

from collections.abc import Sequence
from dataclasses import replace

from orchestrator.arrays import Array, np
from orchestrator.heads.base import DeclaredOutputs, Head
from orchestrator.heads.detections import Detections
from orchestrator.heads.end_to_end import EndToEndHead
from orchestrator.heads.ultralytics import LETTERBOX, Yolov8Head
from orchestrator.options import Size

_MAX_CANDIDATES = 3000  # Suppression compares each with all that are better.


class OrientedHead(Yolov8Head):
    layout = "oriented"
    presets = {"yolo-obb": LETTERBOX}
    deepstream_parser = ""
    label_form = "polygon"
    similarity_of = "oriented box"

    @property
    def task_values(self) -> int:
        return 1

    def adapt(self, declared: DeclaredOutputs) -> Head:
        return EndToEndOrientedHead() if declared.is_reordered else self

    def decode_task(
        self, found: Detections, rows: Array, outputs: Sequence[Array], size: Size
    ) -> Detections:
        cos, sin = np.cos(rows[:, -1:]), np.sin(rows[:, -1:])
        along = np.hstack([cos, sin]) * rows[:, 2:3] / 2
        across = np.hstack([-sin, cos]) * rows[:, 3:4] / 2
        offsets = np.stack([along + across, along - across, -along - across, across - along], 1)
        corners = (rows[:, None, :2] + offsets) / size
        boxes = np.hstack([corners.min(axis=1), corners.max(axis=1)])
        return replace(found, boxes=boxes, corners=corners)

    def task_fields(self, values: Array) -> dict[str, Array]:
        return {"angles": values}

    def similarity(self, first: Detections, second: Detections) -> Array:
        """ProbIoU (arXiv:2106.06072): 1 less the Hellinger distance of the boxes as Gaussians."""
        (centres_a, spread_a), (centres_b, spread_b) = _gaussians(first), _gaussians(second)
        spread = (spread_a[:, None] + spread_b) / 2
        (xx, xy, yy), (dx, dy) = np.moveaxis(spread, -1, 0), (centres_b - centres_a[:, None]).T
        dx, dy, area = dx.T, dy.T, _determinant(spread)
        apart = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / area / 8
        unlike = (
            np.log(area / np.sqrt(_determinant(spread_a)[:, None] * _determinant(spread_b))) / 2
        )
        return np.asarray(1 - np.sqrt(-np.expm1(-(apart + unlike).clip(min=0))))

    def suppress(self, found: Detections, iou: float, limit: int) -> Detections:
        """Fast NMS, as Ultralytics does it: even a suppressed box suppresses others."""
        found = found.select(slice(_MAX_CANDIDATES))
        kept = np.ones(len(found), bool)
        for kind in np.unique(found.classes):
            members = found.select(found.classes == kind)
            beaten = np.triu(self.similarity(members, members) > iou, 1).any(axis=0)
            kept[found.classes == kind] = ~beaten
        return found.select(kept).select(slice(limit))


class EndToEndOrientedHead(OrientedHead, EndToEndHead):
    layout = "end_to_end_oriented"


def _gaussians(found: Detections) -> tuple[Array, Array]:
    """Each box's mean, and the xx, xy and yy of its covariance."""
    assert found.corners is not None
    centres = found.corners.mean(axis=1, dtype=np.float64)
    x, y = np.moveaxis(found.corners - centres[:, None], -1, 0)
    # A rectangle's area has a third of the covariance of its corners.
    return centres, np.stack([x * x, x * y, y * y], -1).mean(axis=1) / 3


def _determinant(spread: Array) -> Array:
    return np.asarray((spread[..., 0] * spread[..., 2] - spread[..., 1] ** 2).clip(min=1e-30))
