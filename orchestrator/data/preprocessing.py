"""Turning image files into input tensors, as users' inference programs do."""

import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from orchestrator.arrays import Array
from orchestrator.errors import InputError
from orchestrator.options import Preprocessing, Size

MAX_IMAGE_BYTES = 256 << 20
MAX_PIXELS = 128_000_000
MAX_CROPPED_ASPECT = 100

_JPEG_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])")  # Those that a length follows.
_JPEG_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


@dataclass(frozen=True)
class InputImage:
    """An image at the network's size."""

    pixels: Array
    """uint8, in the input's axes and colour order, with no batch axis."""
    placement: tuple[float, float, float, float]
    """Left, top, width and height of the original, as fractions of the network's input."""
    original: Size


def load_image(path: Path, preprocessing: Preprocessing, shape: tuple[int, ...]) -> InputImage:
    """Read and resize one image for an input of `shape`, which includes the batch axis."""
    if preprocessing.axes == "nchw":
        channels, height, width = shape[-3:]
    else:
        height, width, channels = shape[-3:]
    image = read_image(path, channels)
    short, long = sorted(image.shape[:2])
    # Cropping first enlarges the whole image until its short side fills the input.
    if preprocessing.resize == "crop" and long > MAX_CROPPED_ASPECT * short:
        raise InputError(f"{path} is too long and thin to crop.", "Replace or remove it.")
    pixels, placement = _resize(image, width, height, preprocessing)
    if channels == 3 and preprocessing.color == "rgb":
        pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
    pixels = pixels.reshape(height, width, channels)
    if preprocessing.axes == "nchw":
        pixels = pixels.transpose(2, 0, 1)
    return InputImage(pixels, placement, Size(image.shape[1], image.shape[0]))


def normalisation(preprocessing: Preprocessing) -> tuple[Array, Array]:
    """Mean and scale, shaped to broadcast over an image or a batch."""
    shape = (-1, 1, 1) if preprocessing.axes == "nchw" else (-1,)
    return (
        np.asarray(preprocessing.mean, np.float32).reshape(shape),
        np.asarray(preprocessing.scale, np.float32).reshape(shape),
    )


def normalise(pixels: Array, preprocessing: Preprocessing) -> Array:
    mean, scale = normalisation(preprocessing)
    return np.ascontiguousarray((pixels.astype(np.float32) - mean) * scale)


def read_image(path: Path, channels: int = 3) -> Array:
    """As `cv2.imread` gives it: BGR, or grey."""
    if channels not in (1, 3):
        raise InputError(
            f"The model takes {channels} channels, but a picture gives 1 or 3.",
            "Leave out --samples, and give --calib a calibration cache.",
        )
    try:
        # These modes apply EXIF rotation, drop alpha and reduce 16 bits to 8, as cv2.imread does.
        mode = cv2.IMREAD_GRAYSCALE if channels == 1 else cv2.IMREAD_COLOR
        image = cv2.imdecode(np.frombuffer(_read_within_limits(path), np.uint8), mode)
    except (OSError, struct.error, cv2.error):
        image = None
    if image is None:
        raise InputError(f"{path} is not a readable picture.", "Replace or remove it.")
    return image


def _read_within_limits(path: Path) -> bytes:
    if path.stat().st_size > MAX_IMAGE_BYTES:
        raise InputError(f"{path} is over {MAX_IMAGE_BYTES >> 20} MiB.", "Shrink or remove it.")
    content = path.read_bytes()
    if math.prod(_declared_sides(content)) > MAX_PIXELS:
        raise InputError(f"{path} has over {MAX_PIXELS:,} pixels.", "Shrink or remove it.")
    return content


def _declared_sides(content: bytes) -> tuple[int, ...]:
    """From the header, as a small file can unpack to gigabytes and OpenCV cannot be asked."""
    if content.startswith(b"\x89PNG"):
        return struct.unpack_from(">II", content, 16)
    at = 2
    while content.startswith(b"\xff\xd8") and (marker := _JPEG_MARKER.search(content, at)):
        if marker[1][0] in _JPEG_FRAME_MARKERS:
            return struct.unpack_from(">HH", content, marker.end() + 3)
        at = marker.end() + struct.unpack_from(">H", content, marker.end())[0]
    return ()


def _resize(
    image: Array, width: int, height: int, preprocessing: Preprocessing
) -> tuple[Array, tuple[float, float, float, float]]:
    if preprocessing.resize == "stretch":
        return cv2.resize(image, (width, height)), (0.0, 0.0, 1.0, 1.0)
    ratios = (width / image.shape[1], height / image.shape[0])
    is_letterbox = preprocessing.resize in ("letterbox", "pad")
    zoom = min(ratios) if is_letterbox else max(ratios) / preprocessing.crop_fraction
    whole = int if preprocessing.resize == "pad" else round  # YOLOX truncates.
    new_height, new_width = (max(1, whole(side * zoom)) for side in image.shape[:2])
    resized = cv2.resize(image, (new_width, new_height))
    left, top = (width - new_width) // 2, (height - new_height) // 2
    if preprocessing.resize == "pad":
        left = top = 0
    pixels: Array
    if is_letterbox:
        pixels = np.full((height, width, *image.shape[2:]), preprocessing.fill, np.uint8)
        pixels[top : top + new_height, left : left + new_width] = resized
    else:
        pixels = resized[-top : height - top, -left : width - left]
    return pixels, (left / width, top / height, new_width / width, new_height / height)
