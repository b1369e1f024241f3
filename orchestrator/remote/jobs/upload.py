"""Sending files to a target's blobs: hashed, resumable, and only what it lacks."""

import hashlib
import io
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from orchestrator.errors import BuildFailed, InputError
from orchestrator.events import Reporter
from orchestrator.files import CHUNK_BYTES, sha256_of
from orchestrator.locations import bundled
from orchestrator.remote.jobs.bandwidth import Bandwidth
from orchestrator.remote.jobs.scripts import call_script
from orchestrator.remote.transports.base import Transport, reconnecting
from orchestrator.text import format_bytes

ATTEMPTS = 3


@dataclass(frozen=True)
class Blob:
    """Local content, and the name that it has on any target."""

    source: Path | bytes
    sha256: str
    size: int
    ctime_ns: int = 0

    @classmethod
    def of(cls, source: Path | bytes) -> "Blob":
        if isinstance(source, bytes):
            return cls(source, hashlib.sha256(source).hexdigest(), len(source))
        try:
            found = source.stat()
            return _hashed(source.absolute(), found.st_ino, found.st_size, found.st_ctime_ns)
        except OSError as error:
            raise InputError(f"Cannot read {source}: {error.strerror}.") from error

    def describe(self) -> dict[str, Any]:
        return {"sha256": self.sha256, "size": self.size}

    def open(self) -> BinaryIO:
        return io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source.open("rb")


@lru_cache(maxsize=1024)
def _hashed(path: Path, inode: int, size: int, ctime_ns: int) -> Blob:
    """One pass over a file, however many hosts it goes to."""
    return Blob(path, sha256_of(path), size, ctime_ns)


@dataclass(frozen=True)
class Uploader:
    transport: Transport
    root: str
    bandwidth: Bandwidth | None

    def upload(
        self,
        blobs: Sequence[Blob],
        find_missing: Callable[[], Mapping[str, int]],
        reporter: Reporter,
    ) -> None:
        """Send until none is missing. `find_missing` says how much of each has arrived."""
        by_digest = {blob.sha256: blob for blob in blobs}

        def attempt() -> None:
            for _ in range(ATTEMPTS):
                if not (missing := find_missing()):
                    return
                wanted = by_digest.keys() & missing.keys()
                self._send({by_digest[digest]: missing[digest] for digest in wanted}, reporter)
            if find_missing():
                raise BuildFailed(
                    f"A file reached {self.transport.host.name} damaged, {ATTEMPTS} times over.",
                    "Check that nothing is writing to the inputs, and the device's storage.",
                )

        reconnecting(attempt)

    def _send(self, offsets: Mapping[Blob, int], reporter: Reporter) -> None:
        files, streamed = [], {}
        for blob, offset in offsets.items():
            if self.transport.host.is_local and isinstance(blob.source, Path):
                how = {"source": str(blob.source), "ctime_ns": blob.ctime_ns}
            else:
                how = {"offset": offset}
                streamed[blob] = offset
            files.append(blob.describe() | how)
        if not self.transport.host.is_local:
            left = sum(blob.size - offset for blob, offset in offsets.items())
            reporter.stage("uploading")
            reporter.log(f"Uploading {format_bytes(left)}")
        request = {"root": self.root, "files": files}
        payload = self._read(streamed, reporter)
        call_script(self.transport, "blobs.receive", request, payload=payload)

    def _read(self, offsets: Mapping[Blob, int], reporter: Reporter) -> Iterator[bytes]:
        total, done = sum(blob.size for blob in offsets), sum(offsets.values())
        step = min(CHUNK_BYTES, self.bandwidth.turn_bytes) if self.bandwidth else CHUNK_BYTES
        for blob, offset in offsets.items():
            with blob.open() as stream:
                stream.seek(offset)
                while chunk := stream.read(min(step, blob.size - stream.tell())):
                    if self.bandwidth:
                        self.bandwidth.spend(len(chunk))
                    yield chunk
                    done += len(chunk)
                    if not self.transport.host.is_local:
                        reporter.progress(done / total)


@cache
def code_archive() -> bytes:
    """A zip file whose bytes depend on nothing but the files' names and content."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for folder in (bundled("builders"), bundled("plugins")):
            for path in sorted(folder.rglob("*")):
                name = path.relative_to(folder.parent)
                if path.is_file() and not _is_litter(name):
                    entry = zipfile.ZipInfo(name.as_posix())
                    archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _is_litter(name: Path) -> bool:
    return any(part == "__pycache__" or part.startswith(".") for part in name.parts)
