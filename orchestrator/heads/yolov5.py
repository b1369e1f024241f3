"""(boxes, 5 + classes): centre, size, objectness, then a probability for each class."""

from orchestrator.arrays import Array, np
from orchestrator.heads.ultralytics import LETTERBOX, UltralyticsHead


class Yolov5Head(UltralyticsHead):
    layout = "yolov5"
    presets = {"yolov5": LETTERBOX}
    deepstream_parser = "parse_yolov5"
    field_axis = -1
    first_class = 5

    def scores(self, rows: Array) -> Array:
        return np.asarray(super().scores(rows) * rows[:, 4:5])


HEAD = Yolov5Head()
