"""Files and locks that survive a crash, a power cut or a second process.

shutil and hashlib are imported where they are used, since they would slow every survey.
"""

import fcntl
import json
import os
import sys
from contextlib import contextmanager, suppress
from typing import IO, Any, Dict, Iterator

Json = Dict[str, Any]

CHUNK_BYTES = 1 << 20
_F_SETPIPE_SZ = 1031  # Python names it from 3.10.


def unique(path: str) -> str:
    return "{}.{}".format(path, os.urandom(6).hex())


def read_json(path: str) -> Any:
    """The file's value, or None if it is missing or damaged."""
    try:
        with open(path, encoding="utf-8") as stream:
            return json.load(stream)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def write_json(path: str, value: object) -> None:
    temporary = unique(path)
    with open(temporary, "w", encoding="utf-8") as stream:
        json.dump(value, stream)
        sync(stream)
    os.replace(temporary, path)


def sync(stream: IO[Any]) -> None:
    stream.flush()
    os.fsync(stream.fileno())


def touch(path: str) -> None:
    with open(path, "a"):
        os.utime(path)


def hash_rest(stream: IO[bytes]) -> Any:
    """Hash the rest of `stream`, and return the SHA-256 object."""
    import hashlib

    digest = hashlib.sha256()
    for chunk in iter(lambda: stream.read(CHUNK_BYTES), b""):
        digest.update(chunk)
    return digest


def sha256_of(path: str) -> str:
    with open(path, "rb") as stream:
        return str(hash_rest(stream).hexdigest())


def sync_path(path: str) -> None:
    """Flush a file or a folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def free_bytes(path: str) -> int:
    found = os.statvfs(path)
    return found.f_bavail * found.f_frsize


def link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:  # exFAT and some network file systems have no hard links.
        import shutil

        shutil.copy2(source, destination)


def delete(path: str) -> None:
    """Remove a file or a folder, if it is still there."""
    try:
        os.unlink(path)
    except OSError:
        import shutil

        shutil.rmtree(path, ignore_errors=True)


def try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_locked(path: str) -> bool:
    try:
        with open(path, "rb") as stream:
            return not try_lock(stream.fileno(), fcntl.LOCK_SH)
    except (FileNotFoundError, NotADirectoryError):
        return False


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Lock a folder, or a file, which is created if need be."""
    flags = os.O_RDONLY if os.path.isdir(path) else os.O_WRONLY | os.O_CREAT
    descriptor = os.open(path, flags, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def umask(mask: int) -> Iterator[None]:
    previous = os.umask(mask)
    try:
        yield
    finally:
        os.umask(previous)


def start_writing_back(stream: IO[bytes], offset: int) -> None:
    """Send the file's end to the disk without waiting, so that the last sync has little to do."""
    with suppress(AttributeError, OSError):  # macOS has no such call.
        os.posix_fadvise(stream.fileno(), offset, 0, os.POSIX_FADV_DONTNEED)


def widen_pipe(descriptor: int) -> None:
    """With the usual 64 KiB, sshd and this process wake each other for every two packets."""
    if sys.platform == "linux":
        with suppress(OSError):  # It may be a socket, or the user's pipes may be at their limit.
            fcntl.fcntl(descriptor, _F_SETPIPE_SZ, CHUNK_BYTES)
