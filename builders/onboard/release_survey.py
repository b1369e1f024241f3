"""Reports the state of a device's deployments. It changes nothing, and waits for no lock."""

import os
from contextlib import suppress
from typing import Dict

from builders.onboard import disk
from builders.onboard.disk import Json
from builders.onboard.heartbeat import heartbeat
from builders.onboard.release_layout import FORMAT, DeploymentFolder

SHOWN_HISTORY = 10
MAX_MANIFEST_BYTES = 2 << 20


def main(request: Json) -> Json:
    with heartbeat():
        return {
            path: _survey(DeploymentFolder(path), request["rehash"]) for path in request["paths"]
        }


def _survey(deployment: DeploymentFolder, rehash: bool) -> Json:
    # A step saves its state before and after it moves the link, so these two then agree.
    state, current = None, None
    while state != deployment.state():
        state, current = deployment.state(), deployment.current()
    assert state
    if state["format"] != FORMAT:
        return {"format": state["format"]}
    releases = {}
    for name in deployment.names():
        record = deployment.release(name)
        if record:
            altered = deployment.altered(name, rehash and name == current)
            releases[name] = dict(record, name=name, altered=altered)
    return dict(
        state,
        root=deployment.root,
        current=current,
        releases=releases,
        manifests=_manifests(deployment, releases[current]) if current in releases else {},
        history=deployment.history()[-SHOWN_HISTORY:],
        busy=disk.is_locked(deployment.lock),
        # If `current` is the user's own file or link, it must not be replaced.
        foreign=os.path.exists(deployment.link) and deployment.current() is None,
        writable=_is_writable(deployment.root),
    )


def _manifests(deployment: DeploymentFolder, release: Json) -> Dict[str, str]:
    texts = {}
    for file in release["engines"]:
        if file + ".json" not in release["altered"]:
            path = os.path.join(deployment.folder(release["name"]), file + ".json")
            with suppress(OSError), open(path, encoding="utf-8", errors="replace") as stream:
                texts[file] = stream.read(MAX_MANIFEST_BYTES)
    return texts


def _is_writable(path: str) -> bool:
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK)
