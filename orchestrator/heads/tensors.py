"""Comparing an engine's outputs with the reference's, value by value."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from orchestrator.arrays import Array, Tensors, np
from orchestrator.options import Precision
from orchestrator.values import Check


@dataclass(frozen=True)
class Tolerance:
    measure: str
    error: float
    wrong_labels: float
    """The share of class ids and other integers that may differ, since near ties flip."""


TOLERANCES: dict[Precision, Tolerance] = {
    "fp32": Tolerance("largest error", 1e-3, 0.01),
    "fp16": Tolerance("relative RMS error", 0.05, 0.2),
    # This catches only gross errors. The accuracy gate judges INT8.
    "int8": Tolerance("relative RMS error", 0.6, 0.9),
}

SMALLEST_DETECTOR_SCALE = 0.05  # Scores are near 0 almost everywhere, where noise is harmless.

Fields = Callable[[Array], dict[str, Array]]


def compare_values(
    expected: Sequence[Tensors],
    actual: Sequence[Tensors],
    precision: Precision,
    fields: Fields,
    smallest_scale: float,
    limit: float | None = None,
) -> Check:
    """Compare position by position. `fields` splits the first output into parts to judge apart."""
    tolerance = replace(TOLERANCES[precision], error=limit or TOLERANCES[precision].error)
    errors: dict[str, float] = {}
    wrong_labels: dict[str, float] = {}
    for wanted, got in zip(expected, actual, strict=True):
        if problem := mismatch(wanted, got):
            return Check.judged(problem)
        for name, want, have in _parts(wanted, got, fields):
            if want.dtype.kind != "f":
                wrong_labels[name] = max(wrong_labels.get(name, 0), float(np.mean(want != have)))
            elif (finite := np.isfinite(want)).any():
                error = _error(want[finite], have[finite], precision, smallest_scale)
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
    """Find a fault that no order of rows and no precision excuses: a wrong size, or NaN."""
    for name, want in wanted.items():
        if name not in got or got[name].size != want.size:
            return (
                f"{name} should hold {want.size:,} values, but has {np.size(got.get(name, [])):,}"
            )
        if not np.isfinite(got[name].ravel()[np.isfinite(want.ravel())]).all():
            return f"{name} holds NaN or infinite values, which the reference does not"
    return None


def _parts(wanted: Tensors, got: Tensors, fields: Fields) -> Iterator[tuple[str, Array, Array]]:
    for number, (name, want) in enumerate(wanted.items()):
        have = got[name].reshape(want.shape)
        if number == 0 and (parts := fields(want)):
            for field, values in fields(have).items():
                exact = parts[field].round().astype(int) if field == "class" else parts[field]
                if values.size:
                    yield f"{name} ({field})", exact, values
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
