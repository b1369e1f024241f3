"""(rows, 6): x1, y1, x2, y2 in pixels, a score and a class. No NMS is left to do.

YOLOv10, YOLO26 and exports with `nms=True`. Their other tasks add values after the class.
"""

from orchestrator.arrays import Array
from orchestrator.heads.base import Shapes
from orchestrator.heads.detections import NMS_THRESHOLD
from orchestrator.heads.ultralytics import LETTERBOX, Yolov8Head

ROW_LENGTH = 6


class EndToEndHead(Yolov8Head):
    layout = "end_to_end"
    presets = {"yolov10": LETTERBOX}
    deepstream_parser = "parse_end_to_end"
    min_overlap = NMS_THRESHOLD  # The two sides may have kept different boxes of one object.

    def class_count(self, shapes: Shapes) -> int | None:
        return None

    def fields(self, output: Array) -> dict[str, Array]:
        return super().fields(output) | {"scores": output[..., 4], "class": output[..., 5]}
