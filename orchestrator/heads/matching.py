"""Matching an engine's detections with the reference's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from orchestrate_runtime.detections import Detections
from orchestrator.arrays import Array, Tensors, item_of, np
from orchestrator.heads.base import Comparison
from orchestrator.heads.detections import SCORE_THRESHOLD, agreement
from orchestrator.heads.tensors import TOLERANCES
from orchestrator.options import Precision, Size
from orchestrator.values import Check

if TYPE_CHECKING:
    from orchestrator.heads.detector import DetectorHead

MIN_OVERLAP = 0.8
"""The IoU and `similarity` at which two detections match."""
# INT8's are for an engine against its own Q/DQ graph, in which one flipped step spreads.
SCORE_TOLERANCES: dict[Precision, float] = {"fp32": 0.002, "fp16": 0.03, "int8": 0.15}
UNMATCHED_SHARES: dict[Precision, float] = {"fp32": 0.05, "fp16": 0.05, "int8": 0.2}
MEDIAN_IOUS: dict[Precision, float] = {"fp32": 0.98, "fp16": 0.9, "int8": 0.7}
MIN_MATCHES_FOR_MEDIAN = 5
LOWEST_SCORE = 0.01
MAX_SCORED_DETECTIONS = 100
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


def match_detections(
    head: DetectorHead,
    images: Sequence[ImageOutputs],
    precision: Precision,
    limit: float | None = None,
) -> Check:
    """Image by image, each side's detections must be among the other side's candidates.

    Candidates are searched, not detections, since NMS turns tiny changes into large ones.
    """
    tolerance = score_tolerance(precision, limit)
    in_reference, matches = 0, []
    for want, have, size in images:
        wanted, got = (head.detect(o, size, SCORE_THRESHOLD + tolerance) for o in (want, have))
        head.require_plausible(wanted)
        in_reference += len(wanted)
        matches += _nearest(head, wanted, head.candidates(have, size), LOWEST_SCORE)
        matches += _nearest(head, got, head.candidates(want, size), LOWEST_SCORE)
    gaps = [match.score_gap for match in matches]
    ious = [match.iou for match in matches if match.score_gap <= tolerance]
    unmatched = len(gaps) - len(ious)
    failure = None
    if unmatched > UNMATCHED_SHARES[precision] * len(gaps):
        failure = no_match(head, unmatched, len(gaps), tolerance)
    elif are_misplaced(ious, precision, limit):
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


def no_match(head: DetectorHead, unmatched: int, total: int, tolerance: float) -> str:
    also = f" and {head.similarity_of}" if head.similarity_of else ""
    return (
        f"{unmatched} of the {total} detections of engine and reference have no match "
        f"of their class{also} in the other, with a score within {tolerance:g}"
    )


def match_best_rows(head: DetectorHead, images: Sequence[ImageOutputs], run: Comparison) -> Check:
    """With nothing to detect, the rows that score clearly above the rest must still agree."""
    tolerance, gaps = score_tolerance(run.precision, run.tolerance), []
    for want, have, size in images:
        wanted, got = head.candidates(want, size), head.candidates(have, size)
        cut_off = CUT_OFF_MARGIN * wanted.scores.min(initial=np.inf)
        best = wanted.select(wanted.scores > cut_off).best_first()
        nearest = _nearest(head, best.select(slice(MAX_SCORED_DETECTIONS)), got, 0)
        gaps += [match.score_gap for match in nearest]
    matched = sum(gap <= tolerance for gap in gaps)
    if not gaps:
        return Check.not_run("the reference detects nothing; give --samples images with objects")
    summary = f"{matched} of the reference's {len(gaps)} best rows match; none is a detection"
    allowed = max(TOLERANCES[run.precision].wrong_labels * len(gaps), 1)
    is_wrong = len(gaps) - matched > allowed or not matched
    return Check.judged(
        f"only {summary}" if is_wrong else None,
        summary=summary,
        rows=len(gaps),
        matched=matched,
    )


def find_alike(head: DetectorHead, found: Detections, rows: Detections) -> tuple[Array, Array]:
    """For each detection and each row: their IoU, and whether all but their scores match."""
    ious = agreement(found.boxes, rows.boxes)
    alike = (ious >= head.min_overlap) & (found.classes[:, None] == rows.classes)
    if head.similarity_of:
        near = alike.any(axis=0)
        alike[:, near] &= head.similarity(found, rows.select(near)) >= MIN_OVERLAP
    return ious, alike


def _nearest(
    head: DetectorHead, found: Detections, rows: Detections, lowest: float
) -> list[_Match]:
    """For each detection, how near the rows of its class and place come to it."""
    rows = rows.select(rows.scores > lowest)
    ious, alike = find_alike(head, found, rows)
    gaps = np.where(alike, np.abs(found.scores[:, None] - rows.scores), np.inf)
    best = gaps.min(axis=1, initial=np.inf), np.where(alike, ious, 0).max(axis=1, initial=0)
    return [_Match(float(gap), float(iou)) for gap, iou in zip(*best, strict=True)]


def are_misplaced(ious: Sequence[float], precision: Precision, limit: float | None) -> bool:
    """NMS may keep another box of an object now and then, but not of most objects."""
    if len(ious) < (1 if precision == "fp32" else MIN_MATCHES_FOR_MEDIAN):
        return False
    loosened = max(score_tolerance(precision, limit) / SCORE_TOLERANCES[precision], 1)
    return bool(1 - np.median(ious) > (1 - MEDIAN_IOUS[precision]) * loosened)


def score_tolerance(precision: Precision, limit: float | None) -> float:
    """A user's limit on the error moves that on scores with it."""
    usual = SCORE_TOLERANCES[precision]
    if limit is None or precision == "int8":
        return usual
    return min(usual * limit / TOLERANCES[precision].error, SCORE_THRESHOLD)


def by_image(run: Comparison, *, samples_only: bool) -> Iterator[ImageOutputs]:
    feeds = zip(run.expected, run.actual, run.samples, run.batches, run.sizes, strict=True)
    for want, have, samples, batch, size in feeds:
        shaped = {name: have[name].reshape(tensor.shape) for name, tensor in want.items()}
        for index in range(samples or (0 if samples_only else batch)):
            yield ImageOutputs(item_of(want, index, batch), item_of(shaped, index, batch), size)
