"""Exporting named engines in one of the formats."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.data.files import read_names
from orchestrator.errors import InputError, suggest
from orchestrator.export.deepstream import deepstream_folder
from orchestrator.export.engine import ExportedEngine
from orchestrator.export.folder import write_folders
from orchestrator.export.python import python_folder
from orchestrator.export.triton import triton_folder
from orchestrator.store.engines import Store
from orchestrator.store.search import find_engine

EXPORTERS = {"python": python_folder, "triton": triton_folder, "deepstream": deepstream_folder}


@dataclass(frozen=True)
class ExportResult:
    """One exported model."""

    name: str
    folder: Path
    files: tuple[str, ...]
    """Relative to `folder`."""
    next_steps: tuple[str, ...]
    warnings: tuple[str, ...]


def export(
    engines: Sequence[str | Path], kind: str, out: Path, names: Path | None, *, force: bool
) -> list[ExportResult]:
    """Write a folder in `out` for each engine name. If one is refused, none is written."""
    if kind not in EXPORTERS:
        raise InputError(f"{kind!r} is not an export format.", suggest(kind, EXPORTERS))
    groups = _by_name(engines, read_names(names) if names else ())
    folders = [EXPORTERS[kind](builds) for builds in groups]
    write_folders(folders, out, force=force)
    return [
        ExportResult(
            folder.name,
            out / folder.name,
            tuple(folder.files),
            folder.next_steps,
            (*_failed_checks(builds), *folder.warnings),
        )
        for folder, builds in zip(folders, groups, strict=True)
    ]


def _by_name(engines: Sequence[str | Path], names: tuple[str, ...]) -> list[list[ExportedEngine]]:
    store = Store()
    groups: dict[str, dict[str, ExportedEngine]] = {}
    for reference in engines:
        engine = ExportedEngine(*find_engine(reference, store), names)
        engine.require_exportable()
        # Devices of one fingerprint each get a copy of the same build.
        groups.setdefault(engine.name, {}).setdefault(engine.manifest.key, engine)
    return [list(builds.values()) for builds in groups.values()]


def _failed_checks(builds: Sequence[ExportedEngine]) -> list[str]:
    return [
        f"The engine failed its {name} check: {check.reason}"
        for engine in builds
        for name, check in engine.manifest.checks.items()
        if check.status == "failed"
    ]
