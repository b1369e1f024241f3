"""Putting stored engines where users' programs load them, without overwriting someone's work."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.data.plugin_libraries import library_role
from orchestrator.errors import BuildFailed, InputError
from orchestrator.files import (
    TEMPORARY_NAMES,
    apply_together,
    copy_and_hash,
    locked,
    sync,
    temporary_name,
)
from orchestrator.formats.base import Model
from orchestrator.store.digests import Digests
from orchestrator.store.engines import Entry
from orchestrator.store.identity import file_digests
from orchestrator.store.manifest import Manifest, PluginFile, manifest_path, read_manifest

_REMEDY = "Replace it with --force, or choose another folder with --out."
_FOREIGN = "was not built by orchestrate, or has been changed since"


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
    """Replaces the engine at one destination, with its plugins and its manifest."""

    def __init__(self, publication: Publication, digests: Digests, force: bool) -> None:
        self._entry, self._engine = publication.entry, publication.destination
        self._digests = digests
        self.staged: dict[Path, Path] = {}
        if not force:  # Check again, since the build may have taken half an hour.
            require_replaceable(self._engine, publication.model, digests)
        stored = self._entry.manifest
        plugins = [
            _plugin_to_use(plugin, stored, self._engine, digests, force=force)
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
        manifest, pending = manifest_path(self._engine), _pending_path(self._engine)
        if manifest in self.staged:
            self.staged[manifest].replace(pending)
        for file in reversed(self.manifest.delivered):
            if (path := self._engine.with_name(file.file)) in self.staged:
                self.staged[path].replace(path)
        if manifest in self.staged:
            pending.replace(manifest)

    def _stage_copy(self, source: Path, path: Path, sha256: str) -> None:
        self.staged[path] = temporary_name(path)
        if copy_and_hash(source, self.staged[path]) != sha256:
            raise BuildFailed(
                f"{source.name} was replaced in the store while it was being published.",
                "Run the same command again.",
            )

    def _finish_interrupted_swap(self) -> None:
        pending = _pending_path(self._engine)
        with suppress(InputError, FileNotFoundError):
            if read_manifest(pending).engine.sha256 == self._digests.of(self._engine):
                pending.replace(manifest_path(self._engine))
        pending.unlink(missing_ok=True)


def _pending_path(engine: Path) -> Path:
    """The new manifest's name during a swap, so that a crash leaves no engine without one."""
    return engine.with_name(f".{engine.name}.json.pending")


def require_replaceable(destination: Path, model: Model, digests: Digests) -> None:
    """Only an untouched engine that we built from this same model may be replaced."""
    if not destination.exists():
        return
    digest = digests.of(destination)
    previous = next((m for m in _manifests_of(destination) if m.engine.sha256 == digest), None)
    if previous is None:
        raise InputError(f"{destination} exists and {_FOREIGN}.", _REMEDY)
    if not _is_same_model(previous, model, digests):
        raise InputError(
            f"{destination} exists and was built from another model, {previous.model.source}.",
            _REMEDY,
        )


def _plugin_to_use(
    plugin: PluginFile, manifest: Manifest, engine: Path, digests: Digests, *, force: bool
) -> PluginFile:
    """Choose between a new plugin library and the one that the folder's engines already share.

    Compilation is not reproducible, so an existing library with the same sources is kept. One with
    other sources is not replaced while other engines use it.
    """
    path = engine.with_name(plugin.file)
    if not path.is_file() or (digest := digests.of(path)) == plugin.sha256:
        return plugin
    present = PluginFile(file=plugin.file, sha256=digest, size=path.stat().st_size)
    users = {
        neighbour: found
        for neighbour in sorted({engine, *engine.parent.iterdir()})
        for found in _manifests_of(neighbour)
        if present in found.plugins
    }
    # An engine of another fingerprint is left from before an upgrade, and no longer loads.
    others = {
        neighbour.name: found
        for neighbour, found in users.items()
        if neighbour != engine and found.fingerprint == manifest.fingerprint
    }
    sources = _sources(plugin, manifest)
    if others and all(_sources(present, found) == sources for found in others.values()):
        return present
    if force or (users and not others):
        return plugin
    if not users:
        raise InputError(f"{path} exists and {_FOREIGN}.", _REMEDY)
    raise InputError(
        f"{path} comes from other sources than {engine.name} needs, "
        f"and is in use by {', '.join(others)}.",
        "Choose another folder with --out, or build them all again with --force.",
    )


def _sources(plugin: PluginFile, manifest: Manifest) -> dict[str, str]:
    """What a library was made from. The user's own is known only by its hash."""
    if library_role(plugin.file) in manifest.identity.get("data", {}):
        return {plugin.file: plugin.sha256}
    return {k: v for k, v in manifest.build.recipe.items() if k.startswith("plugin ")}


def _manifests_of(engine: Path) -> list[Manifest]:
    manifests = []
    for path in (manifest_path(engine), _pending_path(engine)):
        with suppress(InputError, OSError):
            manifests.append(read_manifest(path))
    return manifests


def _is_same_model(previous: Manifest, model: Model, digests: Digests) -> bool:
    """New content at the old path is a new version, and so is the old content at a new path."""
    return any(
        file.path == str(path) or file.sha256 == file_digests(model, digests)[role]
        for role, path in model.files.items()
        if (file := previous.model.files.get(role))
    )
