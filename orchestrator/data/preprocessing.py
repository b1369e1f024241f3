"""Turning image files into input tensors, as the runtime does with frames."""

import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from orchestrate_runtime.frames import InputFormat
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
    original: Size


def input_format(preprocessing: Preprocessing, shape: tuple[int, ...]) -> InputFormat:
    """The runtime's preprocessing, for an input of that shape."""
    return InputFormat.of(dict(preprocessing), shape)


def load_image(path: Path, preprocessing: Preprocessing, shape: tuple[int, ...]) -> InputImage:
    """Read and resize one image for an input of `shape`, which includes the batch axis."""
    form = input_format(preprocessing, shape)
    image = read_image(path, form.channels)
    short, long = sorted(image.shape[:2])
    # Cropping first enlarges the whole image until its short side fills the input.
    if preprocessing.resize == "crop" and long > MAX_CROPPED_ASPECT * short:
        raise InputError(f"{path} is too long and thin to crop.", "Replace or remove it.")
    return InputImage(form.arrange(form.fit(image)), Size(image.shape[1], image.shape[0]))


def normalise(pixels: Array, preprocessing: Preprocessing) -> Array:
    form = input_format(preprocessing, pixels.shape)
    return form.normalise(pixels, np.empty(pixels.shape, np.float32))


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
