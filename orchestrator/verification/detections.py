"""Comparing what an application would detect with the engine and with the reference."""

from collections.abc import Sequence

import numpy as np

from orchestrator.graph.graph import Array
from orchestrator.heads.detections import (
    NMS_THRESHOLD,
    SCORE_THRESHOLD,
    Detections,
    candidates,
    detect,
    overlaps,
)
from orchestrator.options import Layout, Precision, Size
from orchestrator.store.manifest import Check

SCORE_TOLERANCES: dict[Precision, float] = {"fp32": 0.002, "fp16": 0.03}
MIN_OVERLAP = 0.8
UNMATCHED_SHARE = 0.05


def compare_detections(
    expected: Sequence[Array],
    actual: Sequence[Array],
    layout: Layout,
    size: Size,
    precision: Precision,
) -> Check:
    """Each side's clear detections must be among the other's rows, one image at a time.

    Rows are searched before NMS where there are any, since NMS turns tiny changes into large ones.
    """
    tolerance = SCORE_TOLERANCES[precision]
    min_overlap = NMS_THRESHOLD if layout == "ssd" else MIN_OVERLAP
    in_reference, gaps = 0, []
    for want, have in zip(expected, actual, strict=True):
        ours, theirs = (detect(o, layout, size, SCORE_THRESHOLD + tolerance) for o in (want, have))
        in_reference += len(ours)
        gaps += _score_gaps(ours, candidates(have, layout, size), min_overlap)
        gaps += _score_gaps(theirs, candidates(want, layout, size), min_overlap)
    unmatched = sum(not gap <= tolerance for gap in gaps)
    failure = None
    if unmatched > UNMATCHED_SHARE * len(gaps):
        failure = (
            f"{unmatched} of the {len(gaps)} detections of engine and reference have no match of "
            f"their class in the other, with a score within {tolerance:g}"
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


def _score_gaps(found: Detections, rows: Detections, min_overlap: float) -> list[float]:
    """For each detection, how near the score of a row of its class and place comes."""
    rows = rows.select(rows.scores > 0.01)
    alike = (overlaps(found.boxes, rows.boxes) >= min_overlap) & (
        found.classes[:, None] == rows.classes
    )
    gaps = np.where(alike, np.abs(found.scores[:, None] - rows.scores), np.inf)
    return [float(gap) for gap in gaps.min(axis=1, initial=np.inf)]
