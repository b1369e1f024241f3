"""(boxes, 5 + classes): centre and size in pixels, objectness, then each class's probability."""

from orchestrator.heads.ultralytics import LETTERBOX, Yolov8Head


class Yolov5Head(Yolov8Head):
    layout = "yolov5"
    presets = {"yolov5": LETTERBOX}
    deepstream_parser = "parse_yolov5"
