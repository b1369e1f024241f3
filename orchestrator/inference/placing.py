"""Taking detections from the network's input back to the original image."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from orchestrator.arrays import Array
from orchestrator.data.preprocessing import InputImage
from orchestrator.heads.detections import Detections
from orchestrator.inference.results import Detection, Mask


def place(found: Detections, image: InputImage, names: Sequence[str]) -> list[Detection]:
    """Boxes and keypoints are clipped to the image. Corners are not, so they stay a rectangle."""
    logits = None if found.coefficients is None else found.mask_logits()
    placed = []
    for row, (kind, score) in enumerate(zip(found.classes.tolist(), found.scores, strict=True)):
        box = _to_pixels(found.boxes[row].reshape(2, 2), image).clip(0, image.original).ravel()
        keypoints = corners = mask = None
        if found.keypoints is not None:
            points = _to_pixels(found.keypoints[row, :, :2], image).clip(0, image.original)
            keypoints = np.hstack([points, found.keypoints[row, :, 2:]])
        if found.corners is not None:
            corners = _to_pixels(found.corners[row], image)
        if logits is not None and not (mask := _mask(logits[row], box, image)).area:
            continue
        name = name_of(kind, names)
        placed.append(Detection(kind, name, float(score), box, keypoints, corners, mask))
    return placed


def name_of(kind: int, names: Sequence[str]) -> str:
    return (names[kind] if 0 <= kind < len(names) else "") or str(kind)


def _to_pixels(points: Array, image: InputImage) -> Array:
    corner, extent = image.placement[:2], image.placement[2:]
    return np.asarray((np.nan_to_num(points) - corner) / extent * image.original)


def _mask(logits: Array, box: Array, image: InputImage) -> Mask:
    """The logits are interpolated before they are thresholded, which gives smooth edges."""
    left, top, right, bottom = map(math.ceil, box)
    if right <= left or bottom <= top:
        return Mask(left, top, np.zeros((0, 0), bool))
    sides = np.array(logits.shape[::-1])
    step = sides * image.placement[2:] / image.original
    # From the centre of the box's first pixel to the prototypes' pixels.
    start = sides * image.placement[:2] + (np.array([left, top]) + 0.5) * step - 0.5
    inside = cv2.warpAffine(
        logits,
        np.column_stack([np.diag(step), start]),
        (right - left, bottom - top),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return Mask(left, top, inside > 0)
