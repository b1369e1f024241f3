"""Rows of 7, as tensorrt_demos' YOLO plugin writes them. Boxes are fractions of the input."""

from orchestrator.arrays import Array
from orchestrator.heads.detector import DetectorHead

COLUMNS = ("left", "top", "width", "height", "objectness", "class", "class probability")


class DarknetHead(DetectorHead):
    layout = "darknet"
    deepstream_parser = "parse_darknet"

    def fields(self, output: Array) -> dict[str, Array]:
        return dict(zip(COLUMNS, output.reshape(-1, len(COLUMNS)).T, strict=True))
