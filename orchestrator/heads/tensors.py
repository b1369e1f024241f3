"""Comparing an engine's raw outputs with the reference's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.graph.graph import Array
from orchestrator.graph.reference import Tensors
from orchestrator.heads.detections import DETECTOR_LAYOUTS
from orchestrator.options import Layout, Precision
from orchestrator.store.manifest import Check


@dataclass(frozen=True)
class Tolerance:
    measure: str
    error: float
    wrong_labels: float
    """The share of class ids and other integers that may differ, since near ties flip."""


TOLERANCES: dict[Precision, Tolerance] = {
    "fp32": Tolerance("largest error", 1e-3, 0.01),
    "fp16": Tolerance("relative RMS error", 0.05, 0.2),
    # Only a guard against nonsense: the accuracy gate judges INT8.
    "int8": Tolerance("relative RMS error", 0.6, 0.9),
}

_DARKNET_COLUMNS = ("left", "top", "width", "height", "objectness", "class", "class probability")
_SMALLEST_SCALE = 1e-4
SMALLEST_DETECTOR_SCALE = 0.05  # Scores are near 0 almost everywhere, where noise is harmless.


def compare_tensors(
    expected: Sequence[Tensors],
    actual: Sequence[Tensors],
    layout: Layout | None,
    precision: Precision,
) -> Check:
    tolerance = TOLERANCES[precision]
    floor = SMALLEST_DETECTOR_SCALE if layout in DETECTOR_LAYOUTS else _SMALLEST_SCALE
    errors: dict[str, float] = {}
    wrong_labels: dict[str, float] = {}
    for wanted, got in zip(expected, actual, strict=True):
        if problem := mismatch(wanted, got):
            return Check.judged(problem)
        for name, want, have in _parts(wanted, got, layout):
            if want.dtype.kind != "f":
                wrong_labels[name] = max(wrong_labels.get(name, 0), float(np.mean(want != have)))
            elif (finite := np.isfinite(want)).any():
                error = _error(want[finite], have[finite], precision, floor)
                errors[name] = max(errors.get(name, 0), error)
    if not errors and not wrong_labels:
        return Check.not_run("the reference gives no finite value to compare with")
    failures = [
        f"{name} has a {tolerance.measure} of {error:.3g}, over {tolerance.error:g}"
        for name, error in errors.items()
        if error > tolerance.error
    ] + [
        f"{name} differs in {share:.0%} of its values, over {tolerance.wrong_labels:.0%}"
        for name, share in wrong_labels.items()
        if share > tolerance.wrong_labels
    ]
    return Check.judged(
        "; ".join(failures) or None,
        measure=tolerance.measure,
        error=max(errors.values(), default=0.0),
        tolerance=tolerance.error,
        wrong_labels=max(wrong_labels.values(), default=0.0),
        inputs=len(expected),
    )


def mismatch(wanted: Tensors, got: Tensors) -> str | None:
    """What is wrong with outputs whatever the order of their values, and at any precision."""
    for name, want in wanted.items():
        if name not in got or got[name].size != want.size:
            return (
                f"{name} should hold {want.size:,} values, but has {np.size(got.get(name, [])):,}"
            )
        if not np.isfinite(got[name].ravel()[np.isfinite(want.ravel())]).all():
            return f"{name} holds NaN or infinite values, which the reference does not"
    return None


def _parts(
    wanted: Tensors, got: Tensors, layout: Layout | None
) -> Iterator[tuple[str, Array, Array]]:
    """Fields of different scales are judged apart, lest boxes in pixels drown the scores."""
    for number, (name, want) in enumerate(wanted.items()):
        have = got[name].reshape(want.shape)
        if number == 0 and layout == "darknet":
            columns = zip(
                _DARKNET_COLUMNS, want.reshape(-1, 7).T, have.reshape(-1, 7).T, strict=True
            )
            for column, a, b in columns:
                is_label = column == "class"
                yield f"{name} ({column})", a.round().astype(int) if is_label else a, b
        elif number == 0 and layout in ("yolov5", "yolov8"):
            axis = -1 if layout == "yolov5" else 1
            halves = (np.split(tensor, [4], axis) for tensor in (want, have))
            for field, a, b in zip(("boxes", "scores"), *halves, strict=True):
                yield f"{name} ({field})", a, b
        elif want.size:
            yield name, want, have


def _error(want: Array, have: Array, precision: Precision, floor: float) -> float:
    want, have = want.astype(np.float64), have.astype(np.float64)
    scale = _rms(want)
    if precision == "fp32":  # Absolute for values up to 1, relative above.
        return float(np.max(np.abs(have - want) / np.maximum(np.abs(want), max(scale, 1))))
    return _rms(have - want) / max(scale, floor)


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
