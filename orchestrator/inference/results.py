"""What `run` returns. Places are in the pixels of the original image."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from orchestrate_runtime.detections import Mask
from orchestrator.arrays import Array, Tensors, np

_MAX_LISTED_VALUES = 16


@dataclass(frozen=True)
class Detection:
    class_id: int
    name: str
    score: float
    box: Array
    """Left, top, right, bottom."""
    keypoints: Array | None = None
    """The x, y and score of each."""
    corners: Array | None = None
    mask: Mask | None = None

    def to_json(self) -> dict[str, Any]:
        values = {
            "class": self.class_id,
            "name": self.name,
            "score": round(self.score, 5),
            "box": _rounded(self.box, 2),
            "keypoints": None if self.keypoints is None else _rounded(self.keypoints, 3),
            "corners": None if self.corners is None else _rounded(self.corners, 2),
            "mask_area": self.mask and self.mask.area,
        }
        return {key: value for key, value in values.items() if value is not None}


@dataclass(frozen=True)
class ImageResult:
    """A detector gives `detections`, a classifier `probabilities`, and any other `outputs`."""

    file: str
    """Its name, or its path within the folder that was given."""
    path: Path
    detections: list[Detection] | None = None
    probabilities: Array | None = None
    top_classes: list[tuple[int, str, float]] = field(default_factory=list)
    """A classifier's best few: class, name and probability."""
    outputs: Tensors | None = None
    drawing: Path | None = None

    def to_json(self) -> dict[str, Any]:
        values: dict[str, Any] = {"file": self.file, "path": str(self.path)}
        if self.detections is not None:
            values["detections"] = [detection.to_json() for detection in self.detections]
        if self.probabilities is not None:
            values["probabilities"] = _rounded(self.probabilities, 5)
            values["top_classes"] = [
                {"class": number, "name": name, "score": round(score, 5)}
                for number, name, score in self.top_classes
            ]
        if self.outputs is not None:
            values["outputs"] = {name: _described(each) for name, each in self.outputs.items()}
        return values | ({"drawing": str(self.drawing)} if self.drawing else {})


@dataclass(frozen=True)
class EngineUsed:
    target: str
    key: str
    precision: str
    tensorrt: str


@dataclass(frozen=True)
class RunResult:
    computed_by: str
    images: list[ImageResult]
    notes: tuple[str, ...] = ()
    """What was read from the model's files, or assumed."""
    engine: EngineUsed | None = None

    def to_json(self) -> dict[str, Any]:
        images = [image.to_json() for image in self.images]
        values = {"computed_by": self.computed_by, "images": images, "notes": list(self.notes)}
        return values | ({"engine": asdict(self.engine)} if self.engine else {})


def _rounded(values: Array, digits: int) -> Any:
    """JSON has no NaN."""
    return np.nan_to_num(values.astype(np.float32)).astype(float).round(digits).tolist()


def _described(tensor: Array) -> dict[str, Any]:
    if tensor.size <= _MAX_LISTED_VALUES:
        return {"shape": list(tensor.shape), "values": _rounded(tensor.ravel(), 5)}
    low, high = _rounded(np.array([tensor.min(), tensor.max()]), 5)
    return {"shape": list(tensor.shape), "min": low, "max": high}
