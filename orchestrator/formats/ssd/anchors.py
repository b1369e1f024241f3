"""The anchors that an `ssd_anchor_generator` lays over the feature maps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.arrays import Array
from orchestrator.formats.ssd.pipeline_config import AnchorSettings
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


def generate_anchors(settings: AnchorSettings, maps: Sequence[FeatureMap], size: Size) -> Array:
    """Rows of ymin, xmin, ymax, xmax. Raises ValueError if the settings are for other maps."""
    layers = _boxes(settings)
    wanted, found = [len(boxes) for boxes in layers], [m.anchors_per_cell for m in maps]
    if wanted != found:
        raise ValueError(f"its maps have {found} anchors a cell, and the settings give {wanted}")
    image = np.array([size.height, size.width])
    base = np.array(settings.base_size) * image.min() / image
    rows = []
    for index, (boxes, grid) in enumerate(zip(layers, maps, strict=True)):
        cells = np.array([grid.height, grid.width])
        stride = settings.strides[index] / image if settings.strides else 1 / cells
        offset = settings.offsets[index] / image if settings.offsets else stride / 2
        centres = np.indices((grid.height, grid.width)).reshape(2, -1).T * stride + offset
        halves = np.array([(s / math.sqrt(r), s * math.sqrt(r)) for s, r in boxes]) * base / 2
        corners = [centres[:, None] - halves, centres[:, None] + halves]
        rows.append(np.concatenate(corners, axis=2).reshape(-1, 4))
    return np.concatenate(rows)


def anchors_differ(first: Array, second: Array) -> str | None:
    """Describe the first anchor on which two sets of the same length disagree."""
    wrong = np.flatnonzero(~(np.abs(first - second) <= TOLERANCE).all(axis=1))
    if not wrong.size:
        return None
    one, other = (np.round(rows[wrong[0]], 4).tolist() for rows in (first, second))
    return f"anchor {wrong[0]} is {one}, and the settings give {other}"


def _boxes(settings: AnchorSettings) -> list[list[tuple[float, float]]]:
    """For each feature map, the scale and aspect ratio of each anchor in a cell."""
    layers = []
    for scale, following in zip(settings.scales, (*settings.scales[1:], 1.0), strict=True):
        boxes = [(scale, ratio) for ratio in settings.aspect_ratios]
        if settings.interpolated_ratio > 0:
            boxes.append((math.sqrt(scale * following), settings.interpolated_ratio))
        layers.append(boxes)
    if settings.reduce_lowest_layer:
        layers[0] = [(0.1, 1.0), (settings.scales[0], 2.0), (settings.scales[0], 0.5)]
    return layers
