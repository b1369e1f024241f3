"""(boxes, 5 + classes): centre and size in pixels, objectness, then each class's probability."""

from orchestrator.arrays import Array, np
from orchestrator.heads.ultralytics import LETTERBOX, Yolov8Head


class Yolov5Head(Yolov8Head):
    layout = "yolov5"
    presets = {"yolov5": LETTERBOX}
    deepstream_parser = "parse_yolov5"
    field_axis = -1
    first_class = 5

    def scores(self, rows: Array) -> Array:
        return np.asarray(super().scores(rows) * rows[:, 4:5])
