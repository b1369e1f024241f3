"""The table of GPU architectures, and of the TensorRT versions that build for each."""

from collections.abc import Sequence
from functools import cache
from typing import TypeVar

from orchestrator.locations import bundled
from orchestrator.text import read_toml
from orchestrator.values import Setting, Version, parse_version


class _Row(Setting):
    since: str


class GpuArchitecture(_Row):
    name: str
    int8: bool


class GpuRange(_Row):
    oldest: str
    newest: str | None = None


class _DlaRange(_Row):
    before: str | None = None
    boards: tuple[str, ...] = ()


class _Table(Setting):
    architectures: tuple[GpuArchitecture, ...]
    tensorrt: tuple[GpuRange, ...]
    rtx: tuple[str, ...]
    dla: tuple[_DlaRange, ...]


RowT = TypeVar("RowT", bound=_Row)


@cache
def _table() -> _Table:
    return _Table(**read_toml(bundled("targets") / "gpus.toml"))


def _padded(version: str) -> Version:
    return (*parse_version(version), 0, 0, 0)[:3]


def _row_for(version: str, rows: Sequence[RowT]) -> RowT:
    return next((row for row in reversed(rows) if _padded(row.since) <= _padded(version)), rows[0])


def architecture_of(compute_capability: str) -> GpuArchitecture:
    return _row_for(compute_capability, _table().architectures)


def gpu_range(tensorrt: str) -> GpuRange:
    return _row_for(tensorrt, _table().tensorrt)


def supports(tensorrt: str, compute_capability: str, *, rtx: bool = False) -> bool:
    """Whether a version of TensorRT, or TensorRT-RTX, builds for a discrete GPU."""
    if rtx:
        return compute_capability in _table().rtx
    limits, gpu = gpu_range(tensorrt), _padded(compute_capability)
    return _padded(limits.oldest) <= gpu <= _padded(limits.newest or compute_capability)


def supports_dla(tensorrt: str, board: str | None) -> bool:
    row, version = _row_for(tensorrt, _table().dla), _padded(tensorrt)
    return (
        _padded(row.since) <= version
        and (row.before is None or version < _padded(row.before))
        and (not row.boards or board in row.boards)
    )
