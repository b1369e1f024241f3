"""Which files in a folder of published engines are ours to replace."""

from contextlib import suppress
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.formats.base import Model
from orchestrator.store.digests import Digests
from orchestrator.store.manifest import Manifest, PluginFile, manifest_path, read_manifest

_REMEDY = "Replace it with --force, or choose another folder with --out."
_FOREIGN = "was not built by orchestrate, or has been changed since"


def pending_path(engine: Path) -> Path:
    """Where a new manifest waits for its engine, so that a crash leaves no engine disowned."""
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


def plugin_to_use(
    plugin: PluginFile, manifest: Manifest, engine: Path, digests: Digests, *, force: bool
) -> PluginFile:
    """A folder's engines share one library. No two compilations of it need be alike, so the one
    that is there stays if it has the same sources; if not, it is not taken from under them."""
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
    # An engine of another fingerprint is left from before an upgrade, and loads no more.
    others = {
        neighbour.name: found
        for neighbour, found in users.items()
        if neighbour != engine and found.fingerprint == manifest.fingerprint
    }
    if others and all(_sources(found) == _sources(manifest) for found in others.values()):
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


def _sources(manifest: Manifest) -> dict[str, str]:
    return {k: v for k, v in manifest.build.recipe.items() if k.startswith("plugin ")}


def _manifests_of(engine: Path) -> list[Manifest]:
    manifests = []
    for path in (manifest_path(engine), pending_path(engine)):
        with suppress(InputError, OSError):
            manifests.append(read_manifest(path))
    return manifests


def _is_same_model(previous: Manifest, model: Model, digests: Digests) -> bool:
    """New content at the old path is a new version, and so is the old content at a new path."""
    return any(
        file.path == str(path) or file.sha256 == digests.of(path)
        for role, path in model.files.items()
        if (file := previous.model.files.get(role))
    )
