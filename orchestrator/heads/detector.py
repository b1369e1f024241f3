"""What all detectors share. A subclass only says how its output holds boxes and scores."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from orchestrator.arrays import Array, Tensors, np
from orchestrator.errors import InputError
from orchestrator.heads.base import Comparison, Head
from orchestrator.heads.detections import SCORE_THRESHOLD, Detections, GroundTruth, nms, overlaps
from orchestrator.heads.metrics import (
    Accuracy,
    Metric,
    OutputPairs,
    accuracy_of,
    average_precision,
    first_outputs,
    squared,
)
from orchestrator.heads.tensors import SMALLEST_DETECTOR_SCALE
from orchestrator.options import Precision, Size
from orchestrator.values import Check

SCORE_TOLERANCES: dict[Precision, float] = {"fp32": 0.002, "fp16": 0.03}
UNMATCHED_SHARE = 0.05
LOWEST_SCORE = 0.01
MAX_SCORED_DETECTIONS = 100
DOUBTFUL_SCORE = 0.15
"""Without labels, FP32's detections from here up to the usual threshold are ignored in mAP."""


class DetectorHead(Head, ABC):
    is_detector = True
    fp32_postprocessing = True
    smallest_scale = SMALLEST_DETECTOR_SCALE
    min_overlap: ClassVar[float] = 0.8
    """The IoU at which an engine's box matches the reference's."""

    @abstractmethod
    def decode(self, output: Array, size: Size) -> Detections:
        """Every row of one image's float32 output, which `fits`, before any threshold or NMS."""

    def candidates(self, output: Array, size: Size) -> Detections:
        if not self.fits(output.shape):
            raise InputError(
                f"An output of shape {output.shape} for each picture does not have the "
                f"{self.layout} layout.",
                "Correct the model's preset or layout.",
            )
        return self.decode(output.astype(np.float32), size)

    def detect(
        self, output: Array, size: Size, threshold: float = SCORE_THRESHOLD, limit: int = 300
    ) -> Detections:
        """What an application would report, best first: a threshold, then NMS up to `limit`."""
        found = self.candidates(output, size)
        found = found.select(found.scores >= threshold)
        found = found.select(np.argsort(-found.scores, kind="stable"))
        return found if self.includes_nms else nms(found, limit)

    def compare_detections(self, run: Comparison, *, samples_only: bool = True) -> Check:
        """The `detections` check of an engine."""
        wanted: list[Array] = []
        got: list[Array] = []
        for samples, want, have in zip(run.samples, run.expected, run.actual, strict=True):
            name = next(iter(want))
            if name not in have or have[name].size != want[name].size:
                return Check.judged(f"{name} does not have the reference's size")
            count = samples or (0 if samples_only else len(want[name]))
            wanted += list(want[name][:count])
            got += list(have[name].reshape(want[name].shape)[:count])
        return self.match(wanted, got, run.size, run.precision)

    def match(
        self, expected: Sequence[Array], actual: Sequence[Array], size: Size, precision: Precision
    ) -> Check:
        """Image by image, each side's detections must be among the other side's candidates.

        Candidates are searched, not detections, since NMS turns tiny changes into large ones.
        """
        tolerance = SCORE_TOLERANCES[precision]
        in_reference, gaps = 0, []
        for want, have in zip(expected, actual, strict=True):
            wanted, got = (self.detect(o, size, SCORE_THRESHOLD + tolerance) for o in (want, have))
            in_reference += len(wanted)
            gaps += self._score_gaps(wanted, self.candidates(have, size))
            gaps += self._score_gaps(got, self.candidates(want, size))
        unmatched = sum(not gap <= tolerance for gap in gaps)
        failure = None
        if unmatched > UNMATCHED_SHARE * len(gaps):
            failure = (
                f"{unmatched} of the {len(gaps)} detections of engine and reference have no match "
                f"of their class in the other, with a score within {tolerance:g}"
            )
        elif not in_reference:
            return Check.not_run("the reference detects nothing in these pictures")
        return Check.judged(
            failure,
            pictures=len(expected),
            detections=in_reference,
            unmatched=unmatched,
            score_error=max((gap for gap in gaps if gap <= tolerance), default=0.0),
            tolerance=tolerance,
        )

    def score(
        self, pairs: OutputPairs, size: Size, truths: Sequence[GroundTruth] | None = None
    ) -> Accuracy | None:
        """mAP against `truths`, or else against FP32's own detections."""
        expected, found = [], []
        for fp32, int8 in first_outputs(pairs):
            expected.append(self.detect(fp32, size, LOWEST_SCORE, MAX_SCORED_DETECTIONS))
            found.append(self.detect(int8, size, LOWEST_SCORE, MAX_SCORED_DETECTIONS))
        labelled = truths is not None
        truths = truths or [_as_truth(detections) for detections in expected]
        before = average_precision(expected, truths, by_frequency=not labelled)
        after = average_precision(found, truths, by_frequency=not labelled)
        if before is None or after is None:
            return None
        others = {"mAP@0.5:0.95": Metric.of(before.mean(), after.mean())}
        measure = "mAP@0.5" if labelled else "mAP@0.5 against FP32's detections"
        return accuracy_of(measure, len(found), before[0], after[0], **others)

    def distortion(self, fp32: Tensors, int8: Tensors, size: Size) -> float:
        before, after = (self.candidates(o, size) for o in next(first_outputs([(fp32, int8)])))
        if self.includes_nms:  # NMS has sorted the rows, so only the scores still correspond.
            return squared(before.scores - after.scores)
        sides = np.tile(before.boxes[:, 2:] - before.boxes[:, :2], 2).clip(min=1e-6)
        shifts = np.nan_to_num((after.boxes - before.boxes) / sides).clip(-1, 1)
        rescored = before.scores - after.scores * (before.classes == after.classes)
        return squared(rescored) + squared(shifts * before.scores[:, None])

    def _score_gaps(self, found: Detections, rows: Detections) -> list[float]:
        """For each detection, the smallest difference in score to a row of its class and place."""
        rows = rows.select(rows.scores > LOWEST_SCORE)
        alike = (overlaps(found.boxes, rows.boxes) >= self.min_overlap) & (
            found.classes[:, None] == rows.classes
        )
        gaps = np.where(alike, np.abs(found.scores[:, None] - rows.scores), np.inf)
        return [float(gap) for gap in gaps.min(axis=1, initial=np.inf)]


def _as_truth(detections: Detections) -> GroundTruth:
    kept = detections.select(detections.scores >= DOUBTFUL_SCORE)
    return GroundTruth(
        kept.boxes, kept.classes, kept.scores < SCORE_THRESHOLD, np.zeros(len(kept), bool)
    )
