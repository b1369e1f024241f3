"""What the manifest records about an INT8 build."""

from typing import Literal

from orchestrator.checks import Check
from orchestrator.heads.metrics import Accuracy
from orchestrator.values import Record

CalibrationSource = Literal["tensorrt", "host", "cache"]


class CalibrationRecord(Record):
    key: str
    source: CalibrationSource
    """TensorRT's calibrator, the host's, or the user's cache."""
    pictures: int
    reused: bool
    """Whether the scales were already stored, so that this build did not calibrate."""


class Int8Report(Record):
    status: Literal["passed", "failed", "not_run"]
    reason: str | None = None
    """Why the gate did not run."""
    judged_on: Literal["engine", "onnxruntime"] | None = None
    """`onnxruntime` ran the Q/DQ graph in place of an engine that could not be run."""
    accuracy: Accuracy | None = None
    max_drop: float
    builds: int
    calibration: CalibrationRecord
    fp16_layers: tuple[str, ...] = ()
    """The layers kept out of INT8: any heads, then the most sensitive first."""
    convolutions: int | None = None
    int8_convolutions: int | None = None
    int8_share: float | None = None
    share_source: Literal["inspector", "graph"] | None = None
    """`graph` counts Q/DQ nodes, where no inspector saw what TensorRT made of them."""

    @property
    def summary(self) -> str:
        if accuracy := self.accuracy:
            subject = "the engine" if self.judged_on == "engine" else "the Q/DQ graph on the CPU"
            parts = [
                f"On {accuracy.pictures} held-out pictures {subject} drops {accuracy.drop:.2f} "
                f"points from FP32, against a budget of {self.max_drop:g} ({accuracy.summary})"
            ]
        else:
            parts = [f"INT8 accuracy was not measured: {self.reason}"]
        if self.share_source:
            parts.append(
                f"{self.int8_convolutions} of {self.convolutions} convolutions are in INT8, "
                f"by the {self.share_source}"
            )
        if self.fp16_layers:
            parts.append(f"layers kept in FP16: {len(self.fp16_layers)}")
        return "; ".join(parts) + "."

    def as_check(self) -> Check:
        """The report as a manifest stores it."""
        figures = self.model_dump(mode="json", exclude={"status", "reason"})
        return Check(
            status=self.status, reason=self.reason, figures={"summary": self.summary, **figures}
        )
