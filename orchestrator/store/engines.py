"""The content-keyed store of engines.

An entry is a folder, named by its key, that appears and disappears in one rename.
"""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import BuildFailed, InputError
from orchestrator.files import locked, scratch_folder, sync, write_atomically
from orchestrator.locations import home
from orchestrator.store.digests import Digests
from orchestrator.store.manifest import Manifest, read_manifest
from orchestrator.store.timing import TimingCaches

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
_KEYS = "[0-9a-f]" * 64


@dataclass(frozen=True)
class Entry:
    folder: Path
    manifest: Manifest

    @property
    def engine(self) -> Path:
        return self.folder / self.manifest.engine.file


@dataclass(frozen=True)
class DamagedEntry:
    folder: Path
    problem: str


class Store:
    def __init__(self, root: Path | None = None) -> None:
        self.root = root or home()
        self.digests = Digests(self.root / "digests")
        self.timing_caches = TimingCaches(self.root / "timing")
        self._engines = self.root / "engines"
        self._check_format()

    def get(self, key: str) -> Entry | DamagedEntry | None:
        """The entry for a key, verified against its manifest."""
        folder = self._engines / key
        return self.verified(_read(folder)) if folder.is_dir() else None

    def entries(self) -> list[Entry | DamagedEntry]:
        """Every entry, newest first. Only the manifests are read."""
        found = [_read(folder) for folder in self._engines.glob(_KEYS)]
        return sorted(
            found, key=lambda e: -e.manifest.created.timestamp() if isinstance(e, Entry) else 0
        )

    def verified(self, entry: Entry | DamagedEntry) -> Entry | DamagedEntry:
        """The entry itself, or a `DamagedEntry` if a file does not match its manifest."""
        for file in entry.manifest.delivered if isinstance(entry, Entry) else ():
            try:
                if self.digests.of(entry.folder / file.file) != file.sha256:
                    return DamagedEntry(entry.folder, f"{file.file} does not match its hash")
            except FileNotFoundError:
                return DamagedEntry(entry.folder, f"{file.file} is missing")
            except OSError as error:
                return DamagedEntry(entry.folder, f"{file.file} cannot be read: {error.strerror}")
        return entry

    def add(self, manifest: Manifest, files: Mapping[str, Path], *, checked: bool = False) -> Entry:
        """Move a build's files in from a `scratch` folder, by the names in its manifest.

        They are hashed again, unless they were `checked` against it as they were written.
        """
        folder = self._engines / manifest.key
        with self.scratch() as scratch:
            staged = scratch / "entry"
            write_atomically(staged / MANIFEST_FILE, manifest.to_json())
            for name, path in files.items():
                sync(path)
                path.replace(staged / name)
            sync(staged)
            self._engines.mkdir(exist_ok=True)
            with locked(self._engines):
                self.remove(folder)
                staged.replace(folder)
                for file in manifest.delivered if checked else ():
                    self.digests.record(folder / file.file, file.sha256)
            sync(self._engines)
        # This also caches the hashes, so that a cached build need not read the files.
        if isinstance(entry := self.verified(Entry(folder, manifest)), DamagedEntry):
            raise BuildFailed(f"In the store, {entry.problem}.", f"Check the disk of {self.root}.")
        return entry

    def amend(self, entry: Entry, manifest: Manifest) -> Entry:
        """Give an entry a manifest that says more of the same files. A read-only store is left."""
        if manifest != entry.manifest:
            with suppress(OSError), locked(self._engines):
                if _read(entry.folder) == entry:
                    write_atomically(entry.folder / MANIFEST_FILE, manifest.to_json())
        return Entry(entry.folder, manifest)

    def remove(self, folder: Path) -> None:
        try:
            with self.scratch() as scratch, suppress(FileNotFoundError):
                folder.replace(scratch / "removed")
        except OSError:  # A full disk has no room even for a folder, and needs this the most.
            shutil.rmtree(folder)

    def lock_key(
        self, key: str, before_waiting: Callable[[], None]
    ) -> AbstractContextManager[None]:
        """Lock a key while its entry is made, so that a second command waits for it."""
        return locked(self.root / "locks" / key, before_waiting)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder on the store's disk."""
        with scratch_folder(self.root / "scratch") as folder:
            with locked(folder.parent):
                if not (marker := self.root / "format").exists():
                    write_atomically(marker, f"{FORMAT_VERSION}\n")
            yield folder

    def _check_format(self) -> None:
        with suppress(FileNotFoundError, ValueError):
            if (version := int((self.root / "format").read_text())) > FORMAT_VERSION:
                raise InputError(
                    f"The store in {self.root} has format {version}, from a later release.",
                    "Upgrade orchestrate, or point ORCHESTRATE_HOME at another folder.",
                )


def _read(folder: Path) -> Entry | DamagedEntry:
    try:
        manifest = read_manifest(folder / MANIFEST_FILE)
    except InputError:
        return DamagedEntry(folder, "its manifest cannot be read")
    if manifest.key != folder.name:
        return DamagedEntry(folder, "its manifest belongs to another build")
    return Entry(folder, manifest)
