"""What all detectors share. A subclass only says how its outputs hold boxes and scores."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

from orchestrator.arrays import Array, Tensors, item_of, np
from orchestrator.errors import InputError
from orchestrator.heads.base import Comparison, Head, combined, format_shapes
from orchestrator.heads.detections import (
    NMS_THRESHOLD,
    SCORE_THRESHOLD,
    Detections,
    GroundTruth,
    agreement,
    nms,
)
from orchestrator.heads.metrics import (
    Accuracy,
    MeanAveragePrecision,
    OutputPairs,
    finite_like,
    squared,
    worst_of,
)
from orchestrator.heads.tensors import SMALLEST_DETECTOR_SCALE, TOLERANCES, mismatch
from orchestrator.options import Precision, Size
from orchestrator.values import Check

# INT8's are for an engine against its own Q/DQ graph, in which one flipped step spreads.
SCORE_TOLERANCES: dict[Precision, float] = {"fp32": 0.002, "fp16": 0.03, "int8": 0.15}
UNMATCHED_SHARES: dict[Precision, float] = {"fp32": 0.05, "fp16": 0.05, "int8": 0.2}
MEDIAN_IOUS: dict[Precision, float] = {"fp32": 0.98, "fp16": 0.9, "int8": 0.7}
MIN_MATCHES_FOR_MEDIAN = 5
LOWEST_SCORE = 0.01
MAX_SCORED_DETECTIONS = 100
DOUBTFUL_SCORE = 0.15
"""Without labels, FP32's detections from here up to the usual threshold are ignored in mAP."""
CUT_OFF_MARGIN = 2
"""A row whose score is this many times the last row's is not one that rounding can push out."""


class ImageOutputs(NamedTuple):
    """One image's outputs, with no batch axis."""

    expected: Tensors
    actual: Tensors
    size: Size


class _Match(NamedTuple):
    score_gap: float
    iou: float


