"""Rows of 7, as tensorrt_demos' YOLO plugin writes them. Boxes are fractions of the input."""

import math
from collections.abc import Sequence

from orchestrator.arrays import Array, np
from orchestrator.heads.detections import Detections
from orchestrator.heads.detector import DetectorHead
from orchestrator.options import Size

COLUMNS = ("left", "top", "width", "height", "objectness", "class", "class probability")


class DarknetHead(DetectorHead):
    layout = "darknet"
    deepstream_parser = "parse_darknet"

    def fits(self, shape: Sequence[int]) -> bool:
        return math.prod(shape) % len(COLUMNS) == 0

    def decode(self, outputs: Sequence[Array], size: Size) -> Detections:
        rows = outputs[0].reshape(-1, len(COLUMNS))
        boxes = np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]])
        return Detections(boxes, rows[:, 4] * rows[:, 6], rows[:, 5].round().astype(int))

    def fields(self, output: Array) -> dict[str, Array]:
        return dict(zip(COLUMNS, output.reshape(-1, len(COLUMNS)).T, strict=True))
