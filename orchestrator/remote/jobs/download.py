"""Fetching files from a target: resumable, and in place only once their hash is right."""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from pydantic import Field

from orchestrator import locations
from orchestrator.errors import BuildFailed
from orchestrator.events import Reporter
from orchestrator.files import CHUNK_BYTES, replacing
from orchestrator.remote.jobs.bandwidth import Bandwidth
from orchestrator.remote.jobs.scripts import bad_reply, stream_script
from orchestrator.remote.transports.base import Transport, reconnecting
from orchestrator.text import format_bytes, printable
from orchestrator.values import Record, digest_of

ATTEMPTS = 2
ABANDONED_SECONDS = 7 * 24 * 3600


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
        """The files come as one stream, so many small ones cost a single round trip."""
        wanted = list(files.values())
        with _partial_file(digest_of([file.sha256 for file in wanted])) as partial:
            for attempts_left in reversed(range(ATTEMPTS)):
                reconnecting(lambda: self._fill(partial, wanted, reporter))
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
        stream_script(self.transport, "blobs.send", request, keep)


@contextmanager
def _partial_file(name: str) -> Iterator[BinaryIO]:
    """A file that survives a failure of the block, for the next run to go on with."""
    folder = locations.home() / "downloads"
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.iterdir():
        with suppress(FileNotFoundError):
            if time.time() - old.stat().st_mtime > ABANDONED_SECONDS:
                old.unlink()
    with (folder / name).open("a+b") as stream:
        # Whoever waited here finds the whole content, even though its name has gone.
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