class DetectorHead(Head, ABC):
    is_detector = True
    fp32_postprocessing = True
    smallest_scale = SMALLEST_DETECTOR_SCALE
    min_overlap: ClassVar[float] = 0.8
    """The IoU and `similarity` at which an engine's detection matches the reference's."""
    similarity_of: ClassVar[str | None] = None
    """What `similarity` compares, if that is more than upright boxes: `mask`, for example."""

    @abstractmethod
    def decode(self, outputs: Sequence[Array], size: Size) -> Detections:
        """Every row, before any threshold or NMS, from one image's `select`ed outputs in FP32."""

    def similarity(self, first: Detections, second: Detections) -> Array:
        """From 0 to 1, for each of `first` with each of `second`."""
        return agreement(first.boxes, second.boxes)

    def suppress(self, found: Detections, iou: float, limit: int) -> Detections:
        return nms(found, iou, limit)

    def candidates(self, outputs: Tensors, size: Size) -> Detections:
        shapes = {name: tensor.shape for name, tensor in outputs.items()}
        if not (names := self.select(shapes)):
            raise InputError(
                f"The outputs for one image do not have the {self.layout} layout: "
                f"{format_shapes(shapes)}.",
                "Correct the model's preset or layout.",
            )
        return self.decode([outputs[name].astype(np.float32) for name in names], size)

    def detect(
        self,
        outputs: Tensors,
        size: Size,
        threshold: float = SCORE_THRESHOLD,
        iou: float = NMS_THRESHOLD,
        limit: int = 300,
    ) -> Detections:
        """What an application would report, best first: a threshold, then NMS up to `limit`."""
        found = self.candidates(outputs, size)
        found = found.select(found.scores >= threshold).best_first()
        return found if self.includes_nms else self.suppress(found, iou, limit)

    def require_plausible(self, found: Detections) -> None:
        """Raise if the reference's detections show that the outputs were misread."""

    def compare(self, run: Comparison) -> Check:
        """Rows that a TopK or NMS selects are compared as detections, where there are any."""
        if not run.reordered:
            return super().compare(run)
        if problem := next(filter(None, map(mismatch, run.expected, run.actual)), None):
            return Check.judged(problem)
        if run.precision == "int8" and not run.is_prequantised:
            return super().compare(run)  # It only catches nonsense. The gate judges the rest.
        images = list(_by_image(run, samples_only=False))
        found = self.match(images, run.precision, run.tolerance)
        if found.status == "not_run":
            found = self._match_best_rows(images, run)
        if found.status == "not_run":
            plain = super().compare(run)
            return plain if plain.status == "failed" or "rows" in plain.figures else found
        read = self.select({name: tensor.shape for name, tensor in images[0].expected.items()})
        others = Head().compare(run.without(name for name in read if name in run.reordered))
        return found if others.status == "passed" else combined(found, others)

    def compare_detections(self, run: Comparison, *, samples_only: bool = True) -> Check:
        """The `detections` check of an engine."""
        for want, have in zip(run.expected, run.actual, strict=True):
            for name in want:
                if name not in have or have[name].size != want[name].size:
                    return Check.judged(f"{name} does not have the reference's size")
        images = list(_by_image(run, samples_only=samples_only))
        return self.match(images, run.precision, run.tolerance)

    def match(
        self, images: Sequence[ImageOutputs], precision: Precision, limit: float | None = None
    ) -> Check:
        """Image by image, each side's detections must be among the other side's candidates.

        Candidates are searched, not detections, since NMS turns tiny changes into large ones.
        """
        tolerance = _score_tolerance(precision, limit)
        in_reference, matches = 0, []
        for want, have, size in images:
            wanted, got = (self.detect(o, size, SCORE_THRESHOLD + tolerance) for o in (want, have))
            self.require_plausible(wanted)
            in_reference += len(wanted)
            matches += self._nearest(wanted, self.candidates(have, size), LOWEST_SCORE)
            matches += self._nearest(got, self.candidates(want, size), LOWEST_SCORE)
        gaps = [match.score_gap for match in matches]
        ious = [match.iou for match in matches if match.score_gap <= tolerance]
        unmatched = len(gaps) - len(ious)
        failure = None
        if unmatched > UNMATCHED_SHARES[precision] * len(gaps):
            also = f" and {self.similarity_of}" if self.similarity_of else ""
            failure = (
                f"{unmatched} of the {len(gaps)} detections of engine and reference have no match "
                f"of their class{also} in the other, with a score within {tolerance:g}"
            )
        elif _are_misplaced(ious, precision, limit):
            failure = f"matching boxes overlap by a median IoU of only {np.median(ious):.3g}"
        elif not in_reference:
            return Check.not_run("the reference detects nothing in these pictures")
        return Check.judged(
            failure,
            pictures=len(images),
            detections=in_reference,
            unmatched=unmatched,
            score_error=max((gap for gap in gaps if gap <= tolerance), default=0.0),
            tolerance=tolerance,
        )

    def _match_best_rows(self, images: Sequence[ImageOutputs], run: Comparison) -> Check:
        """With nothing to detect, the rows that score clearly above the rest must still agree."""
        tolerance, gaps = _score_tolerance(run.precision, run.tolerance), []
        for want, have, size in images:
            wanted, got = self.candidates(want, size), self.candidates(have, size)
            cut_off = CUT_OFF_MARGIN * wanted.scores.min(initial=np.inf)
            best = wanted.select(wanted.scores > cut_off).best_first()
            nearest = self._nearest(best.select(slice(MAX_SCORED_DETECTIONS)), got, 0)
            gaps += [match.score_gap for match in nearest]
        matched = sum(gap <= tolerance for gap in gaps)
        if not gaps:
            return Check.not_run(
                "the reference detects nothing; give --samples images with objects"
            )
        summary = f"{matched} of the reference's {len(gaps)} best rows match; none is a detection"
        allowed = max(TOLERANCES[run.precision].wrong_labels * len(gaps), 1)
        is_wrong = len(gaps) - matched > allowed or not matched
        return Check.judged(
            f"only {summary}" if is_wrong else None,
            summary=summary,
            rows=len(gaps),
            matched=matched,
        )

    def score(
        self, pairs: OutputPairs, size: Size, truths: Sequence[GroundTruth] | None = None
    ) -> Accuracy | None:
        """mAP against `truths`, or else against FP32's own detections.

        Labels hold only boxes, so masks, keypoints and angles are always scored against FP32's.
        """
        boxes = MeanAveragePrecision("", labelled=truths is not None)
        shapes = MeanAveragePrecision(f"{self.similarity_of} ", labelled=False)
        for number, (fp32, int8) in enumerate(pairs):
            before, after = (
                self.detect(outputs, size, LOWEST_SCORE, limit=MAX_SCORED_DETECTIONS)
                for outputs in (fp32, finite_like(fp32, int8))
            )
            self.require_plausible(before)
            kept = before.select(before.scores >= DOUBTFUL_SCORE)
            own = GroundTruth(
                kept.boxes, kept.classes, kept.scores < SCORE_THRESHOLD, np.zeros(len(kept), bool)
            )
            truth = own if truths is None else truths[number]
            boxes.add(truth, *((d, agreement(d.boxes, truth.boxes)) for d in (before, after)))
            if self.similarity_of:
                shapes.add(own, *((d, self.similarity(d, kept)) for d in (before, after)))
        return worst_of(boxes.accuracy(), shapes.accuracy())

    def distortion(self, fp32: Tensors, int8: Tensors, size: Size) -> float:
        before, after = (self.candidates(o, size) for o in (fp32, finite_like(fp32, int8)))
        if self.includes_nms:  # The rows may have changed places, so only ranks still correspond.
            moved = squared(np.sort(before.scores) - np.sort(after.scores))
        else:
            sides = np.tile(before.boxes[:, 2:] - before.boxes[:, :2], 2).clip(min=1e-6)
            shifts = np.nan_to_num((after.boxes - before.boxes) / sides).clip(-1, 1)
            rescored = before.scores - after.scores * (before.classes == after.classes)
            moved = squared(rescored) + squared(shifts * before.scores[:, None])
        if self.similarity_of:
            wanted = self.detect(fp32, size, limit=MAX_SCORED_DETECTIONS)
            rows = after.best_first().select(slice(3 * MAX_SCORED_DETECTIONS))
            moved += squared(1 - self.similarity(wanted, rows).max(axis=1, initial=0))
        return moved

    def _nearest(self, found: Detections, rows: Detections, lowest: float) -> list[_Match]:
        """For each detection, how near the rows of its class and place come to it."""
        rows = rows.select(rows.scores > lowest)
        ious = agreement(found.boxes, rows.boxes)
        alike = (ious >= self.min_overlap) & (found.classes[:, None] == rows.classes)
        if self.similarity_of:
            near = alike.any(axis=0)
            alike[:, near] &= self.similarity(found, rows.select(near)) >= DetectorHead.min_overlap
        gaps = np.where(alike, np.abs(found.scores[:, None] - rows.scores), np.inf)
        best = gaps.min(axis=1, initial=np.inf), np.where(alike, ious, 0).max(axis=1, initial=0)
        return [_Match(float(gap), float(iou)) for gap, iou in zip(*best, strict=True)]


