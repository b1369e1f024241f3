"""An exported folder as a value, and writing it without losing anything of the user's."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.files import (
    TEMPORARY_NAMES,
    apply_together,
    locked,
    sha256_of,
    sync,
    temporary_name,
    write_atomically,
)

RECEIPT = ".exported"
"""Lists the exported files' hashes, so that the next export can tell them from the user's."""


@dataclass(frozen=True)
class FileCopy:
    path: Path
    sha256: str


Content = str | FileCopy


@dataclass(frozen=True)
class ExportFolder:
    name: str
    files: dict[str, Content]
    """By relative path, in the order of writing. The config is last, after all that it names."""
    next_steps: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def hashes(self) -> set[tuple[str, str]]:
        return {
            (name, c.sha256 if isinstance(c, FileCopy) else hashlib.sha256(c.encode()).hexdigest())
            for name, c in self.files.items()
        }


def write_folders(folders: Sequence[ExportFolder], out: Path, *, force: bool) -> None:
    """Everything is checked and staged first, so a refusal or a full disk replaces nothing."""
    out.mkdir(parents=True, exist_ok=True)
    with locked(out):
        updates = [_FolderUpdate(folder, out / folder.name) for folder in folders]
        for update in updates:
            update.require_replaceable(force)
        apply_together(updates)


class _FolderUpdate:
    """Brings one exported folder up to date."""

    def __init__(self, folder: ExportFolder, path: Path) -> None:
        self._folder, self._path = folder, path
        exported = _read_receipt(path)
        known = folder.files.keys() | {name for name, _ in exported}
        present = {(n, sha256_of(path / n)) for n in known if (path / n).is_file()}
        self._ours = present & exported
        self._changed = {name for name, _ in folder.hashes - present}
        self.staged: dict[Path, Path] = {}

    def require_replaceable(self, force: bool) -> None:
        for name in sorted(self._changed - {name for name, _ in self._ours}):
            if (path := self._path / name).is_dir():
                raise InputError(f"{path} is a folder.", "Move it, or choose another --out.")
            if not force and (path.exists() or path.is_symlink()):
                raise InputError(
                    f"{path} was not exported by orchestrate, or has been changed since.",
                    "Replace it with --force, or choose another folder with --out.",
                )

    def stage(self) -> None:
        for leftover in self._path.rglob(TEMPORARY_NAMES):
            leftover.unlink()
        for name, content in self._folder.files.items():
            if name not in self._changed:
                continue
            path = self._path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary = self.staged[path] = temporary_name(path)
            if isinstance(content, FileCopy):
                shutil.copyfile(content.path, temporary)
            else:
                temporary.write_bytes(content.encode())

    def swap_in(self) -> None:
        # During the swap the receipt lists old and new files, so a rerun may replace either.
        self._write_receipt(self._ours | self._folder.hashes)
        for path, temporary in self.staged.items():
            temporary.replace(path)
            sync(path.parent)
        for name in {name for name, _ in self._ours} - self._folder.files.keys():
            (self._path / name).unlink()
        self._write_receipt(self._folder.hashes)

    def _write_receipt(self, hashes: set[tuple[str, str]]) -> None:
        write_atomically(self._path / RECEIPT, json.dumps(sorted(hashes), indent=1) + "\n")


def _read_receipt(folder: Path) -> set[tuple[str, str]]:
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return {
            (name, digest)
            for name, digest in json.loads((folder / RECEIPT).read_bytes())
            if (folder / name).resolve().is_relative_to(folder.resolve())
        }
    return set()
