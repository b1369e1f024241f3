"""Files by content: receiving them, resumably, and sending files back."""

import errno
import glob
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from typing import IO, Any, Dict, Iterable, List

from builders.onboard import disk
from builders.onboard.heartbeat import beat, heartbeat
from builders.onboard.layout import WorkFolder
from builders.onboard.prune import prune

# Every blob has this modification time, so one that was written to since shows without hashing.
# The access time says when it was last wanted.
SEALED_MTIME = 946684800
SECONDS_TO_GIVE_UP_ON_CLIENT = 900
STREAM_BYTES = 128 << 10
WRITE_BACK_BYTES = 8 << 20


def seal(path: str) -> None:
    with suppress(PermissionError):  # Not every file system has modes.
        os.chmod(path, 0o444)
    os.utime(path, (time.time(), SEALED_MTIME))


def find_missing(work: WorkFolder, files: Iterable[Dict[str, Any]]) -> Dict[str, int]:
    """For each blob that is not here, how many of its bytes are. The others count as used."""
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


def check(request: Dict[str, Any]) -> Dict[str, Any]:
    work = WorkFolder(request["root"])
    work.create()
    with work.exclusive():
        missing = find_missing(work, request["files"])
        if missing:
            prune(work, request["cache_bytes"])
    return {"missing": missing, "folder": work.blobs}


def receive(request: Dict[str, Any]) -> Dict[str, Any]:
    """Store the files that follow on standard input. One that arrives damaged stays missing."""
    work = WorkFolder(request["root"])
    disk.widen_pipe(sys.stdin.fileno())
    _require_room(work, sum(file["size"] - file.get("offset", 0) for file in request["files"]))
    for file in request["files"]:
        own = disk.unique(os.path.join(work.partial, file["sha256"]))
        try:
            if not (_copy(file, own) if "source" in file else _read_in(work, file, own)):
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


def send(request: Dict[str, Any]) -> None:
    """Write the files one after another, leaving out the first `skip` bytes of the whole."""
    skip = request["skip"]
    for file in request["files"]:
        if skip < file["size"]:
            with open(os.path.expanduser(file["path"]), "rb") as stream:
                stream.seek(skip)
                for chunk in _chunks(stream, file["size"] - skip):
                    sys.stdout.buffer.write(chunk)
        skip = max(0, skip - file["size"])


def measure(request: Dict[str, Any]) -> Dict[str, Any]:
    path = os.path.expanduser(request["path"])
    return {"size": os.path.getsize(path)}


def adopt(work: WorkFolder, path: str) -> Dict[str, Any]:
    """Make a job's output a blob, which outlasts the job and need never be uploaded."""
    with open(path, "rb") as stream:
        digest = disk.hash_rest(stream).hexdigest()
    temporary = disk.unique(os.path.join(work.partial, "output"))
    disk.link_or_copy(path, temporary)
    seal(temporary)
    os.replace(temporary, work.blob(digest))
    disk.delete(temporary)  # Renaming a file to another name of its own does nothing.
    return {"path": work.blob(digest), "sha256": digest, "size": os.path.getsize(path)}


def _require_room(work: WorkFolder, size: int) -> None:
    free = shutil.disk_usage(work.root).free
    if size > free:
        problem = "{:,} bytes are to be sent, and {} has {:,} free".format(size, work.root, free)
        raise OSError(errno.ENOSPC, problem)


def _copy(file: Dict[str, Any], own: str) -> bool:
    """Take a file of this same machine. The client's hash holds, unless it has been touched."""
    with heartbeat(), open(own, "w+b") as stream:
        with open(file["source"], "rb") as source:
            shutil.copyfileobj(source, stream, disk.CHUNK_BYTES)
            untouched = os.fstat(source.fileno()).st_ctime_ns == file["ctime_ns"]
        disk.sync(stream)
        stream.seek(0)
        if untouched or disk.hash_rest(stream).hexdigest() == file["sha256"]:
            return True
    disk.delete(own)
    return False


def _read_in(work: WorkFolder, file: Dict[str, Any], own: str) -> bool:
    with heartbeat():
        if file["offset"] and not _take_over(work, file, own):
            return False
    with open(own, "a+b") as stream:
        disk.try_lock(stream.fileno())
        stream.truncate(file["offset"])
        stream.seek(0)
        with heartbeat():
            digest = disk.hash_rest(stream)
        on_its_way = file["offset"]
        for chunk in _chunks(sys.stdin.buffer, file["size"] - file["offset"]):
            # When its packets vanish, nothing else tells this process that the client has gone.
            signal.alarm(SECONDS_TO_GIVE_UP_ON_CLIENT)
            stream.write(chunk)
            digest.update(chunk)
            if stream.tell() - on_its_way >= WRITE_BACK_BYTES:
                disk.start_writing_back(stream, on_its_way)
                on_its_way = stream.tell()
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


def _take_over(work: WorkFolder, file: Dict[str, Any], own: str) -> bool:
    """Start from an earlier upload. Its receiver may live on, so waiting for it is no option."""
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
