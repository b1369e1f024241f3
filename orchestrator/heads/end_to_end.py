"""(rows, 6): x1, y1, x2, y2 in pixels, a score and a class. No NMS is left to do.

YOLOv10, YOLO26 and exports with `nms=True`. Their other tasks add values after the class.
"""

from collections.abc import Sequence

from orchestrator.arrays import Array
from orchestrator.heads.base import Shapes
from orchestrator.heads.detections import NMS_THRESHOLD, Detections
from orchestrator.heads.ultralytics import LETTERBOX, Yolov8Head
from orchestrator.options import Size

ROW_LENGTH = 6


class EndToEndHead(Yolov8Head):
    layout = "end_to_end"
    presets = {"yolov10": LETTERBOX}
    deepstream_parser = "parse_end_to_end"
    includes_nms = True
    field_axis = -1
    min_overlap = NMS_THRESHOLD  # The two sides may have kept different boxes of one object.

    def fits(self, shape: Sequence[int]) -> bool:
        return len(shape) == 2 and shape[1] == ROW_LENGTH + self.task_values

    def class_count(self, shapes: Shapes) -> int | None:
        return None

    def decode_boxes(self, rows: Array, size: Size) -> Detections:
        return Detections(rows[:, :4] / (*size, *size), rows[:, 4], rows[:, 5].round().astype(int))

    def fields(self, output: Array) -> dict[str, Array]:
        return super().fields(output) | {"scores": output[..., 4], "class": output[..., 5]}
