"""Matching the detections of an engine that does its own NMS.

Rounding may make NMS keep another box of an object, so the two sides' results are not compared
directly. Each of the engine's rows must be a different one of the reference's candidates, and those
candidates must be a result that NMS could give.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrate_runtime.detections import Detections
from orchestrate_runtime.frames import Fractions
from orchestrator.arrays import Array, np
from orchestrator.heads.detections import SCORE_THRESHOLD, agreement
from orchestrator.heads.detector import DetectorHead
from orchestrator.heads.matching import (
    MEDIAN_IOUS,
    UNMATCHED_SHARES,
    are_misplaced,
    find_alike,
    no_match,
    score_tolerance,
)
from orchestrator.options import Options, Precision
from orchestrator.values import Check


class HostDetections(NamedTuple):
    """The reference's answer for one frame, in fractions of the network's input, and unclipped."""

    final: Detections
    candidates: Detections
    placement: Fractions
    """Of the frame."""


@dataclass
class _Tally:
    total: int = 0
    unmatched: int = 0
    unsuppressed: int = 0
    ious: list[float] = field(default_factory=list)
    score_gaps: list[float] = field(default_factory=list)


def match_final_detections(
    head: DetectorHead,
    images: Sequence[tuple[HostDetections, Detections]],
    options: Options,
    precision: Precision,
    limit: float | None = None,
) -> Check:
    """`head` is the network's. The engine's detections are in fractions of the frame."""
    tolerance, tally = score_tolerance(precision, limit), _Tally()
    for host, got in images:
        _add_image(tally, head, host, got, options, tolerance, 1 - MEDIAN_IOUS[precision])
    allowed, failure = UNMATCHED_SHARES[precision] * tally.total, None
    if tally.unmatched > allowed:
        failure = no_match(head, tally.unmatched, tally.total, tolerance)
    elif tally.unsuppressed > allowed / 2:  # Only the engine's side can have those.
        failure = f"NMS should have dropped {tally.unsuppressed} of its detections"
    elif are_misplaced(tally.ious, precision, limit):
        failure = f"matching boxes overlap by a median IoU of only {np.median(tally.ious):.3g}"
    elif not tally.ious:
        return Check.not_run("the reference detects nothing; give --samples images with objects")
    return Check.judged(
        failure,
        pictures=len(images),
        detections=len(tally.ious),
        unmatched=tally.unmatched,
        score_error=max(tally.score_gaps, default=0.0),
        tolerance=tolerance,
    )


def _add_image(
    tally: _Tally,
    head: DetectorHead,
    host: HostDetections,
    got: Detections,
    options: Options,
    tolerance: float,
    iou_margin: float,
) -> None:
    rows = host.candidates.select(host.candidates.scores > options.score_threshold - 2 * tolerance)
    ious, alike = find_alike(head, got, rows.in_frame(host.placement, (1, 1)))
    gaps = np.abs(got.scores[:, None] - rows.scores)
    ours, theirs = _pair_up(np.where(alike & (gaps <= tolerance), ious, 0))
    tally.ious += ious[ours, theirs].tolist()
    tally.score_gaps += gaps[ours, theirs].tolist()
    kept = rows.select(theirs)

    # A model with an NMS of its own also has a threshold of its own, on which a score may lie.
    doubtful = SCORE_THRESHOLD + tolerance if head.includes_nms else 0
    strays = int((np.delete(got.scores, ours) >= doubtful).sum())
    last = got.scores[-1] if len(got) >= options.max_detections else options.score_threshold
    wanted = host.final.select(host.final.scores >= max(last + tolerance, doubtful))
    if head.includes_nms:
        near = agreement(wanted.boxes, kept.boxes) >= head.min_overlap
    else:
        near = head.decoder.overlaps(wanted, kept) >= options.iou_threshold - iou_margin
        near |= agreement(wanted.boxes, kept.boxes) == 1  # Also for a box with no area.
        clashes = head.decoder.overlaps(kept, kept) > options.iou_threshold + iou_margin
        clashes &= kept.classes[:, None] == kept.classes
        tally.unsuppressed += int(np.triu(clashes, 1).any(axis=0).sum())
    near &= wanted.classes[:, None] == kept.classes
    near &= wanted.scores[:, None] <= kept.scores + 2 * tolerance
    tally.unmatched += strays + int((~near.any(axis=1)).sum())
    tally.total += strays + len(kept) + len(wanted)


def _pair_up(ious: Array) -> tuple[Array, Array]:
    """The indices of each row, in turn, and of the best column that no earlier row has taken."""
    pairs = []
    for row, values in enumerate(ious):
        if values.any():
            pairs.append((row, column := values.argmax()))
            ious[:, column] = 0
    rows, columns = np.array(pairs, int).reshape(-1, 2).T
    return rows, columns
