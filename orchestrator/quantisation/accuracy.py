"""Scoring a quantised network's outputs against the FP32 reference's, image by image."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from orchestrator.graph.graph import Array
from orchestrator.graph.reference import Tensors
from orchestrator.heads.average_precision import GroundTruth, average_precision
from orchestrator.heads.detections import (
    DETECTOR_LAYOUTS,
    SCORE_THRESHOLD,
    Detections,
    candidates,
    detect,
)
from orchestrator.options import Layout, Size
from orchestrator.quantisation.report import Accuracy, Metric

LOWEST_SCORE = 0.01
MAX_DETECTIONS = 100
DOUBTFUL_SCORE = 0.15
"""FP32's detections from here up to the usual threshold count neither for nor against."""


def measure_accuracy(
    pairs: Iterable[tuple[Tensors, Tensors]],
    layout: Layout | None,
    size: Size,
    truths: Sequence[GroundTruth] | None = None,
) -> Accuracy | None:
    """From each image's FP32 and INT8 outputs. `None` if there is nothing to compare."""
    if layout is None:
        return _explained_variance(pairs)
    if layout not in DETECTOR_LAYOUTS:
        same = [fp32.argmax() == int8.argmax() for fp32, int8 in _first_outputs(pairs)]
        return _accuracy("top-1 agreement with FP32", len(same), 100, 100 * float(np.mean(same)))
    expected, found = [], []
    for fp32, int8 in _first_outputs(pairs):
        expected.append(detect(fp32, layout, size, LOWEST_SCORE, MAX_DETECTIONS))
        found.append(detect(int8, layout, size, LOWEST_SCORE, MAX_DETECTIONS))
    labelled = truths is not None
    truths = truths or [_as_truth(detections) for detections in expected]
    before = average_precision(expected, truths, by_frequency=not labelled)
    after = average_precision(found, truths, by_frequency=not labelled)
    if before is None or after is None:
        return None
    figures = {"mAP@0.5:0.95": Metric.of(before.mean(), after.mean())}
    measure = "mAP@0.5" if labelled else "mAP@0.5 against FP32's detections"
    return _accuracy(measure, len(found), before[0], after[0], figures)


def distortion(fp32: Tensors, int8: Tensors, layout: Layout | None, size: Size) -> float:
    """How far one image's outputs moved. Unlike mAP it is smooth, so few images suffice."""
    if layout not in DETECTOR_LAYOUTS or layout is None:
        return sum(_squared(fp32[k] - 1.0 * int8[k]) / (_squared(fp32[k]) or 1) for k in fp32)
    before, after = (
        candidates(each, layout, size) for each in next(_first_outputs([(fp32, int8)]))
    )
    if layout == "ssd":  # NMS has sorted the rows, so only the scores still correspond.
        return _squared(before.scores - after.scores)
    sides = np.tile(before.boxes[:, 2:] - before.boxes[:, :2], 2).clip(min=1e-6)
    shifts = np.nan_to_num((after.boxes - before.boxes) / sides).clip(-1, 1)
    rescored = before.scores - after.scores * (before.classes == after.classes)
    return _squared(rescored) + _squared(shifts * before.scores[:, None])


def _first_outputs(pairs: Iterable[tuple[Tensors, Tensors]]) -> Iterator[tuple[Array, Array]]:
    for fp32, int8 in pairs:
        name = next(iter(fp32))
        yield (
            fp32[name],
            np.nan_to_num(int8[name], posinf=1e6, neginf=-1e6).reshape(fp32[name].shape),
        )


def _as_truth(detections: Detections) -> GroundTruth:
    kept = detections.select(detections.scores >= DOUBTFUL_SCORE)
    return GroundTruth(
        kept.boxes, kept.classes, kept.scores < SCORE_THRESHOLD, np.zeros(len(kept), bool)
    )


def _explained_variance(pairs: Iterable[tuple[Tensors, Tensors]]) -> Accuracy | None:
    """For the worst output: one point is an error of a tenth of its standard deviation."""
    sums: dict[str, Array] = {}
    images = 0
    for fp32, int8 in pairs:
        images += 1
        for name, tensor in fp32.items():
            exact = tensor.astype(float).ravel()
            row = [exact.size, exact.sum(), _squared(exact), _squared(int8[name].ravel() - exact)]
            sums[name] = sums.get(name, 0) + np.array(row)
    shares = [
        float(np.nan_to_num(1 - error / variance).clip(min=0))
        for count, total, squares, error in sums.values()
        if (variance := squares - total**2 / count) > 1e-9 * squares
    ]
    return (
        _accuracy("FP32's variance explained", images, 100, 100 * min(shares)) if shares else None
    )


def _squared(values: Array) -> float:
    return float(np.square(values, dtype=float).sum())


def _accuracy(
    measure: str, images: int, fp32: float, int8: float, figures: dict[str, Metric] | None = None
) -> Accuracy:
    main = Metric.of(fp32, int8).model_dump()
    return Accuracy(measure=measure, pictures=images, figures=figures or {}, **main)
