"""The work folder on a target, and how a job's state is read from it.

blobs/<sha256>   files by content, which jobs link to
partial/         uploads, and job folders on their way in or out
cache/           compiled plugins and timing caches, which the jobs keep
jobs/<id>/       a job; its supervisor's records are in .job/
"""

import json
import os
from contextlib import contextmanager, suppress
from typing import Iterator, List, Optional

from builders.onboard.disk import Json, free_bytes, is_locked, locked, read_json
from builders.onboard.heartbeat import heartbeat

ACTIVE = ("queued", "running")
LOG_TAIL_BYTES = 8 << 10
TERMINATED = 143
FULL_DISK_BYTES = 1 << 20


def boot_id() -> Optional[str]:
    try:
        with open("/proc/sys/kernel/random/boot_id") as stream:
            return stream.read().strip()
    except OSError:
        return None


def announce(stage: str) -> None:
    """Report a stage, from a job that runs in its folder."""
    with suppress(OSError), open("events.jsonl", "a") as events:
        events.write(json.dumps({"stage": stage}) + "\n")


class JobFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.id = os.path.basename(path)
        self.out = os.path.join(path, "out")
        self.events = os.path.join(path, "events.jsonl")
        self.records = os.path.join(path, ".job")
        self.settings = os.path.join(self.records, "order.json")
        self.progress = os.path.join(self.records, "progress.json")
        self.exit = os.path.join(self.records, "exit.json")
        self.log = os.path.join(self.records, "log")
        self.claim = os.path.join(self.records, "claim")
        self.alive = os.path.join(self.records, "alive")
        self.cancel = os.path.join(self.records, "cancel")
        self.collected = os.path.join(self.records, "collected")

    def state(self) -> str:
        # Read in the reverse of the supervisor's order of writing, so that a race cannot mislead.
        progress = read_json(self.progress)
        alive = is_locked(self.alive)
        ending = read_json(self.exit)
        if ending:
            return "succeeded" if ending["code"] == 0 else "failed"
        if progress:
            return str(progress["state"]) if alive else "lost"
        if read_json(self.settings):
            return "prepared"
        return "absent"

    def status(self, log_bytes: int = LOG_TAIL_BYTES) -> Json:
        state = self.state()
        settings = read_json(self.settings) or {}
        progress = read_json(self.progress) or {}
        code = (read_json(self.exit) or {}).get("code")
        went_wrong = state in ("failed", "lost")
        cut_short = state == "lost" or code == TERMINATED
        return {
            "id": self.id,
            "state": state,
            "folder": self.path,
            "title": settings.get("title", ""),
            "ticket": settings.get("ticket", {}),
            "created": settings.get("created"),
            "exit_code": code,
            "cancelled": went_wrong and os.path.exists(self.cancel),
            "disk_full": went_wrong and free_bytes(os.path.dirname(self.path)) < FULL_DISK_BYTES,
            "rebooted": cut_short and progress.get("boot_id", boot_id()) != boot_id(),
            "collected": os.path.exists(self.collected),
            "log_tail": self.log_tail(log_bytes),
        }

    def outputs(self) -> List[str]:
        """The plain files under out/. A link, which could lead anywhere, is not one."""
        if os.path.islink(self.out):
            return []
        paths = [os.path.join(top, name) for top, _, names in os.walk(self.out) for name in names]
        return sorted(path for path in paths if os.path.isfile(path) and not os.path.islink(path))

    def log_tail(self, size: int) -> str:
        try:
            with open(self.log, "rb") as stream:
                stream.seek(max(0, os.fstat(stream.fileno()).st_size - size))
                return stream.read(size).decode("utf-8", "replace")
        except (FileNotFoundError, NotADirectoryError):
            return ""


class WorkFolder:
    def __init__(self, path: str) -> None:
        self.root = os.path.normpath(
            os.path.join(os.path.expanduser("~"), os.path.expanduser(path))
        )
        self.blobs = os.path.join(self.root, "blobs")
        self.partial = os.path.join(self.root, "partial")
        self.cache = os.path.join(self.root, "cache")
        self.jobs = os.path.join(self.root, "jobs")

    def create(self) -> None:
        os.makedirs(self.root, mode=0o700, exist_ok=True)
        for folder in (self.blobs, self.partial, self.cache, self.jobs):
            os.makedirs(folder, exist_ok=True)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Lock the work folder, so that no other client replaces or prunes anything in it."""
        if not os.path.isdir(self.jobs):
            yield
            return
        with heartbeat(), locked(os.path.join(self.root, "lock")):
            yield

    def blob(self, digest: str) -> str:
        return os.path.join(self.blobs, digest)

    def job(self, job_id: str) -> JobFolder:
        return JobFolder(os.path.join(self.jobs, job_id))

    def all_jobs(self) -> List[JobFolder]:
        names = os.listdir(self.jobs) if os.path.isdir(self.jobs) else []
        return [self.job(name) for name in sorted(names)]
