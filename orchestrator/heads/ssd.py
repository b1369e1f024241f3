"""Rows of 7 after NMS: image, class, score, then x1, y1, x2, y2 as fractions of the input."""

from orchestrator.heads.base import Comparison
from orchestrator.heads.detections import NMS_THRESHOLD
from orchestrator.heads.detector import DetectorHead
from orchestrator.heads.tensors import mismatch
from orchestrator.values import Check


class SsdHead(DetectorHead):
    layout = "ssd"
    deepstream_parser = "parse_ssd"
    fp32_postprocessing = False
    min_overlap = NMS_THRESHOLD  # The two sides may have kept different boxes of one object.

    def compare(self, run: Comparison) -> Check:
        """Compare detections, not values: after NMS, the least rounding reorders the rows."""
        if problem := next(filter(None, map(mismatch, run.expected, run.actual)), None):
            return Check.judged(problem)
        if run.precision == "int8":
            return Check.not_run("the INT8 gate judges its detections")
        return self.compare_detections(run, samples_only=False)
