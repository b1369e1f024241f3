"""Non-maximum suppression within each class, of upright and of oriented boxes."""

from typing import List, Tuple

from orchestrate_runtime.arrays import Array, np
from orchestrate_runtime.detections import Detections

MAX_ORIENTED_CANDIDATES = 3000  # Each is compared with all that are better.
_BLOCK = 128
"""Candidates that are compared in one step. numpy's calls cost more than so many overlaps."""


def nms(found: Detections, iou: float, limit: int) -> Detections:
    """`found` must be sorted, best first."""
    kept: List[int] = []
    for start in range(0, len(found), _BLOCK):
        if len(kept) >= limit:
            break
        rows = np.array([*kept, *range(start, min(start + _BLOCK, len(found)))])
        boxes, classes, first = found.boxes[rows], found.classes[rows], len(kept)
        beats = (overlaps(boxes, boxes[first:]) > iou) & (classes[:, None] == classes[first:])
        alive, within = ~beats[:first].any(axis=0), np.triu(beats[first:], 1)
        for index in within.any(axis=1).nonzero()[0].tolist():
            if alive[index]:
                alive &= ~within[index]
        kept += rows[first:][alive].tolist()
    return found.select(np.array(kept[:limit], int))


def overlaps(first: Array, second: Array) -> Array:
    """The intersection over union of each box in `first` with each in `second`."""
    a, b = first.T.astype(np.float64)[..., None], second.T.astype(np.float64)[:, None]
    width, height = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0)
    shared = width * height
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return np.asarray(shared / np.maximum(areas - shared, 1e-12))


def oriented_nms(found: Detections, iou: float, limit: int) -> Detections:
    """Fast NMS by ProbIoU, as Ultralytics does it: even a suppressed box suppresses others."""
    found = found.select(slice(MAX_ORIENTED_CANDIDATES))
    kept = np.ones(len(found), bool)
    for kind in np.unique(found.classes):
        members = found.select(found.classes == kind)
        beaten = np.triu(probiou(members, members) > iou, 1).any(axis=0)
        kept[found.classes == kind] = ~beaten
    return found.select(kept).select(slice(limit))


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


def _gaussians(found: Detections) -> Tuple[Array, Array]:
    """Each box's mean, and the xx, xy and yy of its covariance."""
    assert found.corners is not None
    centres = found.corners.mean(axis=1, dtype=np.float64)
    x, y = np.moveaxis(found.corners - centres[:, None], -1, 0)
    # A rectangle's area has a third of the covariance of its corners.
    return centres, np.stack([x * x, x * y, y * y], -1).mean(axis=1) / 3


def _determinant(spread: Array) -> Array:
    return np.asarray((spread[..., 0] * spread[..., 2] - spread[..., 1] ** 2).clip(min=1e-30))
