"""The registry as builds use it: whatever goes wrong there costs a warning, never the build.

Timing caches are one artifact for each fingerprint. A strategy's work is one for each folder.
"""

import math
import re
import threading
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TypeVar

from orchestrate_oci.errors import Corrupt
from orchestrate_oci.repository import Artifact, Descriptor
from orchestrator.config.store import StoreSettings
from orchestrator.errors import OrchestrateError, Unreachable
from orchestrator.events import Reporter
from orchestrator.files import write_atomically
from orchestrator.platforms.facts import Fingerprint
from orchestrator.registries import (
    DamagedArtifact,
    RegistryDown,
    download_bytes,
    open_repository,
    registry_errors,
)
from orchestrator.store.engines import Entry
from orchestrator.store.manifest import Manifest
from orchestrator.store.registry import EngineRegistry
from orchestrator.store.search import SHORT_KEY
from orchestrator.store.timing import MAX_CACHE_BYTES, TimingCaches, cache_name

REST_SECONDS = 120
"""How long a registry that failed is left alone, so that each step does not wait for it anew."""
MAX_FILES = 64
"""In one artifact. The oldest go first."""
MAX_WORK_BYTES = 64 << 20
UPDATE_ATTEMPTS = 4
MAX_SETTLE_SECONDS = 2.0
_WORK_FILE = re.compile(r"(?!lock$)[a-z0-9][a-z0-9.-]{0,99}")
_IF_DAMAGED = (
    "It is not used. If that recurs, delete its tag and run the registry's garbage collection."
)

T = TypeVar("T")


class SharedStore:
    def __init__(self, settings: StoreSettings) -> None:
        assert settings.registry
        self._repository = open_repository(settings.registry, settings.ca_bundle)
        self.engines = EngineRegistry(self._repository)
        self._read_only = settings.read_only
        self._failed_at = {"pull": -math.inf, "push": -math.inf}
        self._warned: set[str] = set()
        self._damaged: set[str] = set()
        """The digests of blobs that arrived damaged, which a push sends again."""
        self._updating = threading.Lock()

    def find(self, key: str, reporter: Reporter) -> Manifest | None:
        return self._attempt("pull", lambda: self.engines.find(key), reporter)

    def note_failed_pull(
        self, manifest: Manifest, error: OrchestrateError, reporter: Reporter
    ) -> None:
        if isinstance(error, DamagedArtifact):
            self._damaged |= {file.sha256 for file in manifest.delivered}
        self._note_failure("pull", error, reporter)

    def push_engine(self, entry: Entry, reporter: Reporter) -> None:
        manifest = entry.manifest
        repair = any(file.sha256 in self._damaged for file in manifest.delivered)

        def push() -> bool:
            self.engines.push(manifest, entry.engine, reporter, repair=repair)
            return True

        if not (self._read_only or self._attempt("push", push, reporter)):
            short = manifest.key[:SHORT_KEY]
            reporter.note(f"Not pushed. To share it: orchestrate engines push {short}")

    def pull_timings(
        self, fingerprint: Fingerprint, caches: TimingCaches, reporter: Reporter
    ) -> None:
        def pull() -> None:
            present = caches.names(fingerprint)
            for name, blob in self._files("timing", fingerprint.id).items():
                is_wanted = name not in present and name == cache_name(blob.sha256)
                if is_wanted and (content := self._read(blob, MAX_CACHE_BYTES, reporter)):
                    caches.add(fingerprint, content)

        self._attempt("pull", pull, reporter)

    def push_timings(
        self, fingerprint: Fingerprint, merged: Path, replaces: Collection[str], reporter: Reporter
    ) -> None:
        """`replaces` names the caches that went into `merged`. Any others stay beside it."""

        def push() -> None:
            name = cache_name(Descriptor.of(content := merged.read_bytes()).sha256)
            self._update("timing", fingerprint.id, {name: content}, replaces)

        self._attempt("push", push, reporter)

    def pull_work(self, folder: Path, reporter: Reporter) -> None:
        """Fetch the files that a strategy's folder lacks. It is `KIND/KEY` in the store."""

        def pull() -> None:
            for name, blob in self._files(folder.parent.name, folder.name).items():
                is_wanted = _WORK_FILE.fullmatch(name) and not (folder / name).exists()
                if is_wanted and (content := self._read(blob, MAX_WORK_BYTES, reporter)):
                    write_atomically(folder / name, content)

        self._attempt("pull", pull, reporter)

    def push_work(self, folder: Path, reporter: Reporter) -> None:
        def push() -> None:
            paths = [path for path in sorted(folder.glob("*")) if _WORK_FILE.fullmatch(path.name)]
            if files := {path.name: path.read_bytes() for path in paths}:
                self._update(folder.parent.name, folder.name, files, ())

        self._attempt("push", push, reporter)

    def _files(self, kind: str, key: str) -> dict[str, Descriptor]:
        artifact = self._repository.get(f"{kind}-{key}", kind)
        return dict(list(artifact.files.items())[-MAX_FILES:]) if artifact else {}

    def _read(self, blob: Descriptor, max_bytes: int, reporter: Reporter) -> bytes | None:
        """One damaged file does not cost the others."""
        try:
            with registry_errors(self._repository.address):
                return download_bytes(self._repository, blob, max_bytes)
        except DamagedArtifact as error:
            self._damaged.add(blob.sha256)
            self._note_failure("pull", error, reporter)
            return None

    def _update(
        self, kind: str, key: str, contents: Mapping[str, bytes], replaces: Collection[str]
    ) -> None:
        """Add files to an artifact that other clients may be changing too.

        A registry has no conditional write. So this reads the artifact again once a rival's update
        would have landed, and repeats its own if that was overwritten.
        """
        repository, ours = self._repository, {}
        for name, content in contents.items():
            blob = Descriptor.of(content)
            repair = blob.sha256 in self._damaged
            ours[name] = repository.upload(content, blob, even_if_present=repair)
        with self._updating:
            for _ in range(UPDATE_ATTEMPTS):
                started = time.monotonic()
                try:
                    present = self._files(kind, key)
                except Corrupt:
                    present = {}
                kept = {
                    name: blob
                    for name, blob in present.items()
                    if name not in replaces and blob.sha256 not in self._damaged
                }
                if kept | ours == present:
                    return
                repository.put(f"{kind}-{key}", Artifact(kind, kept | ours, {}))
                time.sleep(min(time.monotonic() - started, MAX_SETTLE_SECONDS))

    def _attempt(self, direction: str, action: Callable[[], T], reporter: Reporter) -> T | None:
        is_resting = time.monotonic() - self._failed_at[direction] < REST_SECONDS
        if is_resting or (direction == "push" and self._read_only):
            return None
        try:
            with registry_errors(self._repository.address):
                return action()
        except OrchestrateError as error:
            self._note_failure(direction, error, reporter)
        except OSError as error:
            reporter.warn(f"The registry is left out of this step: {error}")
        return None

    def _note_failure(self, direction: str, error: OrchestrateError, reporter: Reporter) -> None:
        if isinstance(error, Unreachable):
            self._failed_at[direction] = time.monotonic()
        if isinstance(error, RegistryDown):
            self._failed_at["push"] = time.monotonic()
        if error.cause not in self._warned:
            self._warned.add(error.cause)
            remedy = _IF_DAMAGED if isinstance(error, DamagedArtifact) else error.remedy
            reporter.warn(f"{error.cause} {remedy}")
