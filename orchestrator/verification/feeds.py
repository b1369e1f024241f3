"""The inputs that an engine is run on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from orchestrator.arrays import Array, Tensors
from orchestrator.data.batches import Batcher
from orchestrator.data.constants import constant_tensors
from orchestrator.data.files import list_images, spread_samples
from orchestrator.data.preprocessing import normalise
from orchestrator.formats.base import Model
from orchestrator.graph.graph import TensorSpec
from orchestrator.options import Preprocessing, Size

_UNFIXED_BATCH = 2
_IMAGE_CHANNELS = (1, 3)

Shapes = Mapping[str, tuple[int, ...]]
Samples = Path | list[Path] | None
"""A folder, or the images themselves."""


@dataclass(frozen=True)
class Feed:
    tensors: Tensors
    """The images first, if it has any."""
    images: int = 0
    """How many rows of the batch are the user's own images."""

    @property
    def batch(self) -> int:
        return next((len(tensor) for tensor in self.tensors.values() if tensor.ndim), 1)

    def size(self, preprocessing: Preprocessing | None) -> Size:
        """The width and height of the first input. It means nothing if that is not an image."""
        shape = (1, 1, 1, *next((tensor.shape for tensor in self.tensors.values()), ()))
        return (preprocessing or Preprocessing()).size_of(shape)


def make_feeds(model: Model, inputs: Sequence[TensorSpec], samples: Samples) -> list[Feed]:
    """Generated inputs at the usual shape and at the ends of any range, then the samples."""
    random, variants = np.random.default_rng(0), _shape_variants(model, inputs)
    feeds = [_generated_feed(model, inputs, each, model.preprocessing, random) for each in variants]
    if samples and model.preprocessing:
        spread = spread_samples(list_images(samples) if isinstance(samples, Path) else samples)
        (name, image), *constants = feeds[0].tensors.items()
        batcher = Batcher(name, image.shape, image.dtype.name, model.preprocessing, dict(constants))
        for number, tensors in enumerate(batcher.batches(spread)):
            feeds.append(Feed(tensors, min(len(image), len(spread) - number * len(image))))
    return feeds


def raw_pixel_feeds(model: Model, inputs: Sequence[TensorSpec]) -> list[Feed]:
    """Images from 0 to 255, for a model that seems to take images and does not say how.

    There is one for each shape, and last another for the first shape.
    """
    variants = _shape_variants(model, inputs)
    images = [
        variants[0][spec.name]
        for spec in inputs
        if len(spec.shape) == 4 and spec.dtype.startswith("float")
    ]
    if model.preprocessing or not images:
        return []
    if all(shape[1] in _IMAGE_CHANNELS for shape in images):
        unscaled = Preprocessing()
    elif all(shape[3] in _IMAGE_CHANNELS for shape in images):
        unscaled = Preprocessing(axes="nhwc")
    else:
        return []
    random = np.random.default_rng(0)
    return [_generated_feed(model, inputs, s, unscaled, random) for s in (*variants, variants[0])]


def _shape_variants(model: Model, inputs: Sequence[TensorSpec]) -> list[Shapes]:
    variants: list[Shapes] = []
    for end in ("opt", "min", "max"):
        if (shapes := {spec.name: _shape(model, spec, end) for spec in inputs}) not in variants:
            variants.append(shapes)
    return variants


def _shape(model: Model, spec: TensorSpec, end: str) -> tuple[int, ...]:
    if shapes := model.profile.get(spec.name):
        return tuple(getattr(shapes, end))
    return tuple(size or min(_UNFIXED_BATCH, model.settings.get("batch", 1)) for size in spec.shape)


def _generated_feed(
    model: Model,
    inputs: Sequence[TensorSpec],
    shapes: Shapes,
    preprocessing: Preprocessing | None,
    random: np.random.Generator,
) -> Feed:
    feed = Feed(
        {
            spec.name: _generated(shapes[spec.name], spec.dtype, preprocessing, random)
            for spec in inputs
            if spec.name not in model.constants
        }
    )
    constants = constant_tensors(model.constants, inputs, shapes, feed.size(preprocessing))
    return Feed(feed.tensors | constants)


def _generated(
    shape: tuple[int, ...],
    dtype: str,
    preprocessing: Preprocessing | None,
    random: np.random.Generator,
) -> Array:
    if preprocessing and len(shape) == 4:
        return normalise(_generated_images(shape, preprocessing, random), preprocessing).astype(
            dtype
        )
    return noise(shape, dtype, random)


def noise(shape: tuple[int, ...], dtype: str, random: np.random.Generator) -> Array:
    if np.dtype(dtype).kind == "f":
        return np.asarray(random.random(shape), dtype)
    # 0 and 1 are valid as indices, masks and token ids alike.
    return np.asarray(random.integers(0, 256 if dtype == "uint8" else 2, shape), dtype)


def _generated_images(
    shape: tuple[int, ...], preprocessing: Preprocessing, random: np.random.Generator
) -> Array:
    """Soft patches with some grain: white noise would average out in the first layers."""
    is_planar = preprocessing.axes == "nchw"
    batch, channels, height, width = shape if is_planar else (shape[0], shape[3], *shape[1:3])
    coarse = random.uniform(0, 224, (batch * channels, 8, 8)).astype(np.float32)
    planes = np.stack([cv2.resize(plane, (width, height)) for plane in coarse])
    pixels: Array = (planes + random.uniform(0, 31, planes.shape)).astype(np.uint8)
    pixels = pixels.reshape(batch, channels, height, width)
    return pixels if is_planar else pixels.transpose(0, 2, 3, 1)