def _are_misplaced(ious: Sequence[float], precision: Precision, limit: float | None) -> bool:
    """NMS may keep another box of an object now and then, but not of most objects."""
    if len(ious) < (1 if precision == "fp32" else MIN_MATCHES_FOR_MEDIAN):
        return False
    loosened = max(_score_tolerance(precision, limit) / SCORE_TOLERANCES[precision], 1)
    return bool(1 - np.median(ious) > (1 - MEDIAN_IOUS[precision]) * loosened)


def _score_tolerance(precision: Precision, limit: float | None) -> float:
    """A user's limit on the error moves that on scores with it."""
    usual = SCORE_TOLERANCES[precision]
    if limit is None or precision == "int8":
        return usual
    return min(usual * limit / TOLERANCES[precision].error, SCORE_THRESHOLD)


def _by_image(run: Comparison, *, samples_only: bool) -> Iterator[ImageOutputs]:
    feeds = zip(run.expected, run.actual, run.samples, run.batches, run.sizes, strict=True)
    for want, have, samples, batch, size in feeds:
        shaped = {name: have[name].reshape(tensor.shape) for name, tensor in want.items()}
        for index in range(samples or (0 if samples_only else batch)):
            yield ImageOutputs(item_of(want, index, batch), item_of(shaped, index, batch), size)
