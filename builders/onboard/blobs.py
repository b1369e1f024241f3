"""Blobs, which are files named by their hash: resumable uploads, and downloads."""

import errno
import glob
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from typing import IO, Dict, Iterable, List

from builders.onboard import disk
from builders.onboard.disk import Json
from builders.onboard.heartbeat import beat, heartbeat
from builders.onboard.layout import WorkFolder
from builders.onboard.prune import prune

# Every blob has this modification time, so a change to it shows without hashing.
# The access time says when it was last used.
SEALED_MTIME = 946684800
SECONDS_TO_GIVE_UP_ON_CLIENT = 900
STREAM_BYTES = 128 << 10
WRITE_BACK_BYTES = 8 << 20


def seal(path: str) -> None:
    with suppress(PermissionError):  # Not every file system has modes.
        os.chmod(path, 0o444)
    os.utime(path, (time.time(), SEALED_MTIME))


def find_missing(work: WorkFolder, files: Iterable[Json]) -> Dict[str, int]:
    """Return how many bytes have arrived of each missing blob. Mark the other blobs as used."""
    missing = {}
    for file in files:
        digest = file["sha256"]
        with suppress(FileNotFoundError):
            found = os.stat(work.blob(digest))
            if (found.st_size, found.st_mtime) == (file["size"], SEALED_MTIME):
                seal(work.blob(digest))
                continue
        sizes = [_size(path) for path in _partials(work, digest)]
        missing[digest] = min(max(sizes, default=0), file["size"])
    return missing


def check(request: Json) -> Json:
    work = WorkFolder(request["root"])
    work.create()
    with work.exclusive():
        missing = find_missing(work, request["files"])
        if missing:
            prune(work, request["cache_bytes"])
    return {"missing": missing, "folder": work.blobs}


def receive(request: Json) -> Json:
    """Store the files that follow on standard input. One that arrives damaged stays missing."""
    work = WorkFolder(request["root"])
    disk.widen_pipe(sys.stdin.fileno())
    _require_room(work, sum(file["size"] - file.get("offset", 0) for file in request["files"]))
    for file in request["files"]:
        own = disk.unique(os.path.join(work.partial, file["sha256"]))
        try:
            if not (_copy(file, own) if "source" in file else _receive_one(work, file, own)):
                break
        except OSError:  # Do not leave a device with its disk full.
            disk.delete(own)
            raise
        with suppress(FileNotFoundError):  # Another client was quicker, and has tidied up.
            seal(own)
            os.replace(own, work.blob(file["sha256"]))
        for leftover in _partials(work, file["sha256"]):
            disk.delete(leftover)
    return {}


def send(request: Json) -> None:
    """Write the files one after another, leaving out the first `skip` bytes of the whole."""
    skip = request["skip"]
    for file in request["files"]:
        if skip < file["size"]:
            with open(os.path.expanduser(file["path"]), "rb") as stream:
                stream.seek(skip)
                for chunk in _chunks(stream, file["size"] - skip):
                    sys.stdout.buffer.write(chunk)
        skip = max(0, skip - file["size"])


def measure(request: Json) -> Json:
    return {"size": os.path.getsize(os.path.expanduser(request["path"]))}


def adopt(work: WorkFolder, path: str) -> Json:
    """Make a job's output a blob, which outlasts the job and need never be uploaded."""
    digest = disk.sha256_of(path)
    temporary = disk.unique(os.path.join(work.partial, "output"))
    disk.link_or_copy(path, temporary)
    seal(temporary)
    os.replace(temporary, work.blob(digest))
    disk.delete(temporary)  # Renaming a file to another name of its own does nothing.
    return {"path": work.blob(digest), "sha256": digest, "size": os.path.getsize(path)}


def _require_room(work: WorkFolder, size: int) -> None:
    free = disk.free_bytes(work.root)
    if size > free:
        problem = "{:,} bytes are to be sent, and {} has {:,} free".format(size, work.root, free)
        raise OSError(errno.ENOSPC, problem)


def _copy(file: Json, own: str) -> bool:
    """Copy a file on this machine. It is hashed again only if it changed since the client did."""
    with heartbeat(), open(own, "wb") as stream:
        with open(file["source"], "rb") as source:
            shutil.copyfileobj(source, stream, disk.CHUNK_BYTES)
            untouched = os.fstat(source.fileno()).st_ctime_ns == file["ctime_ns"]
        disk.sync(stream)
        if untouched or disk.sha256_of(own) == file["sha256"]:
            return True
    disk.delete(own)
    return False


def _receive_one(work: WorkFolder, file: Json, own: str) -> bool:
    with heartbeat():
        if file["offset"] and not _resume(work, file, own):
            return False
    with open(own, "a+b") as stream:
        disk.try_lock(stream.fileno())
        stream.truncate(file["offset"])
        stream.seek(0)
        with heartbeat():
            digest = disk.hash_rest(stream)
        written_back = file["offset"]
        for chunk in _chunks(sys.stdin.buffer, file["size"] - file["offset"]):
            # When its packets vanish, nothing else tells this process that the client has gone.
            signal.alarm(SECONDS_TO_GIVE_UP_ON_CLIENT)
            stream.write(chunk)
            digest.update(chunk)
            if stream.tell() - written_back >= WRITE_BACK_BYTES:
                disk.start_writing_back(stream, written_back)
                written_back = stream.tell()
            beat()  # On a slow link, the client has sent its last byte long before it is here.
        if stream.tell() < file["size"]:
            return False
        with heartbeat():
            disk.sync(stream)
    if digest.hexdigest() != file["sha256"]:
        for suspect in _partials(work, file["sha256"]):
            disk.delete(suspect)
        return False
    return True


def _resume(work: WorkFolder, file: Json, own: str) -> bool:
    """Resume an earlier upload. If its receiver is still alive, copy the file and do not wait."""
    for path in _partials(work, file["sha256"]):
        if _size(path) >= file["offset"]:
            with suppress(FileNotFoundError):
                if disk.is_locked(path):
                    shutil.copyfile(path, own)
                else:
                    os.rename(path, own)
                return True
    return False


def _chunks(stream: IO[bytes], size: int) -> Iterable[bytes]:
    while size > 0:
        chunk = stream.read(min(size, STREAM_BYTES))
        if not chunk:
            return
        size -= len(chunk)
        yield chunk


def _partials(work: WorkFolder, digest: str) -> List[str]:
    return glob.glob(os.path.join(glob.escape(work.partial), digest + ".*"))


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return 0
