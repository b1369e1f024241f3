"""Feeding image files to a network, a batch at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from orchestrate_runtime.frames import Fractions
from orchestrator.arrays import Tensors, item_of
from orchestrator.data.preprocessing import InputImage, input_format, load_image, normalise
from orchestrator.events import SILENT, Reporter
from orchestrator.files import replacing
from orchestrator.options import Preprocessing, Size

MAX_FEED_BYTES = 1 << 30
"""Images travel to the target as tensors, and a Jetson's disk is small."""


@dataclass(frozen=True)
class Batcher:
    name: str
    shape: tuple[int, ...]
    dtype: str
    preprocessing: Preprocessing
    constants: Tensors = field(default_factory=dict)
    """The other inputs, which are the same for every batch."""
    _originals: dict[Path, Size] = field(default_factory=dict, init=False, compare=False)

    @property
    def size(self) -> Size:
        return self.preprocessing.size_of(self.shape)

    def images_per_job(self, value_bytes: int = 4) -> int:
        return max(1, MAX_FEED_BYTES // (value_bytes * math.prod(self.shape[1:])))

    def load(self, path: Path) -> InputImage:
        image = load_image(path, self.preprocessing, self.shape)
        self._originals[path] = image.original
        return image

    def original_size(self, path: Path) -> Size:
        """An image that has been loaded is not decoded again."""
        return self._originals.get(path) or self.load(path).original

    def placement(self, path: Path) -> Fractions:
        """Left, top, width and height of the original, as fractions of the input."""
        return input_format(self.preprocessing, self.shape).placement(self.original_size(path))

    def batches(self, paths: Sequence[Path], reporter: Reporter = SILENT) -> Iterator[Tensors]:
        """Whole batches: the last one repeats its images if they run out."""
        for start in range(0, len(paths), self.shape[0]):
            reporter.progress(start / len(paths))
            yield self.feed([self.load(path) for path in paths[start : start + self.shape[0]]])

    def feed(self, images: Sequence[InputImage]) -> Tensors:
        pixels = np.resize(np.stack([image.pixels for image in images]), self.shape)
        batch = normalise(pixels, self.preprocessing).astype(self.dtype, copy=False)
        return {self.name: batch, **self.constants}

    def by_image(self, batches: Iterable[Tensors], count: int) -> Iterator[Tensors]:
        """Split batched outputs by image."""
        size = self.shape[0]
        for number, outputs in enumerate(batches):
            for index in range(min(size, count - number * size)):
                yield item_of(outputs, index, size)

    def run(
        self, network: Callable[[Tensors], Tensors], paths: Sequence[Path]
    ) -> Iterator[Tensors]:
        return self.by_image(map(network, self.batches(paths)), len(paths))

    def write_pixels(self, paths: Sequence[Path], destination: Path) -> tuple[list[Any], list[Any]]:
        """Write a job's calibration pixels, and return the mean and scale that go with them."""
        header = {"descr": "|u1", "fortran_order": False, "shape": (len(paths), *self.shape[1:])}
        with replacing(destination) as stream:
            np.lib.format.write_array_header_1_0(stream, header)
            for path in paths:
                stream.write(self.load(path).pixels.tobytes())
        mean, scale = input_format(self.preprocessing, self.shape).normalisation()
        return mean.tolist(), scale.tolist()
