"""Putting stored engines where users' programs load them, without overwriting someone's work."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import BuildFailed, InputError
from orchestrator.files import (
    TEMPORARY_NAMES,
    apply_together,
    locked,
    sha256_of,
    sync,
    temporary_name,
)
from orchestrator.formats.base import Model
from orchestrator.store.digests import Digests
from orchestrator.store.engines import Entry
from orchestrator.store.manifest import Manifest, manifest_path, read_manifest
from orchestrator.store.ownership import pending_path, plugin_to_use, require_replaceable


@dataclass(frozen=True)
class Publication:
    entry: Entry
    model: Model
    destination: Path


def publish(
    publications: Sequence[Publication], digests: Digests, *, force: bool = False
) -> list[Manifest]:
    """Put engines into their one folder, and return their manifests as they are there."""
    folder = publications[0].destination.parent
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        for leftover in folder.glob(TEMPORARY_NAMES):
            leftover.unlink()
        updates = [_EngineUpdate(publication, digests, force) for publication in publications]
        apply_together(updates)
        sync(folder)
        for publication in publications:
            digests.of(publication.destination)  # So that the next build need not read it.
    return [update.manifest for update in updates]


class _EngineUpdate:
    """The change from what is at one destination to what should be."""

    def __init__(self, publication: Publication, digests: Digests, force: bool) -> None:
        self._entry, self._engine = publication.entry, publication.destination
        self._digests = digests
        self.staged: dict[Path, Path] = {}
        if not force:  # It was when the build began, but that may be half an hour ago.
            require_replaceable(self._engine, publication.model, digests)
        stored = self._entry.manifest
        plugins = [
            plugin_to_use(plugin, stored, self._engine, digests, force=force)
            for plugin in stored.plugins
        ]
        self.manifest = stored.delivered_as(self._engine.name, publication.model.name, plugins)

    def stage(self) -> None:
        self._finish_interrupted_swap()
        stored_files = self._entry.manifest.delivered
        for stored, file in zip(stored_files, self.manifest.delivered, strict=True):
            path = self._engine.with_name(file.file)
            if not (path.is_file() and self._digests.of(path) == file.sha256):
                self._stage_copy(self._entry.folder / stored.file, path, file.sha256)
        path, text = manifest_path(self._engine), self.manifest.to_json().encode()
        if not path.is_file() or path.read_bytes() != text:
            self.staged[path] = temporary_name(path)
            self.staged[path].write_bytes(text)

    def swap_in(self) -> None:
        manifest, pending = manifest_path(self._engine), pending_path(self._engine)
        if manifest in self.staged:
            self.staged[manifest].replace(pending)
        for file in reversed(self.manifest.delivered):
            if (path := self._engine.with_name(file.file)) in self.staged:
                self.staged[path].replace(path)
        if manifest in self.staged:
            pending.replace(manifest)

    def _stage_copy(self, source: Path, path: Path, sha256: str) -> None:
        self.staged[path] = temporary_name(path)
        shutil.copyfile(source, self.staged[path])
        if sha256_of(self.staged[path]) != sha256:
            raise BuildFailed(
                f"{source.name} was replaced in the store while it was being published.",
                "Run the same command again.",
            )

    def _finish_interrupted_swap(self) -> None:
        pending = pending_path(self._engine)
        with suppress(InputError, FileNotFoundError):
            if read_manifest(pending).engine.sha256 == self._digests.of(self._engine):
                pending.replace(manifest_path(self._engine))
        pending.unlink(missing_ok=True)
