"""Reports the state of a device's deployments. It changes nothing, and waits for no lock."""

import os
from contextlib import suppress
from typing import Dict, List

from builders.onboard import disk
from builders.onboard.disk import Json
from builders.onboard.heartbeat import heartbeat
from builders.onboard.layout import WorkFolder, boot_id
from builders.onboard.release_layout import FORMAT, STATE, DeploymentFolder

SHOWN_HISTORY = 10
MAX_MANIFEST_BYTES = 2 << 20
BYTES_FOR_A_STEP = 8 << 20


def main(request: Json) -> Json:
    with heartbeat():
        return {
            path: survey(DeploymentFolder(path), request["workdir"], request["rehash"])
            for path in request["paths"]
        }


def survey(deployment: DeploymentFolder, workdir: str, rehash: bool) -> Json:
    # A step saves its state before and after it moves the link, so these two then agree.
    state, current = None, None
    while state != deployment.state():
        state, current = deployment.state(), deployment.current()
    assert state
    if isinstance(state["format"], int) and state["format"] > FORMAT:
        return {"format": state["format"]}
    foreign = deployment.foreign()
    releases = {}
    for number in deployment.numbers():
        record = deployment.release(number)
        if record:
            altered = deployment.altered(number, rehash and number == current)
            releases[number] = dict(record, name=number, altered=altered)
    return dict(
        deployment.blank_state() if STATE in foreign else state,
        root=deployment.root,
        location=_location(deployment.root),
        current=current,
        releases=releases,
        manifests=_manifests(deployment, releases[current]) if current in releases else {},
        ledger=deployment.ledger(),
        history=deployment.history()[-SHOWN_HISTORY:],
        busy=disk.is_locked(deployment.lock),
        foreign=foreign,
        writable=_is_writable(deployment.root),
        spare_workdir=None if _has_room(WorkFolder(workdir).root) else deployment.spare_workdir,
    )


def _manifests(deployment: DeploymentFolder, release: Json) -> Dict[str, str]:
    texts = {}
    for file in release["engines"]:
        if file + ".json" not in release["altered"]:
            path = os.path.join(deployment.folder(release["name"]), file + ".json")
            with suppress(OSError), open(path, encoding="utf-8", errors="replace") as stream:
                texts[file] = stream.read(MAX_MANIFEST_BYTES)
    return texts


def _location(path: str) -> List[str]:
    """Tell this folder from any other, however the host is named and the path is spelt."""
    real = os.path.realpath(path)
    existing = _nearest_existing(real)
    found = os.stat(existing)
    machine = boot_id() or os.uname().nodename
    return [machine, str(found.st_dev), str(found.st_ino), os.path.relpath(real, existing)]


def _has_room(workdir: str) -> bool:
    existing = _nearest_existing(workdir)
    return _is_writable(existing) and disk.free_bytes(existing) > BYTES_FOR_A_STEP


def _is_writable(path: str) -> bool:
    path = _nearest_existing(path)
    return os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK)


def _nearest_existing(path: str) -> str:
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path
