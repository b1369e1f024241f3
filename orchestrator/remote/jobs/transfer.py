"""Moving files to and from a target: hashed, resumable, and under a shared bandwidth cap."""

import fcntl
import hashlib
import io
import os
import shutil
import threading
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import Field

from orchestrator import locations
from orchestrator.errors import BuildFailed, InputError
from orchestrator.events import Reporter
from orchestrator.files import CHUNK_BYTES, replacing, sha256_of
from orchestrator.remote.jobs.scripts import bad_reply, call_script, run_script
from orchestrator.remote.transports.base import Transport, reconnecting
from orchestrator.text import format_bytes, printable
from orchestrator.values import Record, digest_of

_TURNS_PER_SECOND = 50
_MIN_TURN_BYTES = 256
UPLOAD_ATTEMPTS = 3
DOWNLOAD_ATTEMPTS = 2
ABANDONED_SECONDS = 7 * 24 * 3600


class Bandwidth:
    """A rate limit. All the transfers that share one stay under it together."""

    def __init__(self, bytes_per_second: float) -> None:
        self._rate = bytes_per_second
        self._lock = threading.Lock()
        self._free_at = 0.0
        # Turns are short, so that none of many transfers waits long enough to look dead.
        self.turn_bytes = max(_MIN_TURN_BYTES, int(bytes_per_second / _TURNS_PER_SECOND))

    def spend(self, count: int) -> None:
        """Wait for as long as `count` bytes take, after those that others have asked for."""
        with self._lock:
            now = time.monotonic()
            # A caller that was briefly busy with its last turn does not lose that time.
            self._free_at = max(self._free_at, now - 1 / _TURNS_PER_SECOND) + count / self._rate
            delay = self._free_at - now
        time.sleep(max(0.0, delay))


@dataclass(frozen=True)
class Blob:
    """A local file or bytes to upload. A target stores it under its hash."""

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
    """Hash a file once, however many hosts it goes to."""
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
        missing = find_missing()

        def send() -> None:
            if wanted := by_digest.keys() & missing.keys():
                self._send({by_digest[digest]: missing[digest] for digest in wanted}, reporter)

        def arrived() -> int:
            nonlocal missing
            missing = find_missing()
            return sum(missing.get(digest, blob.size) for digest, blob in by_digest.items())

        for _ in range(UPLOAD_ATTEMPTS):
            if missing:
                reconnecting(send, arrived)
                missing = find_missing()
        if missing:
            raise BuildFailed(
                f"A file reached {self.transport.host.name} damaged, {UPLOAD_ATTEMPTS} times over.",
                "Check that nothing is writing to the inputs, and the device's storage.",
            )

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
    """The code that a job runs."""
    files = locations.package_sources("orchestrate_runtime")
    for folder in (locations.bundled("builders"), locations.bundled("plugins")):
        for path in folder.rglob("*"):
            name = path.relative_to(folder.parent)
            ignored = any(part == "__pycache__" or part.startswith(".") for part in name.parts)
            if path.is_file() and not ignored:
                files[name.as_posix()] = path
    return zip_of(files)


def zip_of(files: Mapping[str, Path]) -> bytes:
    """Only names and content affect the bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for entry, path in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(entry), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


class RemoteFile(Record):
    path: str
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    size: int = Field(ge=0, lt=1 << 60)


class _WrongHash(Exception):
    pass


@dataclass(frozen=True)
class Downloader:
    transport: Transport
    bandwidth: Bandwidth | None

    def fetch(self, files: Mapping[Path, RemoteFile], reporter: Reporter) -> None:
        """Write each remote file to its local path."""
        try:
            if self.transport.host.is_local:
                for destination, file in files.items():
                    with Path(file.path).expanduser().open("rb") as source:
                        _copy_checked(source, file, destination)
            elif files:
                reporter.stage("downloading")
                self._fetch_remote(files, reporter)
        except _WrongHash as error:
            raise BuildFailed(
                f"{printable(str(error))} from {self.transport.host.name} has the wrong hash.",
                "The file was altered or the device's storage is failing. Build it again.",
            ) from error
        except OSError as error:
            raise BuildFailed(
                f"Cannot save the files from {self.transport.host.name}: {printable(str(error))}",
                "Check the free space and the permissions on this machine.",
            ) from error

    def _fetch_remote(self, files: Mapping[Path, RemoteFile], reporter: Reporter) -> None:
        """Download the files as one stream, so many small ones cost a single round trip."""
        wanted = list(files.values())
        with _partial_file(digest_of([file.sha256 for file in wanted])) as partial:
            for attempts_left in reversed(range(DOWNLOAD_ATTEMPTS)):
                reconnecting(lambda: self._fill(partial, wanted, reporter), partial.tell)
                partial.seek(0)
                try:
                    for destination, file in files.items():
                        _copy_checked(partial, file, destination)
                    return
                except _WrongHash:
                    partial.truncate(0)
                    if not attempts_left:
                        raise

    def _fill(self, partial: BinaryIO, files: list[RemoteFile], reporter: Reporter) -> None:
        total, have = sum(file.size for file in files), partial.seek(0, os.SEEK_END)
        if have >= total:
            return
        if total - have > (free := shutil.disk_usage(locations.home()).free):
            raise BuildFailed(
                f"{self.transport.host.name} has {format_bytes(total - have)} to send, "
                f"but {locations.home()} has only {format_bytes(free)} free.",
                "Free some space, for example with `orchestrate engines prune`.",
            )

        def keep(chunk: bytes) -> None:
            before = partial.tell()
            if before + len(chunk) > total:
                raise bad_reply(self.transport.host, "more bytes than its files have")
            partial.write(chunk)
            if self.bandwidth:
                self.bandwidth.spend(len(chunk))
            if before // CHUNK_BYTES != partial.tell() // CHUNK_BYTES:
                reporter.progress(partial.tell() / total)

        reporter.log(f"Downloading {format_bytes(total - have)}")
        request = {"files": [file.model_dump() for file in files], "skip": have}
        run_script(self.transport, "blobs.send", request, sink=keep)


@contextmanager
def _partial_file(name: str) -> Iterator[BinaryIO]:
    """Open a download's file. It is kept if the block fails, so that the next run can resume."""
    folder = locations.home() / "downloads"
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.iterdir():
        with suppress(FileNotFoundError):
            if time.time() - old.stat().st_mtime > ABANDONED_SECONDS:
                old.unlink()
    with (folder / name).open("a+b") as stream:
        # A process that waited here gets the whole content, even if the file has been unlinked.
        fcntl.flock(stream, fcntl.LOCK_EX)
        yield stream
        (folder / name).unlink(missing_ok=True)


def _copy_checked(source: BinaryIO, file: RemoteFile, destination: Path) -> None:
    digest, left = hashlib.sha256(), file.size
    with replacing(destination) as copy:
        while chunk := source.read(min(CHUNK_BYTES, left)):
            copy.write(chunk)
            digest.update(chunk)
            left -= len(chunk)
        if digest.hexdigest() != file.sha256:
            raise _WrongHash(destination.name)
