"""What a model's outputs mean. Only this package knows one output layout from another."""

from orchestrator.heads import detr, end_to_end, oriented, pose, segment
from orchestrator.heads.base import Head
from orchestrator.heads.classes import ClassesHead
from orchestrator.heads.darknet import DarknetHead
from orchestrator.heads.ssd import SsdHead
from orchestrator.heads.ultralytics import Yolov8Head
from orchestrator.heads.yolov5 import Yolov5Head
from orchestrator.heads.yolox import YoloxHead
from orchestrator.options import Preset

_ALL = (
    DarknetHead(),
    Yolov5Head(),
    Yolov8Head(),
    SsdHead(),
    ClassesHead(),
    YoloxHead(),
    segment.SegmentHead(),
    pose.PoseHead(),
    oriented.OrientedHead(),
    end_to_end.EndToEndHead(),
    segment.EndToEndSegmentHead(),
    pose.EndToEndPoseHead(),
    oriented.EndToEndOrientedHead(),
    detr.RtDetrHead(),
    detr.RtDetrScoresHead(),
    detr.DetrHead(),
    detr.DetrSigmoidHead(),
    detr.DetrDecodedHead(),
)
HEADS: dict[str, Head] = {str(head.layout): head for head in _ALL}
RAW = Head()


def head_for(layout: str | None) -> Head:
    """With no layout, or one from a later version's manifest, the outputs are plain tensors."""
    return HEADS.get(layout or "", RAW)


def head_of_preset(preset: Preset) -> Head:
    """A variant inherits the presets of its base, which is listed first and `adapt`s to it."""
    return next(head for head in HEADS.values() if preset in head.presets)
