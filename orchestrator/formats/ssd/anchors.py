"""The anchors that an `ssd_anchor_generator` lays over the feature maps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from orchestrator.arrays import Array
from orchestrator.formats.ssd.pipeline_config import AnchorRecipe
from orchestrator.options import Size

TOLERANCE = 1e-4


@dataclass(frozen=True)
class FeatureMap:
    height: int
    width: int
    anchors_per_cell: int

    @property
    def anchor_count(self) -> int:
        return self.height * self.width * self.anchors_per_cell


class _Box(NamedTuple):
    scale: float
    ratio: float


def generate_anchors(recipe: AnchorRecipe, maps: Sequence[FeatureMap], size: Size) -> Array:
    """Rows of ymin, xmin, ymax, xmax. Raises ValueError if the recipe is for other maps."""
    layers = _boxes(recipe)
    wanted, found = [len(boxes) for boxes in layers], [m.anchors_per_cell for m in maps]
    if wanted != found:
        raise ValueError(f"its maps have {found} anchors a cell, and the settings give {wanted}")
    image = np.array([size.height, size.width])
    base = np.array(recipe.base_size) * image.min() / image
    rows = []
    for index, (boxes, grid) in enumerate(zip(layers, maps, strict=True)):
        cells = np.array([grid.height, grid.width])
        stride = recipe.strides[index] / image if recipe.strides else 1 / cells
        offset = recipe.offsets[index] / image if recipe.offsets else stride / 2
        centres = np.indices((grid.height, grid.width)).reshape(2, -1).T * stride + offset
        halves = np.array([(s / math.sqrt(r), s * math.sqrt(r)) for s, r in boxes]) * base / 2
        corners = [centres[:, None] - halves, centres[:, None] + halves]
        rows.append(np.concatenate(corners, axis=2).reshape(-1, 4))
    return np.concatenate(rows)


def anchors_differ(first: Array, second: Array) -> str | None:
    """The first anchor on which two sets of the same length disagree, in words."""
    wrong = np.flatnonzero(~(np.abs(first - second) <= TOLERANCE).all(axis=1))
    if not wrong.size:
        return None
    one, other = (np.round(rows[wrong[0]], 4).tolist() for rows in (first, second))
    return f"anchor {wrong[0]} is {one}, and the settings give {other}"


def _boxes(recipe: AnchorRecipe) -> list[list[_Box]]:
    layers = []
    for scale, following in zip(recipe.scales, (*recipe.scales[1:], 1.0), strict=True):
        boxes = [_Box(scale, ratio) for ratio in recipe.aspect_ratios]
        if recipe.interpolated_ratio > 0:
            boxes.append(_Box(math.sqrt(scale * following), recipe.interpolated_ratio))
        layers.append(boxes)
    if recipe.reduce_lowest_layer:
        layers[0] = [_Box(0.1, 1.0), _Box(recipe.scales[0], 2.0), _Box(recipe.scales[0], 0.5)]
    return layers
