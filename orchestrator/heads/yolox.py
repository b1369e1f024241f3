"""As YOLOv5, but not yet decoded: a box is an offset from its cell and the log of its size."""

from orchestrate_runtime.decoding import yolox_cells
from orchestrate_runtime.errors import EngineError
from orchestrator.heads.base import DeclaredOutputs, Head
from orchestrator.heads.yolov5 import Yolov5Head
from orchestrator.options import Preprocessing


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
        try:
            if size and rows > 0:
                yolox_cells(rows, size)
        except EngineError:
            return f"its {rows} boxes are not the cells of YOLOX's grids at {size}"
        return None
