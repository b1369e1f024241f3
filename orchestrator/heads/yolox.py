"""As YOLOv5, but not yet decoded: a box is an offset from its cell and the log of its size."""

from orchestrator.arrays import Array, np
from orchestrator.errors import InputError
from orchestrator.heads.base import DeclaredOutputs, Head
from orchestrator.heads.detections import Detections
from orchestrator.heads.yolov5 import Yolov5Head
from orchestrator.options import Preprocessing, Size

STRIDES = (8, 16, 32, 64)
"""The last is only in P6 models."""
_MAX_LOG_SIZE = 20


class YoloxHead(Yolov5Head):
    layout = "yolox"
    presets = {"yolox": Preprocessing(resize="pad", color="bgr", fill=114)}
    deepstream_parser = "parse_yolox"

    def adapt(self, declared: DeclaredOutputs) -> Head:
        is_decoded = "Exp" in declared.operators  # Exported with --decode_in_inference.
        return Yolov5Head() if is_decoded else self

    def misfit(self, declared: DeclaredOutputs) -> str | None:
        if problem := super().misfit(declared):
            return problem
        rows, size = declared.first[0] if declared.first else -1, declared.size
        if size and rows > 0 and not _strides_for(rows, size):
            return f"its {rows} boxes are not the cells of YOLOX's grids at {size}"
        return None

    def decode_boxes(self, rows: Array, size: Size) -> Detections:
        if not (strides := _strides_for(len(rows), size)):
            raise InputError(
                f"{len(rows)} boxes are not the cells of YOLOX's grids at {size}.",
                "Correct the model's preset or layout.",
            )
        cells = np.array(
            [
                (x, y, stride)
                for stride in strides
                for y in range(size.height // stride)
                for x in range(size.width // stride)
            ]
        )
        sides = np.exp(rows[:, 2:4].clip(max=_MAX_LOG_SIZE))
        pixels = np.hstack([rows[:, :2] + cells[:, :2], sides]) * cells[:, 2:]
        return super().decode_boxes(np.hstack([pixels, rows[:, 4:]]), size)


def _strides_for(rows: int, size: Size) -> tuple[int, ...]:
    for strides in (STRIDES[:3], STRIDES):
        if rows == sum((size.width // each) * (size.height // each) for each in strides):
            return strides
    return ()
