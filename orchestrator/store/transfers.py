"""`engines push`, `pull` and `list --remote`. Unlike a build, these fail if the registry does."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from orchestrator.config.store import READ_ONLY_VARIABLE, REGISTRY_VARIABLE, StoreSettings
from orchestrator.errors import InputError, suggest
from orchestrator.events import Reporter
from orchestrator.registries import DamagedArtifact, open_repository
from orchestrator.store.engines import DamagedEntry, Entry, Store
from orchestrator.store.manifest import Manifest
from orchestrator.store.registry import EngineRegistry
from orchestrator.store.search import SHORT_KEY, SHORTEST_KEY, ambiguous, find_engine


@dataclass(frozen=True)
class TransferResult:
    key: str
    model: str
    status: Literal["pushed", "pulled", "present"]
    """`present` if the other side had that key already."""
    reference: str
    """The artifact, as `oras` takes it."""


def registry_of(settings: StoreSettings) -> EngineRegistry:
    if not settings.registry:
        raise InputError(
            "No registry is set.",
            f"Set `registry` under [store] in orchestrate.toml, or {REGISTRY_VARIABLE}.",
        )
    return EngineRegistry(open_repository(settings.registry, settings.ca_bundle))


def push(
    names: Sequence[str | Path] | None, settings: StoreSettings, reporter: Reporter, *, force: bool
) -> list[TransferResult]:
    """Push the engines that are named, or else every intact one in the store."""
    registry, store = registry_of(settings), Store()
    if settings.read_only:
        raise InputError(
            f"{registry.address} is set to be read-only.",
            f"Remove `read_only` under [store], and unset {READ_ONLY_VARIABLE}.",
        )
    if names is None:
        entries = [store.verified(entry) for entry in store.entries()]
        for each in entries:
            if isinstance(each, DamagedEntry):
                reporter.warn(f"{each.folder.name[:SHORT_KEY]} is not pushed: {each.problem}.")
        engines = [(each.manifest, each.engine) for each in entries if isinstance(each, Entry)]
    else:
        engines = [_intact(name, store) for name in names]
    results = []
    for manifest, path in engines:
        about = reporter.about(manifest.model.name)
        if is_sent := force or not _has(registry, manifest.key):
            registry.push(manifest, path, about, repair=force)
        about.done()
        results.append(_result(manifest, "pushed" if is_sent else "present", registry))
    return results


def pull(
    names: Sequence[str], settings: StoreSettings, reporter: Reporter, *, force: bool
) -> list[TransferResult]:
    registry, store = registry_of(settings), Store()
    results = []
    for manifest in [_find(name, registry) for name in names]:
        about = reporter.about(manifest.model.name)
        with store.lock_key(manifest.key, lambda: None):
            if is_missing := force or not isinstance(store.get(manifest.key), Entry):
                registry.pull(manifest, store, about)
        about.done()
        results.append(_result(manifest, "pulled" if is_missing else "present", registry))
    return results


def _result(
    manifest: Manifest, status: Literal["pushed", "pulled", "present"], registry: EngineRegistry
) -> TransferResult:
    key = manifest.key
    return TransferResult(key, manifest.model.name, status, registry.reference(key))


def _intact(name: str | Path, store: Store) -> tuple[Manifest, Path]:
    manifest, path = find_engine(name, store)
    found = store.verified(Entry(path.parent, manifest.delivered_as(path.name)))
    if isinstance(found, DamagedEntry):
        raise InputError(f"{name} is damaged: {found.problem}.", "Build it again.")
    return manifest, path


def _has(registry: EngineRegistry, key: str) -> bool:
    with suppress(DamagedArtifact):
        return registry.find(key) is not None
    return False


def _find(name: str, registry: EngineRegistry) -> Manifest:
    """A whole key takes one lookup, its start takes the list of tags, and a name every manifest."""
    hint = "See `orchestrate engines list --remote`."
    keys = [name] if re.fullmatch("[0-9a-f]{64}", name) else []
    if not keys and len(name) >= SHORTEST_KEY and re.fullmatch("[0-9a-f]+", name):
        keys = [key for key in registry.keys() if key.startswith(name)]  # noqa: SIM118
    if not keys:
        manifests = registry.listing().manifests
        keys = [each.key for each in manifests if name in (each.model.name, each.engine.file)]
        hint = suggest(name, {each.model.name for each in manifests}) if manifests else hint
    if len(keys) > 1:
        raise ambiguous(name, keys)
    if not (found := keys and registry.find(keys[0])):
        shown = name[:SHORT_KEY] if keys else name
        raise InputError(f"No engine in {registry.address} matches {shown!r}.", hint)
    return found
