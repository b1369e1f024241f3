"""Comparing outputs whose rows may come in any order."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from orchestrator.graph.graph import Array
from orchestrator.graph.reference import Tensors
from orchestrator.heads.tensors import SMALLEST_DETECTOR_SCALE, TOLERANCES
from orchestrator.options import Precision
from orchestrator.store.manifest import Check

MAX_ROWS_SOUGHT = 1000


def compare_rows(
    expected: Sequence[Tensors],
    actual: Sequence[Tensors],
    batches: Sequence[int],
    precision: Precision,
) -> Check:
    """Each side's rows must have a match on the other. `batches` has the size of each feed."""
    found: dict[str, list[bool]] = defaultdict(list)
    for wanted, got, batch in zip(expected, actual, batches, strict=True):
        for name, want in wanted.items():
            if name not in got:
                return Check.judged(f"{name} is missing")
            if np.isfinite(want).all() and not np.isfinite(got[name]).all():
                return Check.judged(f"{name} holds NaN or infinite values")
            found[name] += _seek(want, got[name], batch, precision)
    allowed = TOLERANCES[precision].wrong_labels
    failures = [
        f"{name} has no match for {matches.count(False)} of {len(matches)} rows, over {allowed:.0%}"
        for name, matches in found.items()
        # However few there are, one of them may lie on a threshold.
        if matches.count(False) > max(allowed * len(matches), 1)
    ]
    matched = sum(map(sum, found.values()))
    if not failures and not matched:
        return Check.not_run("the reference gives no rows to compare with")
    rows = sum(map(len, found.values()))
    summary = f"{matched} of {rows} rows match, in any order"
    return Check.judged("; ".join(failures) or None, summary=summary, rows=rows, matched=matched)


def _seek(want: Array, have: Array, batch: int, precision: Precision) -> Iterator[bool]:
    is_batched = want.ndim > 1 and want.shape[:1] == have.shape[:1] == (batch,)
    left, right = (_filled_rows(tensor, 2 if is_batched else 1) for tensor in (want, have))
    if not len(left) or not len(right) or left.shape[1] != right.shape[1]:
        yield from [False] * (len(left) + len(right))
        return
    scale = np.sqrt(np.mean(np.square(left), axis=0))
    scale = scale.clip(min=1 if precision == "fp32" else SMALLEST_DETECTOR_SCALE)
    reach = scale * TOLERANCES[precision].error if want.dtype.kind == "f" else 0
    for rows, others in ((left, right), (right, left)):
        for row in rows[:: math.ceil(len(rows) / MAX_ROWS_SOUGHT)]:
            yield bool((np.abs(others - row) <= reach).all(axis=1).any())


def _filled_rows(tensor: Array, leading_axes: int) -> Array:
    """Without the zeros that pad a table, which would outvote the few rows that say something."""
    shape = math.prod(tensor.shape[:leading_axes]), math.prod(tensor.shape[leading_axes:])
    rows: Array = np.nan_to_num(tensor.astype(np.float32)).astype(np.float64).reshape(shape)
    return rows[rows.any(axis=1)]
