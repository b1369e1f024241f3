"""A device's report on one deployment. These types validate it, since it is not trusted."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    AwareDatetime,
    Field,
    NonNegativeInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from orchestrator.errors import InputError
from orchestrator.fleet.desired import DesiredEngine, release_id
from orchestrator.store.manifest import FileName, Manifest, Sha256, parse_manifest
from orchestrator.text import printable
from orchestrator.values import Record, Tensor, digest_of

FORMAT_VERSION = 1
MAX_TEXT_CHARACTERS = 2000

DeviceText = Annotated[
    str, AfterValidator(lambda text: printable(" ".join(text[:MAX_TEXT_CHARACTERS].split())))
]
ReleaseName = Annotated[str, Field(pattern="^[0-9]{6}$")]


class ReleasedFile(Record):
    sha256: Sha256
    size: NonNegativeInt


class ReleasedEngine(Record):
    """Enough to load an engine and to compare its tensors, even with its manifest gone."""

    model: DeviceText
    key: Sha256
    source: Sha256
    """Its key with the fingerprint left out: the same model and options on any device."""
    plugins: tuple[FileName, ...] = ()
    dla_core: int | None = None
    tensors: tuple[Tensor, ...] = ()
    implicit_batch: int | None = None


class Release(Record):
    name: ReleaseName
    id: Sha256
    """The hash of its engines' names and keys, so it is the same on every device that has it."""
    created: AwareDatetime
    by: DeviceText
    previous: ReleaseName | None = None
    engines: dict[FileName, ReleasedEngine]
    files: dict[FileName, ReleasedFile]
    altered: tuple[DeviceText, ...] = ()


class Hold(Record):
    id: Sha256
    keys: tuple[Sha256, ...] = ()
    """The keys of the engines that were new in the release."""
    sources: tuple[Sha256, ...] = ()
    """Its new models, if an operator rolled it back. They stay held after a JetPack upgrade."""
    reason: DeviceText
    by: DeviceText
    at: AwareDatetime

    def covers(self, engines: Sequence[DesiredEngine]) -> bool:
        ids = {engine.key for engine in engines} | {engine.source for engine in engines}
        has_same_changes = any(new and ids.issuperset(new) for new in (self.keys, self.sources))
        return has_same_changes or self.id == release_id(engines)

    def __str__(self) -> str:
        return f"{self.reason} ({self.by}, {self.at:%Y-%m-%d %H:%M} UTC)"


class HistoryEntry(Record):
    at: AwareDatetime
    by: DeviceText
    event: DeviceText
    release: ReleaseName | None = None
    detail: DeviceText = ""


class PendingSwitch(Record):
    action: Literal["install", "rollback"]
    new: ReleaseName


def _drop_invalid(records: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Leave out corrupt records, so that one does not put its whole device beyond repair."""
    try:
        return validate(records)
    except ValidationError as error:
        invalid = {fault["loc"][0] for fault in error.errors() if fault["loc"]}
    if isinstance(records, dict):
        return validate({name: one for name, one in records.items() if name not in invalid})
    if isinstance(records, list):
        return validate([one for index, one in enumerate(records) if index not in invalid])
    return validate(records)


class Snapshot(Record):
    root: str
    revision: NonNegativeInt
    current: ReleaseName | None
    releases: Annotated[dict[ReleaseName, Release], WrapValidator(_drop_invalid)]
    manifests: dict[str, Annotated[str, AfterValidator(sys.intern)]]
    """The live release's manifests that match its record, by engine file."""
    holds: tuple[Hold, ...]
    history: Annotated[tuple[HistoryEntry, ...], WrapValidator(_drop_invalid)]
    pending: PendingSwitch | None
    stopped: bool
    busy: bool
    foreign: bool
    writable: bool

    @property
    def live(self) -> Release | None:
        return self.releases.get(self.current or "")

    @property
    def previous(self) -> Release | None:
        return self.releases.get(self.live.previous or "") if self.live else None

    @property
    def unfinished_step(self) -> str | None:
        """Describe what a step has started and not finished, if anything."""
        if self.pending and self.busy:
            return f"the switch to release {self.pending.new} is under way"
        if self.pending:
            return f"the switch to release {self.pending.new} was cut short before its verdict"
        if self.stopped and not self.busy:
            return "the application was stopped, and not started again"
        return None

    def manifest(self, engine: str) -> Manifest | None:
        """A live engine's manifest, if it agrees with itself and with the release's record."""
        live, manifest = self.live, _parse(self.manifests.get(engine, ""))
        if not (live and manifest and engine in live.engines):
            return None
        recorded = all(
            file.file in live.files and live.files[file.file].sha256 == file.sha256
            for file in manifest.delivered
        )
        released, plugins = live.engines[engine], tuple(p.file for p in manifest.plugins)
        stated = manifest.engine.file, manifest.key, plugins
        return manifest if recorded and stated == (engine, released.key, released.plugins) else None

    def altered(self, engine: str) -> list[str]:
        """The files of a live engine that are no longer what was released."""
        assert self.live
        files = [engine, f"{engine}.json", *self.live.engines[engine].plugins]
        found = [file for file in files if file in self.live.altered]
        return found or ([] if self.manifest(engine) else [f"{engine}.json"])

    def intact(self, engine: str, key: str) -> Manifest | None:
        """The manifest of a live engine that is the build `key`, untouched."""
        manifest = self.manifest(engine)
        return manifest if manifest and manifest.key == key and not self.altered(engine) else None

    def kept_files(self) -> Iterator[tuple[str, str]]:
        """The hash of each intact file in any release, and its path under `releases/`."""
        for name, release in self.releases.items():
            for file, facts in release.files.items():
                if file not in release.altered:
                    yield facts.sha256, f"{name}/{file}"


@lru_cache(maxsize=256)
def _parse(text: str) -> Manifest | None:
    """Cached, since devices of one kind have the same few manifests."""
    with suppress(InputError, ValueError):
        manifest = parse_manifest(text, "a device's manifest")
        manifest.to_json()  # Some that can be read nest too deeply to be written.
        has_parts = all(isinstance(part, dict) for part in manifest.identity.values())
        if has_parts and digest_of(manifest.identity) == manifest.key:
            return manifest
    return None
