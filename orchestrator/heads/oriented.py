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
        """The IoU of the oriented boxes."""
        import cv2

        assert first.corners is not None
        assert second.corners is not None
        ious = super().similarity(first, second)
        for i, j in np.argwhere(ious > 0):
            # OpenCV's intersection has thresholds that suit pixels, not fractions.
            a, b = (
                np.float32(1000) * c.astype(np.float32)
                for c in (first.corners[i], second.corners[j])
            )
            areas = cv2.contourArea(a), cv2.contourArea(b)
            if np.allclose(a, b, atol=0.05):  # It can fail on edges that coincide.
                ious[i, j] = 1
            elif min(areas) > 0:
                shared = min(cv2.intersectConvexConvex(a, b)[0], *areas)
                ious[i, j] = shared / (sum(areas) - shared)
        return ious

    def suppress(self, found: Detections, iou: float, limit: int) -> Detections:
        """Fast NMS by ProbIoU, as Ultralytics does it: even a suppressed box suppresses others."""
        found = found.select(slice(_MAX_CANDIDATES))
        kept = np.ones(len(found), bool)
        for kind in np.unique(found.classes):
            members = found.select(found.classes == kind)
            beaten = np.triu(probiou(members, members) > iou, 1).any(axis=0)
            kept[found.classes == kind] = ~beaten
        return found.select(kept).select(slice(limit))


class EndToEndOrientedHead(OrientedHead, EndToEndHead):
    layout = "end_to_end_oriented"


def probiou(first: Detections, second: Detections) -> Array:
    """1 less the Hellinger distance of the boxes as Gaussians (arXiv:2106.06072)."""
    (centres_a, spread_a), (centres_b, spread_b) = _gaussians(first), _gaussians(second)
    spread = (spread_a[:, None] + spread_b) / 2
    xx, xy, yy = np.moveaxis(spread, -1, 0)
    dx, dy = np.moveaxis(centres_b - centres_a[:, None], -1, 0)
    joint, own = _determinant(spread), _determinant(spread_a)[:, None] * _determinant(spread_b)
    apart = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / joint / 8
    bhattacharyya = apart + np.log(joint / np.sqrt(own)) / 2
    return np.asarray(1 - np.sqrt(-np.expm1(-bhattacharyya.clip(min=0))))


def _gaussians(found: Detections) -> tuple[Array, Array]:
    """Each box's mean, and the xx, xy and yy of its covariance."""
    assert found.corners is not None
    centres = found.corners.mean(axis=1, dtype=np.float64)
    x, y = np.moveaxis(found.corners - centres[:, None], -1, 0)
    # A rectangle's area has a third of the covariance of its corners.
    return centres, np.stack([x * x, x * y, y * y], -1).mean(axis=1) / 3


def _determinant(spread: Array) -> Array:
    return np.asarray((spread[..., 0] * spread[..., 2] - spread[..., 1] ** 2).clip(min=1e-30))
