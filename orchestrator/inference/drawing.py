"""Drawing one image's results on it."""

import colorsys
from pathlib import Path

import cv2
import numpy as np

from orchestrator.arrays import Array
from orchestrator.data.preprocessing import read_image
from orchestrator.files import replacing
from orchestrator.heads.pose import VISIBLE_SCORE
from orchestrator.inference.results import Detection, ImageResult

Color = tuple[int, ...]

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_BLACK, _WHITE = (0, 0, 0), (255, 255, 255)
_GOLDEN_RATIO = 0.618034  # Steps of it keep any number of hues apart.


def draw(result: ImageResult, destination: Path) -> None:
    canvas = read_image(result.path)
    thickness = max(2, round(max(canvas.shape) / 500))
    weakest_first = (result.detections or [])[::-1]
    for detection in weakest_first:
        _draw_shapes(canvas, detection, thickness)
    for detection in weakest_first:
        text, color = f"{detection.name} {detection.score:.2f}", _color_of(detection.class_id)
        outline = _outline(detection)
        left, top = outline[outline[:, 1].argmin()].tolist()
        _label(canvas, text, left, top, color, thickness)
    bottom = 0
    for _, name, probability in result.top_classes:
        bottom += _label_height(thickness)
        _label(canvas, f"{name} {probability:.2f}", 0, bottom, _WHITE, thickness)
    with replacing(destination) as stream:
        stream.write(cv2.imencode(destination.suffix, canvas)[1].tobytes())


def _draw_shapes(canvas: Array, detection: Detection, thickness: int) -> None:
    color = _color_of(detection.class_id)
    if mask := detection.mask:
        region = canvas[mask.region]
        region[mask.pixels] = region[mask.pixels] // 2 + np.array(color, np.uint8) // 2
    cv2.polylines(canvas, [_outline(detection)], True, color, thickness, cv2.LINE_AA)
    for x, y, score in () if detection.keypoints is None else detection.keypoints.tolist():
        if score >= VISIBLE_SCORE:
            for radius, fill in ((2 * thickness + 1, _BLACK), (2 * thickness, color)):
                cv2.circle(canvas, (round(x), round(y)), radius, fill, cv2.FILLED, cv2.LINE_AA)


def _outline(detection: Detection) -> Array:
    upright = detection.box[[[0, 1], [2, 1], [2, 3], [0, 3]]]
    corners = upright if detection.corners is None else detection.corners
    return np.asarray(corners.clip(-1e6, 1e6).round(), np.int32)


def _label_height(thickness: int) -> int:
    return 9 * thickness


def _label(canvas: Array, text: str, left: int, bottom: int, color: Color, thickness: int) -> None:
    """Black text on `color`, moved as far as needed to lie within the image."""
    scale, weight, height = thickness / 4.5, max(1, thickness // 2), _label_height(thickness)
    text = text.encode("ascii", "replace").decode()  # OpenCV's fonts have nothing else.
    width = cv2.getTextSize(text, _FONT, scale, weight)[0][0] + 2 * thickness
    left, bottom = max(min(left, canvas.shape[1] - width), 0), max(bottom, height)
    cv2.rectangle(canvas, (left, bottom - height), (left + width, bottom), color, cv2.FILLED)
    origin = (left + thickness, bottom - 2 * thickness - 1)
    cv2.putText(canvas, text, origin, _FONT, scale, _BLACK, weight, cv2.LINE_AA)


def _color_of(kind: int) -> Color:
    rgb = colorsys.hsv_to_rgb((0.15 + kind * _GOLDEN_RATIO) % 1, 0.6, 1)
    return tuple(round(255 * part) for part in reversed(rgb))
