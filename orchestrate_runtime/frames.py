"""How a frame becomes an engine's input, and where it then lies in that input."""

from functools import lru_cache
from typing import Any, Mapping, NamedTuple, Optional, Sequence, Tuple, Union

from orchestrate_runtime.arrays import Array, np

GREY_WEIGHTS = (0.114, 0.587, 0.299)
"""Of blue, green and red, as in OpenCV."""

WidthHeight = Tuple[int, int]
Fractions = Tuple[float, float, float, float]
"""Left, top, width and height, as fractions of an input."""


class Region(NamedTuple):
    """The resized frame, in the input's pixels. With a crop it reaches past the input's edges."""

    left: int
    top: int
    width: int
    height: int


class InputFormat(NamedTuple):
    """An input's size, and a manifest's `preprocessing`."""

    width: int
    height: int
    channels: int
    resize: str
    color: str
    mean: Union[float, Sequence[float]]
    scale: Union[float, Sequence[float]]
    axes: str
    fill: int
    crop_fraction: float

    @classmethod
    def of(cls, preprocessing: Mapping[str, Any], shape: Sequence[int]) -> "InputFormat":
        if preprocessing["axes"] == "nchw":
            channels, height, width = shape[-3:]
        else:
            height, width, channels = shape[-3:]
        return cls(width, height, channels, *(preprocessing[name] for name in cls._fields[3:]))

    @property
    def size(self) -> WidthHeight:
        return self.width, self.height

    def region(self, frame: WidthHeight) -> Region:
        if self.resize == "stretch":
            return Region(0, 0, self.width, self.height)
        ratios = (self.width / frame[0], self.height / frame[1])
        zoom = max(ratios) / self.crop_fraction if self.resize == "crop" else min(ratios)
        if self.resize == "pad":  # YOLOX truncates.
            return Region(0, 0, max(1, int(frame[0] * zoom)), max(1, int(frame[1] * zoom)))
        width, height = (max(1, round(side * zoom)) for side in frame)
        return Region((self.width - width) // 2, (self.height - height) // 2, width, height)

    def placement(self, frame: WidthHeight) -> Fractions:
        left, top, width, height = self.region(frame)
        return left / self.width, top / self.height, width / self.width, height / self.height

    def fit(self, frame: Array, out: Optional[Array] = None) -> Array:
        """The frame at the input's size, still as uint8 with its own channels."""
        if out is None:
            out = np.empty((self.height, self.width, *frame.shape[2:]), np.uint8)
        left, top, width, height = self.region((frame.shape[1], frame.shape[0]))
        if (width, height) == self.size:
            return resize(frame, self.size, out)
        resized = resize(frame, (width, height))
        if self.resize == "crop":
            out[...] = resized[-top : self.height - top, -left : self.width - left]
        else:
            out.fill(self.fill)
            out[top : top + height, left : left + width] = resized
        return out

    def arrange(self, pixels: Array) -> Array:
        """BGR or grey pixels, in the input's axes and order of colours."""
        if pixels.ndim == 3 and self.channels == 1:
            pixels = np.rint(pixels @ np.array(GREY_WEIGHTS, np.float32)).astype(np.uint8)
        if pixels.ndim == 2:
            pixels = pixels[..., None]
        elif self.color == "rgb":
            pixels = pixels[..., ::-1]
        return pixels.transpose(2, 0, 1) if self.axes == "nchw" else pixels

    def normalisation(self) -> Tuple[Array, Array]:
        """Mean and scale, shaped to broadcast over an image or a batch."""
        shape = (-1, 1, 1) if self.axes == "nchw" else (-1,)
        return (
            np.asarray(self.mean, np.float32).reshape(shape),
            np.asarray(self.scale, np.float32).reshape(shape),
        )

    def normalise(self, pixels: Array, out: Array) -> Array:
        """Write `(pixels - mean) * scale`, computed in FP32, into `out`."""
        mean, scale = self.normalisation()
        values = out if out.dtype == np.float32 else np.empty(out.shape, np.float32)
        values[...] = pixels
        if mean.any():
            values -= mean
        if (scale != 1).any():
            values *= scale
        if values is not out:
            out[...] = values
        return out


class InputWriter:
    """Writes frames into an engine's input, through arrays that it keeps."""

    def __init__(self, form: InputFormat) -> None:
        self._form = form
        self._resized = np.empty((form.height, form.width, 3), np.uint8)
        self._planes = np.empty((3, form.height, form.width), np.uint8)
        self._as_bgr = list(self._planes[:: -1 if form.color == "rgb" else 1])
        self._is_planar = form.axes == "nchw" and form.channels == 3
        self._is_as_given = (form.axes, form.color, form.channels) == ("nhwc", "bgr", 3) and (
            (form.mean, form.scale) == (0, 1)
        )

    def write(self, frame: Array, out: Array) -> None:
        form, cv2 = self._form, _opencv()
        if self._is_as_given and out.dtype == np.uint8:
            form.fit(frame, out)
            return
        pixels = form.fit(frame, self._resized if frame.ndim == 3 else None)
        if cv2 and self._is_planar:  # With numpy, the transposition takes four times as long.
            cv2.split(pixels, self._as_bgr)
            form.normalise(self._planes, out)
        else:
            form.normalise(form.arrange(pixels), out)


@lru_cache(maxsize=None)
def _opencv() -> Any:
    try:
        import cv2
    except ImportError:
        return None
    return cv2


def resize(frame: Array, size: WidthHeight, out: Optional[Array] = None) -> Array:
    """Bilinear, with no smoothing first. Without OpenCV it is slower, and within one grey level."""
    width, height = size
    cv2 = _opencv()
    if frame.shape[:2] == (height, width):
        resized = frame
    elif cv2:
        resized = cv2.resize(frame, size, dst=out)
    else:
        rows = (np.arange(height) + 0.5) * (frame.shape[0] / height) - 0.5
        columns = (np.arange(width) + 0.5) * (frame.shape[1] / width) - 0.5
        resized = (sample(frame, rows, columns) + np.float32(0.5)).astype(np.uint8)
    if out is None or resized is out:
        return resized
    out[...] = resized
    return out


def sample(image: Array, rows: Array, columns: Array) -> Array:
    """Bilinear values on a grid of fractional pixels. Beyond an edge, the edge repeats."""
    for axis, places in enumerate((rows, columns)):
        last = image.shape[axis] - 1
        places = places.clip(0, last)
        before = places.astype(np.intp)
        shares = (places - before).astype(np.float32).reshape(-1, *[1] * (image.ndim - axis - 1))
        first = image.take(before, axis).astype(np.float32)
        image = first + (image.take(np.minimum(before + 1, last), axis) - first) * shares
    return image
