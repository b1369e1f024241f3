"""Engines in a registry. Each is one artifact with its manifest and plugins, tagged by its key."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from orchestrate_oci.errors import Corrupt
from orchestrate_oci.repository import Artifact, Descriptor, Repository
from orchestrator.errors import BuildFailed, InputError
from orchestrator.events import Reporter
from orchestrator.registries import DamagedArtifact, download_bytes, download_file, registry_errors
from orchestrator.store.engines import MANIFEST_FILE, Entry, Store
from orchestrator.store.manifest import DeliveredFile, Manifest, parse_manifest
from orchestrator.store.search import SHORT_KEY
from orchestrator.text import MAX_TEXT_BYTES
from orchestrator.values import digest_of

KIND = "engine"
PARALLEL_LOOKUPS = 8
MAX_NAME_BYTES = 255
_TAG = re.compile(f"{KIND}-([0-9a-f]{{64}})")


@dataclass(frozen=True)
class RegistryListing:
    manifests: list[Manifest]
    """Newest first."""
    damaged: dict[str, str]
    """What is wrong with each of the other keys."""


class EngineRegistry:
    def __init__(self, repository: Repository) -> None:
        self.address = repository.address
        self._repository = repository

    def reference(self, key: str) -> str:
        return f"{self.address}:{KIND}-{key}"

    def find(self, key: str) -> Manifest | None:
        """The manifest of a key, checked against that key and against the artifact's files."""
        short = key[:SHORT_KEY]
        with registry_errors(self.address):
            if not (artifact := self._repository.get(f"{KIND}-{key}", KIND)):
                return None
            files = dict(artifact.files)
            if not (blob := files.pop(MANIFEST_FILE, None)):
                raise Corrupt(f"{short} has no {MANIFEST_FILE}")
            text = download_bytes(self._repository, blob, MAX_TEXT_BYTES).decode(errors="replace")
            try:
                manifest = parse_manifest(text, f"the manifest of {short}")
            except InputError as error:
                raise Corrupt(error.cause.rstrip(".")) from error
            if problem := _problem_with(manifest, key):
                raise Corrupt(f"the manifest of {short} {problem}")
            if files != {file.file: _blob_of(file) for file in manifest.delivered}:
                raise Corrupt(f"the files of {short} are not those of its manifest")
            return manifest

    def keys(self) -> list[str]:
        with registry_errors(self.address):
            return [match[1] for tag in self._repository.tags() if (match := _TAG.fullmatch(tag))]

    def listing(self) -> RegistryListing:
        damaged: dict[str, str] = {}

        def find(key: str) -> Manifest | None:
            try:
                return self.find(key)
            except DamagedArtifact as error:
                damaged[key] = error.cause
                return None

        with ThreadPoolExecutor(PARALLEL_LOOKUPS) as pool:
            found = [manifest for manifest in pool.map(find, self.keys()) if manifest]
        return RegistryListing(sorted(found, key=lambda m: m.created, reverse=True), damaged)

    def pull(self, manifest: Manifest, store: Store, reporter: Reporter) -> Entry:
        """Store the files of a manifest from `find`, which the caller may have renamed."""
        reporter.stage("pulling")
        with store.scratch() as scratch, registry_errors(self.address):
            for file in manifest.delivered:
                download_file(self._repository, _blob_of(file), scratch / file.file, reporter)
            files = {file.file: scratch / file.file for file in manifest.delivered}
            return store.add(manifest, files, checked=True)

    def push(
        self, manifest: Manifest, engine: Path, reporter: Reporter, *, repair: bool = False
    ) -> None:
        """Replace any artifact of that key. `repair` also sends blobs that are there already."""
        if problem := _problem_with(manifest, manifest.key):
            raise BuildFailed(f"The manifest of {engine} {problem}.", "Build the engine again.")
        reporter.stage("pushing")
        repository, progress = self._repository, reporter.progress
        paths = manifest.delivered_paths(engine)
        with registry_errors(self.address):
            files = {
                file.file: repository.upload(path, _blob_of(file), progress, repair)
                for path, file in zip(paths, manifest.delivered, strict=True)
            }
            text = manifest.to_json().encode()
            files[MANIFEST_FILE] = repository.upload(text, even_if_present=repair)
            repository.put(f"{KIND}-{manifest.key}", Artifact(KIND, files, _annotations(manifest)))


def _blob_of(file: DeliveredFile) -> Descriptor:
    return Descriptor(file.sha256, file.size)


def _problem_with(manifest: Manifest, key: str) -> str | None:
    fingerprint = manifest.fingerprint.model_dump(mode="json", exclude_none=True)
    if manifest.key != key or digest_of(manifest.identity) != key:
        return "belongs to another build"
    if manifest.identity.get("fingerprint") != fingerprint:
        return "names another device than its key does"
    if any(check.status == "failed" for check in manifest.checks.values()):
        return "has a check that failed"
    names = [MANIFEST_FILE, *(file.file for file in manifest.delivered)]
    are_plain = all(name.isprintable() and len(name.encode()) <= MAX_NAME_BYTES for name in names)
    if not are_plain or len({name.casefold() for name in names}) < len(names):
        return "has a file name that cannot be stored"
    return None


def _annotations(manifest: Manifest) -> dict[str, str]:
    """What a registry's own pages show."""
    fingerprint = manifest.fingerprint
    return {
        "org.opencontainers.image.created": manifest.created.isoformat(timespec="seconds"),
        "org.opencontainers.image.description": f"{manifest.model.name} "
        f"({manifest.build.precision}) for {fingerprint.device}, TensorRT {fingerprint.tensorrt}",
    }
