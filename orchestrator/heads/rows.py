"""Comparing outputs whose rows a TopK or NMS selects, so that rounding can reorder them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from orchestrator.arrays import Array, Tensors, np
from orchestrator.heads.tensors import SMALLEST_DETECTOR_SCALE, TOLERANCES
from orchestrator.options import Precision
from orchestrator.values import Check

MAX_ROWS_SOUGHT = 1000
_MAX_ID_COLUMNS = 2  # Such as an image's and a class's. More whole numbers are rounded pixels.


def compare_rows(
    expected: Sequence[Tensors],
    actual: Sequence[Tensors],
    batches: Sequence[int],
    precision: Precision,
    groups: Sequence[Sequence[str]],
    tolerance: float | None = None,
) -> Check:
    """Each side's rows must have a match on the other. `batches` has the size of each feed.

    The outputs of a group that have equally many rows are matched as one table.
    """
    error = tolerance or TOLERANCES[precision].error
    floor = 1 if precision == "fp32" else SMALLEST_DETECTOR_SCALE
    kept: dict[str, list[bool]] = defaultdict(list)  # The reference's rows.
    added: dict[str, list[bool]] = defaultdict(list)  # The engine's.
    for wanted, got, batch in zip(expected, actual, batches, strict=True):
        for name in (name for group in groups for name in group):
            if name not in got:
                return Check.judged(f"{name} is missing")
            if np.isfinite(wanted[name]).all() and not np.isfinite(got[name]).all():
                return Check.judged(f"{name} holds NaN or infinite values")
        for names, left, right in _tables(wanted, got, batch, groups):
            label = ", ".join(names)
            is_float = [wanted[name].dtype.kind == "f" for name in names]
            exact = np.concatenate(list(map(_exact_columns, left, is_float)))
            ours, theirs = _without_padding(left), _without_padding(right)
            scale = np.sqrt(np.square(ours).sum(axis=0) / max(len(ours), 1)).clip(min=floor)
            reach = np.where(exact, 0, error)
            kept[label] += _seek(ours, theirs, scale, reach)
            added[label] += _seek(theirs, ours, scale, reach)

    allowed = TOLERANCES[precision].wrong_labels
    found = {label: kept[label] + added[label] for label in kept}
    failures = [
        f"{label} has no match for {matches.count(False)} of {len(matches)} rows, "
        f"over {allowed:.0%}"
        for label, matches in found.items()
        # One row may be unmatched, since its score may lie on a threshold, but not the only one.
        if matches.count(False) > max(allowed * len(matches), 1) or kept[label] == [False]
    ]
    matched = sum(map(sum, found.values()))
    if not failures and not matched:
        return Check.not_run("the reference gives no rows to compare with")
    rows = sum(map(len, found.values()))
    summary = f"{matched} of {rows} rows match, in any order"
    return Check.judged("; ".join(failures) or None, summary=summary, rows=rows, matched=matched)


def _tables(
    wanted: Tensors, got: Tensors, batch: int, groups: Sequence[Sequence[str]]
) -> Iterator[tuple[list[str], list[Array], list[Array]]]:
    """The outputs that describe the same rows, and each side's as two-dimensional arrays."""

    def is_batched(name: str) -> bool:
        return wanted[name].ndim > 1 and wanted[name].shape[:1] == got[name].shape[:1] == (batch,)

    for group in groups:
        by_count = defaultdict(list)
        for name in group:
            axes = 2 if is_batched(name) else 1
            left, right = _as_rows(wanted[name], axes), _as_rows(got[name], axes)
            by_count[len(left), len(right)].append((name, left, right))
        for members in by_count.values():
            names, lefts, rights = map(list, zip(*members, strict=True))
            yield names, lefts, rights


def _as_rows(tensor: Array, leading_axes: int) -> Array:
    shape = math.prod(tensor.shape[:leading_axes]), math.prod(tensor.shape[leading_axes:])
    return np.asarray(np.nan_to_num(tensor.astype(np.float32)), np.float64).reshape(shape)


def _exact_columns(rows: Array, is_float: bool) -> Array:
    """Class ids must be equal, also where they are stored as floats."""
    is_whole = (rows == rows.round()).all(axis=0)
    varies = (rows != rows[:1]).any(axis=0)
    return np.asarray(is_whole & (not is_float or (is_whole & varies).sum() <= _MAX_ID_COLUMNS))


def _without_padding(parts: Sequence[Array]) -> Array:
    """One table, without the rows of zeros, which would outnumber the real ones."""
    rows = np.hstack(parts)
    return rows[rows.any(axis=1)]


def _seek(rows: Array, others: Array, scale: Array, reach: Array) -> list[bool]:
    sought = rows[:: math.ceil(len(rows) / MAX_ROWS_SOUGHT) or 1]
    if rows.shape[1] != others.shape[1]:
        return [False] * len(sought)
    return [
        bool((np.abs(others - row) <= reach * np.maximum(scale, np.abs(row))).all(axis=1).any())
        for row in sought
    ]
