"""The job that changes a deployment. It finishes or undoes its work even if the client is gone.

It reads what to do from job.json and the user's commands from ORCHESTRATE_COMMANDS. Its last line
of output is the outcome.
"""

import errno
import json
import os
import shutil
import signal
import sys
import time
from contextlib import contextmanager, suppress
from typing import Iterator, List, Optional, Set

from builders.onboard import disk, release_lease
from builders.onboard.disk import Json
from builders.onboard.layout import TERMINATED, JobFolder, announce
from builders.onboard.release_application import Application, Refusal
from builders.onboard.release_layout import FORMAT, RECORD, DeploymentFolder, now, stamp

SECONDS_FOR_LOCK = 600
MAX_HOLDS = 100
SPARE_BYTES = 1 << 20
"""Disk space kept free, so that a switch and a switch back can write their records."""


class ReleaseStep:
    def __init__(self, spec: Json) -> None:
        self.spec, self.change = spec, spec["change"]
        self.deployment = DeploymentFolder(spec["path"])
        self.application = Application(self.deployment, spec)
        self.warnings = []  # type: List[str]

    def run(self) -> None:
        actions = {"install": self.install, "rollback": self.roll_back, "pause": self.pause}
        with self._locked():
            try:
                self._recover()
                if self.spec["action"] in actions:
                    actions[self.spec["action"]]()
            finally:
                disk.delete(self.deployment.incoming)
                failure = self.deployment.state()["stopped"] and self.application.restart()
                if failure:
                    self.warnings.append("the application may still be stopped: " + failure)

    def install(self) -> None:
        self._require_same_revision()
        deployment, release = self.deployment, self.change["release"]
        number = max([deployment.state()["last_release"], *map(int, deployment.names())]) + 1
        name, previous = "{:06d}".format(number), deployment.current()
        live = deployment.release(previous)
        if live and live["id"] == release["id"]:  # A repair: nobody wants the damaged one back.
            previous = live["previous"]
        record = dict(release, format=FORMAT, created=now(), by=self.spec["by"], previous=previous)
        announce("copying")
        _assemble(deployment, record, self.change["files"])
        self._load(deployment.incoming, None)
        os.rename(deployment.incoming, deployment.folder(name))
        disk.sync_path(deployment.releases)
        self._switch(name, last_release=number)

    def roll_back(self) -> None:
        self._require_same_revision()
        name = self.change["to"]
        record = self.deployment.release(name)
        announce("hashing")
        altered = self.deployment.altered(name, rehash=True)
        if altered or not record:
            damaged = ", ".join(altered) or "its record"
            raise Refusal("blocked", "release {} is damaged: {}".format(name, damaged))
        try:
            self._load(self.deployment.folder(name), name)
        except Refusal as refusal:
            status = "blocked" if refusal.status == "rejected" else refusal.status
            raise Refusal(status, refusal.reason, refusal.remedy) from None
        self._switch(name)

    def pause(self) -> None:
        if release_lease.await_client():
            self.application.stop()
            self.deployment.note("stopped", self.deployment.current(), self.spec["by"], "to build")
            release_lease.await_builds()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Lock the deployment. The kernel drops the lock if this process dies."""
        os.makedirs(self.deployment.root, exist_ok=True)
        give_up = time.monotonic() + SECONDS_FOR_LOCK
        with open(self.deployment.lock, "a") as lock:
            if not disk.try_lock(lock.fileno()):
                announce("waiting for another operator's step")
            while not disk.try_lock(lock.fileno()):
                if time.monotonic() > give_up:
                    raise Refusal("blocked", "another step is still at work", "Try again later.")
                time.sleep(0.1)
            yield

    def _require_same_revision(self) -> None:
        if self.deployment.state()["revision"] != self.spec["revision"]:
            raise Refusal("overtaken", "another operator changed it in the meantime")

    def _load(self, folder: str, name: Optional[str]) -> None:
        try:
            self.application.load(folder)
        except Refusal as refusal:
            if refusal.status == "rejected":
                self.deployment.note("refused", name, self.spec["by"], refusal.reason)
            raise

    def _switch(self, name: str, **changes: int) -> None:
        pending = {key: self.spec[key] for key in ("action", "by")}
        pending.update(detail=self.change["detail"], lifts=self.change["lifts"])
        pending.update(old=self.deployment.current(), new=name, failure=None)
        self.deployment.save(pending=pending, **changes)
        announce("switching")
        self.deployment.point_at(name)
        self._restart_and_check(pending)

    def _recover(self) -> None:
        """Finish a switch that a power cut or a kill interrupted."""
        pending = self.deployment.state()["pending"]
        if pending and pending["failure"]:
            self._reject(pending)
        elif pending and self.deployment.current() == pending["new"]:
            self._restart_and_check(pending)
        elif pending:
            self._abandon(pending)

    def _restart_and_check(self, pending: Json) -> None:
        try:
            failure = self.application.restart() or self.application.check_health()
        except BaseException:
            self._abandon(pending)
            raise
        if failure:
            self._reject(dict(pending, failure=failure))
        holds = self.deployment.state()["holds"]
        holds = [hold for hold in holds if hold["id"] not in pending["lifts"]]
        if pending["action"] == "rollback":
            holds += self._hold(pending["old"], pending["new"], pending["by"], rolled_back=True)
        event = "rolled back" if pending["action"] == "rollback" else "installed"
        self._record_outcome(pending, event, pending["detail"], holds)
        self.deployment.prune(self.spec["keep"])

    def _reject(self, pending: Json) -> None:
        with suppress(OSError):
            self.deployment.save(pending=pending)
        announce("switching back")
        self.deployment.point_at(pending["old"])
        still_failing = self.application.restart() or (
            pending["old"] and self.application.check_health()
        )
        ending = "back on release {}".format(pending["old"]) if pending["old"] else "none is live"
        if still_failing and pending["old"]:
            ending += ", where " + still_failing
        holds = self._hold(pending["new"], pending["old"], pending["by"], rolled_back=False)
        self._record_outcome(
            pending, "failed", pending["failure"], self.deployment.state()["holds"] + holds
        )
        self._drop_new(pending)
        raise Refusal("rejected", "{}; {}".format(pending["failure"], ending))

    def _abandon(self, pending: Json) -> None:
        self.deployment.point_at(pending["old"])
        self.application.restart()
        self._record_outcome(
            pending, "abandoned", "the step was cut short", self.deployment.state()["holds"]
        )
        self._drop_new(pending)

    def _drop_new(self, pending: Json) -> None:
        if pending["action"] == "install":
            self.deployment.discard(pending["new"])

    def _hold(self, name: str, other: Optional[str], by: str, rolled_back: bool) -> List[Json]:
        """Make a hold. It lists what the release added, so that no later release deploys that."""
        record, before = self.deployment.release(name), self.deployment.release(other)
        if not record:
            return []
        hold = {
            "id": record["id"],
            "keys": sorted(_engine_values("key", record) - _engine_values("key", before)),
            "sources": sorted(_engine_values("source", record) - _engine_values("source", before))
            if rolled_back
            else [],
            "reason": "was rolled back" if rolled_back else "failed its health check",
        }
        return [dict(hold, by=by, at=now())]

    def _record_outcome(self, pending: Json, event: str, detail: str, holds: List[Json]) -> None:
        self.deployment.note(event, pending["new"], pending["by"], detail)
        revision = self.deployment.state()["revision"] + 1
        self.deployment.save(pending=None, holds=holds[-MAX_HOLDS:], revision=revision)


def _assemble(deployment: DeploymentFolder, record: Json, files: Json) -> None:
    """Fill `deployment.incoming` with copies. With links, damage would spread between releases."""
    folder = deployment.incoming
    disk.delete(folder)
    needed = sum(file["size"] for file in files.values()) + SPARE_BYTES
    free = shutil.disk_usage(deployment.root).free
    if needed > free:
        problem = "the release needs {:,} bytes, and {} has {:,} free"
        raise OSError(errno.ENOSPC, problem.format(needed, deployment.root, free))
    os.makedirs(folder)
    recorded = {}
    for name, file in files.items():
        kept = file["kept"] and os.path.join(deployment.releases, file["kept"])
        path = os.path.join(folder, name)
        _copy(kept or os.path.join("in", name), path, file["sha256"])
        recorded[name] = {"sha256": file["sha256"], "size": file["size"], "stamp": stamp(path)}
    disk.write_json(os.path.join(folder, RECORD), dict(record, files=recorded))
    disk.sync_path(folder)


def _copy(source: str, destination: str, sha256: str) -> None:
    shutil.copyfile(source, destination)
    disk.sync_path(destination)
    if disk.sha256_of(destination) == sha256:
        return
    # A new mtime marks the source as altered, so that it is sent again.
    with suppress(OSError):
        os.utime(source)
    raise Refusal(
        "failed",
        "the copy of {} has the wrong hash".format(os.path.basename(destination)),
        "Run the same command again. If it recurs, check the device's storage.",
    )


def _engine_values(field: str, record: Optional[Json]) -> Set[str]:
    return {engine[field] for engine in record["engines"].values()} if record else set()


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(TERMINATED))
    job = JobFolder(os.getcwd())
    commands = json.loads(os.environ.pop("ORCHESTRATE_COMMANDS"))
    step = ReleaseStep(dict(disk.read_json("job.json"), **commands))
    outcome = {"status": "done"}  # type: Json
    try:
        step.run()
    except Refusal as refusal:
        outcome = vars(refusal)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        reason = "the disk is full: {}".format(error.strerror) if full else str(error)
        remedy = "Free some space there, or lower `keep`." if full else None
        outcome = {"status": "failed", "reason": reason, "remedy": remedy}
    outcome.update(release=step.deployment.current(), warnings=step.warnings)
    # Nothing is left to collect, so the job may be pruned even if its client has gone.
    disk.delete("in")
    disk.touch(job.collected)
    print("\noutcome " + json.dumps(outcome, ensure_ascii=False))


if __name__ == "__main__":
    main()
