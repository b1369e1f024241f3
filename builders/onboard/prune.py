"""Keeping a work folder's old files within an age and a size, oldest out first."""

import glob
import os
import time
from collections import Counter
from contextlib import suppress
from typing import Dict, List, NamedTuple, Tuple

from builders.onboard import disk
from builders.onboard.layout import ACTIVE, JobFolder, WorkFolder

# Another client may be between two steps that need the same file.
GRACE_SECONDS = 600
# For a job that has ended or never started, and that nobody has collected.
ABANDONED_SECONDS = 7 * 24 * 3600
# A board with no clock battery starts in 1970, or on the day that its system was made.
CLOCK_JUMP_SECONDS = 365 * 24 * 3600
# However small they are, each makes every scan slower.
MAX_OLD_JOBS = 50

Entry = NamedTuple("Entry", [("used", float), ("path", str), ("sizes", Dict[int, int])])


def prune(work: WorkFolder, max_bytes: int) -> None:
    """Delete old files; the caller has locked the work folder. Hard links count once."""
    _discard_abandoned(work)
    max_bytes -= _prune_timing_caches(work, max_bytes)
    entries, needed = _scan(work)
    entries = [entry for entry in entries if not entry.sizes.keys() <= needed.keys()]
    sizes = {inode: size for entry in entries for inode, size in entry.sizes.items()}
    names = Counter(inode for entry in entries for inode in entry.sizes if inode not in needed)
    total = sum(sizes[inode] for inode in names)
    entries.sort(key=lambda entry: entry.used)
    jobs = [entry.path for entry in entries if os.path.dirname(entry.path) == work.jobs]
    surplus = set(jobs[:-MAX_OLD_JOBS])
    for entry in entries:
        is_recent = abs(time.time() - entry.used) < GRACE_SECONDS
        if is_recent or (total <= max_bytes and entry.path not in surplus):
            continue
        discard(work, entry.path)
        names.subtract(entry.sizes.keys())
        total -= sum(size for inode, size in entry.sizes.items() if names[inode] == 0)


def discard(work: WorkFolder, path: str) -> None:
    """Rename and then delete, so that nobody sees half a job."""
    renamed = disk.unique(os.path.join(work.partial, "discarded"))
    with suppress(FileNotFoundError):
        os.rename(path, renamed)
        disk.delete(renamed)


def _prune_timing_caches(work: WorkFolder, max_bytes: int) -> int:
    """Return the size of those that stay. They save the most for their size, so they come first."""
    caches = []
    for path in glob.glob(os.path.join(glob.escape(work.cache), "timing", "*", "*.cache")):
        with suppress(FileNotFoundError):
            caches.append((os.path.getmtime(path), os.path.getsize(path), path))
    total = 0
    for _, size, path in sorted(caches, reverse=True):
        if total + size > max_bytes:
            disk.delete(path)
        else:
            total += size
    return total


def _discard_abandoned(work: WorkFolder) -> None:
    for job in work.all_jobs():
        if job.state() in ACTIVE or _is_prunable(job):
            continue
        age = time.time() - _last_change(job)
        if not -GRACE_SECONDS < age < CLOCK_JUMP_SECONDS:
            os.utime(job.records)  # Its real age is unknown, so count from now.
        elif age > ABANDONED_SECONDS:
            discard(work, job.path)


def _scan(work: WorkFolder) -> Tuple[List[Entry], Dict[int, int]]:
    """Return what may be deleted, and the sizes by inode of what must stay."""
    entries = []
    needed = {}  # type: Dict[int, int]
    for job in work.all_jobs():
        if _is_prunable(job):
            entries.append(Entry(_last_change(job), job.path, _sizes(job.path)))
        else:
            needed.update(_sizes(job.path))
    for folder in (work.blobs, work.partial):
        for name in os.listdir(folder):
            path = os.path.join(folder, name)
            with suppress(FileNotFoundError):
                found = os.lstat(path)
                used = found.st_atime if folder == work.blobs else found.st_mtime
                entries.append(Entry(used, path, _sizes(path)))
    return entries, needed


def _is_prunable(job: JobFolder) -> bool:
    state = job.state()
    return state == "absent" or (state not in ACTIVE and os.path.exists(job.collected))


def _last_change(job: JobFolder) -> float:
    paths = (job.collected, job.records, job.path)
    return next(os.lstat(path).st_mtime for path in paths if os.path.lexists(path))


def _sizes(path: str) -> Dict[int, int]:
    inside = [os.path.join(top, name) for top, _, names in os.walk(path) for name in names]
    sizes = {}
    for file in [path, *inside]:
        with suppress(FileNotFoundError):
            found = os.lstat(file)
            sizes[found.st_ino] = found.st_size
    return sizes
