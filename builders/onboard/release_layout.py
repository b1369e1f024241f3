"""A deployment on a device: a stored format, which docs/fleets.md describes.

current            a link to the live release
releases/000007/   engines, their manifests and plugins, and release.json
state.json         holds, and what a step had begun when it was cut short
history.jsonl      who changed what, and when
lock               locked by the step that is running
"""

import errno
import json
import os
import re
import time
from contextlib import suppress
from typing import Any, List, Optional

from builders.onboard import disk
from builders.onboard.disk import Json

FORMAT = 1
RECORD = "release.json"
MAX_HISTORY = 1000
_ENGINE_KEYS = {"key", "source", "plugins", "dla_core"}


def now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def stamp(path: str) -> List[int]:
    """Identify a file's state. Its size and mtime can be forged, but not its ctime or inode."""
    found = os.stat(path)
    return [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]


class DeploymentFolder:
    def __init__(self, path: str) -> None:
        self.root = os.path.expanduser(path)
        self.link = os.path.join(self.root, "current")
        self.releases = os.path.join(self.root, "releases")
        self.incoming = os.path.join(self.releases, ".incoming")
        self.lock = os.path.join(self.root, "lock")
        self._state = os.path.join(self.root, "state.json")
        self._history = os.path.join(self.root, "history.jsonl")

    def folder(self, name: str) -> str:
        return os.path.join(self.releases, name)

    def names(self) -> List[str]:
        """The releases, oldest first."""
        found = os.listdir(self.releases) if os.path.isdir(self.releases) else []
        return sorted(name for name in found if re.fullmatch("[0-9]{6}", name))

    def current(self) -> Optional[str]:
        if not os.path.islink(self.link):
            return None
        folder, name = os.path.split(os.path.realpath(self.link))
        return name if folder == os.path.realpath(self.releases) and name in self.names() else None

    def point_at(self, name: Optional[str]) -> None:
        """Switch in one rename. The link is relative, so it also works inside a container."""
        if name is None:
            with suppress(FileNotFoundError):
                os.unlink(self.link)
        else:
            draft = os.path.join(self.root, ".current")
            disk.delete(draft)
            os.symlink(os.path.join("releases", name), draft)
            os.replace(draft, self.link)
        disk.sync_path(self.root)

    def release(self, name: Optional[str]) -> Optional[Json]:
        """A release's record, or None if it is missing or damaged."""
        record = disk.read_json(os.path.join(self.folder(name), RECORD)) if name else None
        return record if _is_intact(record) else None

    def altered(self, name: str, rehash: bool) -> List[str]:
        """The files that differ from the record. Only touched ones are read, unless `rehash`."""
        files = (self.release(name) or {}).get("files", {})
        return sorted(
            file
            for file, facts in files.items()
            if not _matches(os.path.join(self.folder(name), file), facts, rehash)
        )

    def state(self) -> Json:
        blank = {
            "format": FORMAT,
            "revision": 0,
            "last_release": 0,
            "holds": [],
            "pending": None,
            "stopped": False,
        }  # type: Json
        saved = disk.read_json(self._state)
        return dict(blank, **saved) if isinstance(saved, dict) else blank

    def save(self, **changes: Any) -> None:
        self._replace(self._state, json.dumps(dict(self.state(), **changes), indent=2) + "\n")

    def history(self) -> List[Json]:
        entries = []
        with suppress(FileNotFoundError, NotADirectoryError), open(self._history, "rb") as stream:
            for line in stream:
                with suppress(ValueError):
                    entries.append(json.loads(line.decode()))
        return entries

    def note(self, event: str, release: Optional[str], by: str, detail: str = "") -> None:
        entry = {"at": now(), "by": by, "event": event, "release": release, "detail": detail}
        entries = [*self.history(), entry][-MAX_HISTORY:]
        try:
            self._replace(self._history, "".join(json.dumps(entry) + "\n" for entry in entries))
        except OSError as error:  # A full disk must not keep a step from ending as it should.
            if error.errno != errno.ENOSPC:
                raise

    def prune(self, keep: int) -> None:
        """Keep the live release, then those that rollbacks would reach, then the newest."""
        wanted = []  # type: List[str]
        name = self.current()
        while name and name not in wanted and os.path.isdir(self.folder(name)):
            wanted.append(name)
            name = (self.release(name) or {}).get("previous")
        wanted += [name for name in reversed(self.names()) if name not in wanted]
        for name in wanted[keep:]:
            self.discard(name)

    def discard(self, name: str) -> None:
        """Delete a release. It is renamed first, so that nobody sees half of it."""
        disk.delete(self.incoming)
        with suppress(FileNotFoundError):
            os.rename(self.folder(name), self.incoming)
        disk.delete(self.incoming)

    def _replace(self, path: str, text: str) -> None:
        draft = os.path.join(self.root, ".draft")
        try:
            with open(draft, "w", encoding="utf-8") as stream:
                stream.write(text)
                disk.sync(stream)
            os.replace(draft, path)
        finally:
            disk.delete(draft)
        disk.sync_path(self.root)


def _is_intact(record: Any) -> bool:
    """Whether a release's record has all that a step reads from it."""
    try:
        return (
            {"id", "previous"} <= record.keys()
            and all(engine.keys() >= _ENGINE_KEYS for engine in record["engines"].values())
            and all({"sha256", "size"} <= file.keys() for file in record["files"].values())
        )
    except (AttributeError, KeyError):
        return False


def _matches(path: str, facts: Json, rehash: bool) -> bool:
    try:
        if not rehash and stamp(path) == facts.get("stamp"):
            return True
        if not os.path.isfile(path) or os.path.getsize(path) != facts["size"]:
            return False
        return bool(disk.sha256_of(path) == facts["sha256"])
    except OSError:
        return False
