"""(4 + classes, boxes): centre, size, then a score for each class."""

from orchestrator.heads.ultralytics import LETTERBOX, UltralyticsHead


class Yolov8Head(UltralyticsHead):
    layout = "yolov8"
    presets = {"yolov8": LETTERBOX}
    deepstream_parser = "parse_yolov8"
    field_axis = -2
    first_class = 4


HEAD = Yolov8Head()
