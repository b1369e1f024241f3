"""What turns an SSD's predictions into detections. A graph and a pipeline config both say it."""

from dataclasses import dataclass
from typing import Literal

ScoreFunction = Literal["identity", "sigmoid", "softmax"]

MAX_DETECTIONS = 3840  # TensorRT's limit for TopK, which is under that of its NMS plugins.


@dataclass(frozen=True)
class BoxScales:
    """What the predicted offsets are divided by."""

    y: float
    x: float
    height: float
    width: float

    def __post_init__(self) -> None:
        if not all(1e-3 <= scale <= 1e3 for scale in (self.y, self.x, self.height, self.width)):
            raise ValueError("each scale of the box coder must be from 0.001 to 1000")

    def __str__(self) -> str:
        return f"y {self.y:g}, x {self.x:g}, height {self.height:g}, width {self.width:g}"


@dataclass(frozen=True)
class Scoring:
    function: ScoreFunction
    logit_scale: float = 1.0
    """What the logits are first divided by."""
    with_background: bool = True
    """Whether the function sees the background's logit. The 2017 exporter drops it first."""

    def __post_init__(self) -> None:
        if not 1e-3 <= self.logit_scale <= 1e3:
            raise ValueError("the logit scale must be from 0.001 to 1000")

    def __str__(self) -> str:
        scale = f" of logits / {self.logit_scale:g}" if self.logit_scale != 1 else ""
        return self.function + scale


@dataclass(frozen=True)
class Suppression:
    """The settings of non-maximum suppression."""

    score_threshold: float
    iou_threshold: float
    max_detections: int
    clips_first: bool = True
    """Whether boxes are clipped to the image before they are compared, or only afterwards."""

    def __post_init__(self) -> None:
        if not (0 <= self.score_threshold < 1e6 and 0 < self.iou_threshold <= 1):
            raise ValueError("NMS needs a score threshold from 0, and an IoU above 0 and up to 1")
        if not 0 < self.max_detections <= MAX_DETECTIONS:
            raise ValueError(f"max_total_detections must be from 1 to {MAX_DETECTIONS}")


def tidy(value: float) -> float:
    """The number that someone wrote, without the noise of float32."""
    return float(f"{value:.5g}")
