"""TensorRT's timing caches, kept for each fingerprint.

Only TensorRT can merge caches. So a build gets a copy of each, and its merged cache replaces
them. Any that another build or an import added meanwhile stay for the next build.
"""

import hashlib
import re
import zipfile
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.files import replacing, write_atomically
from orchestrator.platforms.facts import Fingerprint
from orchestrator.text import require_file

MAX_CACHE_BYTES = 1 << 30
_MEMBER = re.compile(r"([0-9a-f]{12})/([0-9a-f]{16})\.cache")


class TimingCaches:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def copy_to(self, fingerprint: Fingerprint, scratch: Path) -> list[Path]:
        """Private copies of the intact caches, which another build cannot replace meanwhile."""
        copies = []
        for path in sorted((self._folder / fingerprint.id).glob("*.cache")):
            with suppress(FileNotFoundError):
                if _name_for(content := path.read_bytes()) == path.name:
                    (scratch / path.name).write_bytes(content)
                    copies.append(scratch / path.name)
                else:
                    path.unlink()
        return copies

    def names(self, fingerprint: Fingerprint) -> set[str]:
        return {path.name for path in (self._folder / fingerprint.id).glob("*.cache")}

    def add(self, fingerprint: Fingerprint, content: bytes) -> Path:
        return self._write(fingerprint.id, content)

    def store_merged(self, fingerprint: Fingerprint, merged: Path, read: Collection[str]) -> bool:
        """Keep a build's cache in place of those that it `read`, and return whether it was kept.

        Caches only save time, so one that is absent or cannot be kept fails no build.
        """
        with suppress(OSError):
            if 0 < merged.stat().st_size <= MAX_CACHE_BYTES:
                kept = self.add(fingerprint, merged.read_bytes())
                for name in self.names(fingerprint).intersection(read) - {kept.name}:
                    kept.with_name(name).unlink(missing_ok=True)
                return True
        return False

    def export_to(self, archive: Path) -> int:
        """Write every cache into one zip file, and return how many there were."""
        paths = sorted(self._folder.glob("*/*.cache"))
        # A cache that was written while the clock said 1970 is older than ZIP allows.
        with (
            replacing(archive) as stream,
            zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as out,
        ):
            for path in paths:
                out.write(path, f"{path.parent.name}/{path.name}")
        return len(paths)

    def import_from(self, archive: Path) -> int:
        require_file(archive)
        try:
            with zipfile.ZipFile(archive) as source:
                members = source.infolist()
                for member in members:
                    match = _MEMBER.fullmatch(member.filename)
                    if not match or member.file_size > MAX_CACHE_BYTES:
                        raise zipfile.BadZipFile(f"it holds {member.filename!r}")
                    self._write(match[1], source.read(member))
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise InputError(
                f"{archive} is not an export of timing caches: {error}.",
                "Make one with `orchestrate timing export`.",
            ) from error
        return len(members)

    def _write(self, fingerprint_id: str, content: bytes) -> Path:
        path = self._folder / fingerprint_id / _name_for(content)
        write_atomically(path, content)
        return path


def cache_name(sha256: str) -> str:
    return f"{sha256[:16]}.cache"


def _name_for(content: bytes) -> str:
    return cache_name(hashlib.sha256(content).hexdigest())
