"""A deployment on a device: a stored format, which docs/deployment-format.md describes.

current            a link to the live release
releases/000007/   engines, their manifests and plugins, and release.json
state.json         its owner, its holds, and what a step had begun when it was cut short
ledger.json        what the fleet has attempted and withdrawn
history.jsonl      who changed what, and when
lock               locked by the step that is running
"""

import errno
import json
import os
import re
import stat
import time
from contextlib import suppress
from typing import Any, List, Optional, Set

from builders.onboard import disk
from builders.onboard.disk import Json

FORMAT = 1
RECORD = "release.json"
STATE, LEDGER, HISTORY = "state.json", "ledger.json", "history.jsonl"
MAX_HISTORY = 1000
_NUMBER = "[0-9]{6}"
_ENGINE_KEYS = {"key", "source", "plugins", "dla_core"}
_KEYS_OF_OWN_FILES = {STATE: {"format", "revision"}, LEDGER: {"format", "entries"}}


def now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def stamp(path: str) -> List[int]:
    """Identify a file's state. Its size and mtime can be forged, but not its ctime or inode."""
    found = os.stat(path)
    return [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]


class DeploymentFolder:
    def __init__(self, path: str) -> None:
        self.root = os.path.expanduser(path)
        self.link = self.path("current")
        self.releases = self.path("releases")
        self.incoming = self.folder(".incoming")
        self.lock = self.path("lock")
        self.spare_workdir = self.path(".jobs-{}".format(os.getuid()))

    def path(self, name: str) -> str:
        return os.path.join(self.root, name)

    def folder(self, number: str) -> str:
        return os.path.join(self.releases, number)

    def create(self) -> None:
        """Make the folder, and any above it, so that an application of any user can enter."""
        with disk.umask(0o022):
            os.makedirs(self.root, exist_ok=True)

    def share(self, path: str) -> None:
        """Let all who may enter the deployment read this. If its group may write, so here."""
        root, found = os.stat(self.root), os.lstat(path)
        mode = (0o755 if stat.S_ISDIR(found.st_mode) else 0o644) | root.st_mode & stat.S_IWGRP
        with suppress(PermissionError):  # It is another user's.
            if stat.S_IMODE(found.st_mode) != mode and not stat.S_ISLNK(found.st_mode):
                os.chmod(path, mode)
            if mode & stat.S_IWGRP and found.st_gid != root.st_gid:
                os.lchown(path, -1, root.st_gid)

    def numbers(self) -> List[str]:
        """The folders of releases that a step provably made, oldest first."""
        state = self.state()
        known = {*state["made"], *(str(entry.get("release")) for entry in self.history())}
        return [
            number
            for number in self._numbered()
            if number in known or (int(number) <= state["last_release"] and self.release(number))
        ]

    def foreign(self) -> List[str]:
        """What the user has put under a name that a step would use."""
        numbers = self.numbers()
        found = ["releases/" + number for number in self._numbered() if number not in numbers]
        if os.path.lexists(self.releases) and not os.path.isdir(self.releases):
            found.append("releases")
        if os.path.lexists(self.link) and not (self.current() or self._link_is_left_over()):
            found.append("current")
        own = [name for name, keys in _KEYS_OF_OWN_FILES.items() if self._has_keys(name, keys)]
        if not (own or numbers):  # Otherwise these are ours, however damaged.
            names = (STATE, LEDGER, HISTORY, "releases/.incoming")
            found += [name for name in names if os.path.lexists(self.path(name))]
        return found

    def current(self) -> Optional[str]:
        if not os.path.islink(self.link):
            return None
        folder, number = os.path.split(os.path.realpath(self.link))
        is_ours = folder == os.path.realpath(self.releases) and number in self.numbers()
        return number if is_ours else None

    def point_at(self, number: Optional[str]) -> None:
        """Switch in one rename. The link is relative, so it also works inside a container."""
        if number is None:
            with suppress(FileNotFoundError):
                os.unlink(self.link)
        else:
            draft = disk.unique(self.path(".current"))
            os.symlink(os.path.join("releases", number), draft)
            os.replace(draft, self.link)
        disk.sync_path(self.root)

    def release(self, number: Optional[str]) -> Optional[Json]:
        """A release's record, or None if it is missing or damaged."""
        record = _read_json(os.path.join(self.folder(number), RECORD)) if number else None
        return record if _is_intact(record) else None

    def altered(self, number: str, rehash: bool) -> List[str]:
        """The files that differ from the record. Only touched ones are read, unless `rehash`."""
        record, folder = self.release(number) or {}, self.folder(number)
        files, links = record.get("files", {}), record.get("links", {})
        return sorted(
            [
                name
                for name in files
                if not _matches(os.path.join(folder, name), files[name], rehash)
            ]
            + [name for name in links if _target(os.path.join(folder, name)) != links[name]]
        )

    @staticmethod
    def blank_state() -> Json:
        return {
            "format": FORMAT,
            "revision": 0,
            "last_release": 0,
            "made": [],
            "owner": None,
            "holds": [],
            "pending": None,
            "stopped": False,
            "unhealthy": None,
        }

    def state(self) -> Json:
        saved = _read_json(self.path(STATE))
        return dict(self.blank_state(), **(saved if isinstance(saved, dict) else {}))

    def save(self, **changes: Any) -> None:
        self.replace(STATE, json.dumps(dict(self.state(), **changes), indent=2) + "\n")

    def ledger(self) -> List[Json]:
        saved = _read_json(self.path(LEDGER))
        return _objects(saved.get("entries") if isinstance(saved, dict) else None)

    def history(self) -> List[Json]:
        entries = []
        with suppress(OSError), open(self.path(HISTORY), "rb") as stream:
            for line in stream:
                with suppress(ValueError):
                    entries.append(json.loads(line.decode()))
        return _objects(entries)

    def note(self, event: str, release: Optional[str], by: str, detail: str = "") -> None:
        entry = {"at": now(), "by": by, "event": event, "release": release, "detail": detail}
        entries = [*self.history(), entry][-MAX_HISTORY:]
        try:
            self.replace(HISTORY, "".join(json.dumps(entry) + "\n" for entry in entries))
        except OSError as error:  # A full disk must not keep a step from ending as it should.
            if error.errno != errno.ENOSPC:
                raise

    def replace(self, name: str, text: str) -> None:
        draft = disk.unique(self.path("." + name))
        try:
            with open(draft, "w", encoding="utf-8") as stream:
                stream.write(text)
                disk.sync(stream)
            self.share(draft)
            os.replace(draft, self.path(name))
        finally:
            disk.delete(draft)
        disk.sync_path(self.root)

    def _numbered(self) -> List[str]:
        found = os.listdir(self.releases) if os.path.isdir(self.releases) else []
        return sorted(name for name in found if re.fullmatch(_NUMBER, name))

    def _link_is_left_over(self) -> bool:
        """Whether `current` is a link as a step makes it, to a release that has been deleted."""
        is_usual = re.fullmatch("releases/" + _NUMBER, _target(self.link) or "")
        return bool(is_usual) and not os.path.exists(self.link)

    def _has_keys(self, name: str, keys: Set[str]) -> bool:
        saved = _read_json(self.path(name))
        return isinstance(saved, dict) and saved.keys() >= keys


def _read_json(path: str) -> Any:
    return disk.read_json(path) if os.path.isfile(path) else None


def _objects(values: Any) -> List[Json]:
    return [each for each in values if isinstance(each, dict)] if isinstance(values, list) else []


def _target(link: str) -> Optional[str]:
    return os.readlink(link) if os.path.islink(link) else None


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
