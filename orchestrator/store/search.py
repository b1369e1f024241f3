"""Finding engines in the store: the one that the user names, or those that can be pruned."""

from collections import Counter
from collections.abc import Hashable, Iterator
from datetime import datetime, timedelta, timezone
from pathlib import Path

from orchestrator.errors import InputError, suggest
from orchestrator.store.engines import DamagedEntry, Entry, Store
from orchestrator.store.manifest import Manifest, manifest_path, read_manifest

SHORT_KEY = 12
SHORTEST_KEY = 4


def find_engine(reference: str | Path, store: Store) -> tuple[Manifest, Path]:
    """The manifest and file for a path, the start of a key, or a name that only one engine has."""
    path, text = Path(reference), str(reference)
    if path.is_file():
        engine = path.with_suffix("") if path.suffix == ".json" else path
        if manifest_path(engine).exists():
            return read_manifest(manifest_path(engine)), engine
    entries = [entry for entry in store.entries() if isinstance(entry, Entry)]
    matches = [
        entry
        for entry in entries
        if text in (entry.manifest.model.name, entry.manifest.engine.file, str(entry.engine))
        or (len(text) >= SHORTEST_KEY and entry.manifest.key.startswith(text))
    ]
    if len(matches) == 1:
        return matches[0].manifest, matches[0].engine
    if matches:
        raise ambiguous(text, [entry.manifest.key for entry in matches])
    if path.is_file():
        raise InputError(
            f"{path} has no manifest beside it.", "Name an engine that orchestrate built."
        )
    names = {entry.manifest.model.name for entry in entries}
    hint = suggest(text, names) if names else "Give an engine's path, or build one first."
    raise InputError(f"No engine matches {text!r}.", hint)


def ambiguous(name: str, keys: list[str]) -> InputError:
    some = ", ".join(key[:SHORT_KEY] for key in keys[:10])
    return InputError(f"{len(keys)} engines match {name!r}.", f"Name one by its key: {some}.")


def prunable(store: Store, keep: int, older_than_days: float) -> Iterator[Entry | DamagedEntry]:
    """Damaged entries, and old ones past the newest `keep` of each variant and fingerprint."""
    cutoff = datetime.now(timezone.utc) - timedelta(days=older_than_days)
    seen: Counter[Hashable] = Counter()
    for entry in map(store.verified, store.entries()):
        if isinstance(entry, DamagedEntry):
            yield entry
        else:
            seen[variant := _variant(entry.manifest)] += 1
            if seen[variant] > keep and entry.manifest.created <= cutoff:
                yield entry


def _variant(manifest: Manifest) -> Hashable:
    """What a build shares with those that it supersedes.

    Names are not enough: two projects may each have a `yolov4-416`, and an engine that was pulled
    from a device has no precision or DLA core in its name.
    """
    definition = next((file.path for file in manifest.model.files.values()), None)
    build = manifest.build
    return definition, manifest.engine.file, build.precision, build.dla_core, manifest.fingerprint
