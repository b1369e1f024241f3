"""Rows of 7 after NMS: image, class, score, then x1, y1, x2, y2 as fractions of the input."""

import math
from collections.abc import Sequence

from orchestrator.arrays import Array
from orchestrator.heads.base import Comparison
from orchestrator.heads.detections import NMS_THRESHOLD, Detections
from orchestrator.heads.detector import DetectorHead
from orchestrator.heads.tensors import mismatch
from orchestrator.options import Size
from orchestrator.values import Check

ROW_LENGTH = 7


class SsdHead(DetectorHead):
    layout = "ssd"
    deepstream_parser = "parse_ssd"
    includes_nms = True
    has_background_class = True
    fp32_postprocessing = False
    min_overlap = NMS_THRESHOLD  # The two sides may have kept different boxes of one object.

    def fits(self, shape: Sequence[int]) -> bool:
        return math.prod(shape) % ROW_LENGTH == 0

    def decode(self, outputs: Sequence[Array], size: Size) -> Detections:
        rows = outputs[0].reshape(-1, ROW_LENGTH)
        # TensorRT's plugin clips the boxes and Caffe does not, so both are compared clipped.
        return Detections(rows[:, 3:].clip(0, 1), rows[:, 2], rows[:, 1].round().astype(int))

    def compare(self, run: Comparison) -> Check:
        """Compare detections, not values: after NMS, the least rounding reorders the rows."""
        if problem := next(filter(None, map(mismatch, run.expected, run.actual)), None):
            return Check.judged(problem)
        if run.precision == "int8":
            return Check.not_run("the INT8 gate judges its detections")
        return self.compare_detections(run, samples_only=False)
