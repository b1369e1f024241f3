"""Writing files so that a crash, a full disk or a second process never leaves half of one."""

import fcntl
import hashlib
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

CHUNK_BYTES = 1 << 20
TEMPORARY_NAMES = f".*.{'[0-9a-f]' * 8}.tmp"
"""A pattern for all that `temporary_name` gives."""

# A write within one tick of the file system's clock after our read would leave no trace.
_FINE_TICK_SECONDS = 0.02
_COARSE_TICK_SECONDS = 2.0

Digest = Callable[[Path], str]
"""A function that gives a file's SHA-256, such as `sha256_of` or a cache of it."""


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while chunk := stream.read(CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def copy_and_hash(source: Path, destination: Path) -> str | None:
    """The SHA-256 of the bytes that were copied, or `None` if `source` cannot be opened."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        stream = source.open("rb")
    except OSError:
        return None
    digest = hashlib.sha256()
    with stream, destination.open("xb") as copy:
        while chunk := stream.read(CHUNK_BYTES):
            digest.update(chunk)
            copy.write(chunk)
    return digest.hexdigest()


class Signature(NamedTuple):
    """Size and mtime can be put back after a change; ctime and the inode cannot."""

    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


def signature_of(path: Path, *, follow_symlinks: bool = True) -> Signature:
    s = path.stat(follow_symlinks=follow_symlinks)
    return Signature(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns)


def wait_for_next_tick(path: Path, *, however_coarse: bool = False) -> bool:
    """Wait briefly, and return whether any later write is sure to change the ctime."""
    changed = path.stat().st_ctime_ns
    age, is_coarse = time.time() - changed / 1e9, changed % 1_000_000_000 == 0
    tick = _COARSE_TICK_SECONDS if is_coarse else _FINE_TICK_SECONDS
    if is_coarse and not however_coarse:
        return age > tick
    time.sleep(min(max(tick - age, 0), tick))
    return True


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.tmp")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A stream whose content replaces `path` only if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_name(path)
    try:
        with temporary.open("xb") as stream:
            yield stream
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)


class Update(Protocol):
    """A change to several files, which are first written under temporary names."""

    staged: dict[Path, Path]
    """The temporary file for each destination."""

    def stage(self) -> None: ...

    def swap_in(self) -> None: ...


def apply_together(updates: Sequence[Update]) -> None:
    """Stage them all before any is swapped in, so that a full disk replaces nothing."""
    try:
        for update in updates:
            update.stage()
        for update in updates:
            for temporary in update.staged.values():
                sync(temporary)
        for update in updates:
            update.swap_in()
    finally:
        for update in updates:
            for temporary in update.staged.values():
                temporary.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, before_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold an exclusive lock on a file or folder. The kernel drops it if the process dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDONLY | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            before_waiting()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A temporary folder in `parent`. Those that killed commands left there are removed."""
    parent.mkdir(parents=True, exist_ok=True)
    with locked(parent):
        for leftover in parent.iterdir():
            _remove_if_unlocked(leftover)
        folder = Path(tempfile.mkdtemp(dir=parent))
        owner = os.open(folder, os.O_RDONLY)
        fcntl.flock(owner, fcntl.LOCK_EX)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(owner)


def _remove_if_unlocked(folder: Path) -> None:
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder, ignore_errors=True)
        finally:
            os.close(descriptor)
