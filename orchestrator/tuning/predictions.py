"""A variant's outputs in a form that compares across input sizes."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from orchestrate_runtime.detections import Detections
from orchestrator.arrays import Array, Tensors
from orchestrator.building.engine_io import EngineIO
from orchestrator.heads.detector import DetectorHead
from orchestrator.heads.matching import LOWEST_SCORE, MAX_SCORED_DETECTIONS

Prediction = Detections | Tensors
"""For one image: a detector's boxes, as fractions of the original, or another model's outputs."""


def predictions(
    io: EngineIO, images: Sequence[Path], outputs: Iterable[Tensors]
) -> Iterator[Prediction]:
    for image, own in zip(images, outputs, strict=True):
        if not isinstance(io.head, DetectorHead):
            yield own
            continue
        finite = {k: np.nan_to_num(v, posinf=6e4, neginf=-6e4) for k, v in own.items()}
        found = io.head.detect(finite, io.batcher.size, LOWEST_SCORE, limit=MAX_SCORED_DETECTIONS)
        yield Detections(on_original(io, found.boxes, image), found.scores, found.classes)


def on_original(io: EngineIO, boxes: Array, image: Path) -> Array:
    """Undo the letterbox or crop, which differs from one input size to another."""
    left, top, width, height = io.batcher.placement(image)
    return np.asarray((boxes - (left, top, left, top)) / (width, height, width, height))
