"""What all detectors share. The runtime's `layouts.py` says how each holds boxes and scores."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from orchestrate_runtime.decoding import DEFAULT_LIMIT, Decoder
from orchestrate_runtime.detections import Detections
from orchestrate_runtime.errors import EngineError
from orchestrate_runtime.layouts import USUAL_PROTOTYPES, decoder_for
from orchestrator.arrays import Array, Tensors, np
from orchestrator.errors import InputError
from orchestrator.heads.base import Comparison, Head, Shapes, combined, format_shapes
from orchestrator.heads.detections import (
    NMS_THRESHOLD,
    SCORE_THRESHOLD,
    GroundTruth,
    agreement,
    as_ground_truth,
)
from orchestrator.heads.matching import (
    LOWEST_SCORE,
    MAX_SCORED_DETECTIONS,
    MIN_OVERLAP,
    by_image,
    match_best_rows,
    match_detections,
)
from orchestrator.heads.metrics import (
    Accuracy,
    MeanAveragePrecision,
    OutputPairs,
    finite_like,
    squared,
    worst_of,
)
from orchestrator.heads.tensors import SMALLEST_DETECTOR_SCALE, mismatch
from orchestrator.options import Size
from orchestrator.values import Check


class DetectorHead(Head):
    is_detector = True
    fp32_postprocessing = True
    smallest_scale = SMALLEST_DETECTOR_SCALE
    min_overlap: float = MIN_OVERLAP
    """The IoU at which an engine's box matches the reference's."""
    similarity_of: str | None = None
    """What `similarity` compares, if that is more than upright boxes: `mask`, for example."""
    prototypes: int = USUAL_PROTOTYPES
    """How many a segmenter has."""

    @cached_property
    def decoder(self) -> Decoder:
        return decoder_for(str(self.layout), self.keypoints, self.prototypes)

    @property
    def includes_nms(self) -> bool:
        return self.decoder.includes_nms

    @property
    def has_background_class(self) -> bool:
        return self.decoder.has_background_class

    def select(self, shapes: Shapes) -> list[str]:
        return self.decoder.select(shapes)

    def similarity(self, first: Detections, second: Detections) -> Array:
        """From 0 to 1, for each of `first` with each of `second`."""
        return agreement(first.boxes, second.boxes)

    def candidates(self, outputs: Tensors, size: Size) -> Detections:
        """Every row of one image's outputs, before any threshold or NMS."""
        with self._reading(outputs):
            return self.decoder.decode(outputs, size)

    def detect(
        self,
        outputs: Tensors,
        size: Size,
        threshold: float = SCORE_THRESHOLD,
        iou: float = NMS_THRESHOLD,
        limit: int = DEFAULT_LIMIT,
    ) -> Detections:
        """What an application would report, best first: a threshold, then NMS up to `limit`."""
        with self._reading(outputs):
            return self.decoder.detect(outputs, size, threshold, iou, limit)

    @contextmanager
    def _reading(self, outputs: Tensors) -> Iterator[None]:
        remedy = "Correct the model's preset or layout."
        shapes = {name: tensor.shape for name, tensor in outputs.items()}
        if not self.select(shapes):
            raise InputError(
                f"The outputs for one image do not have the {self.layout} layout: "
                f"{format_shapes(shapes)}.",
                remedy,
            )
        try:
            yield
        except EngineError as error:
            raise InputError(str(error), remedy) from None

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
        images = list(by_image(run, samples_only=False))
        found = match_detections(self, images, run.precision, run.tolerance)
        if found.status == "not_run":
            found = match_best_rows(self, images, run)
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
        images = list(by_image(run, samples_only=samples_only))
        return match_detections(self, images, run.precision, run.tolerance)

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
            kept, own = as_ground_truth(before)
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
