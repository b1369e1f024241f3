"""Adds to a device's copy of the fleet's ledger. It needs no job, and waits for no step."""

import json
from contextlib import suppress

from builders.onboard import disk, release_survey
from builders.onboard.disk import Json
from builders.onboard.release_layout import FORMAT, LEDGER, DeploymentFolder


def main(request: Json) -> Json:
    """Reply with the deployment as it is afterwards, so that no switch falls between the two."""
    deployment = DeploymentFolder(request["path"])
    deployment.create()
    with disk.locked(deployment.root):
        kept = [entry for entry in deployment.ledger() if entry.get("id") not in request["drop"]]
        known = [entry.get("id") for entry in kept]
        entries = kept + [entry for entry in request["add"] if entry["id"] not in known]
        deployment.replace(LEDGER, json.dumps({"format": FORMAT, "entries": entries}) + "\n")
        if request["owner"]:
            _claim(deployment, request["owner"])
    return release_survey.survey(deployment, request["workdir"], rehash=False)


def _claim(deployment: DeploymentFolder, owner: Json) -> None:
    """Record the owner of a deployment that has none. A step that is at work does so itself."""
    with suppress(FileNotFoundError), open(deployment.lock) as lock:
        if disk.try_lock(lock.fileno()) and not deployment.state()["owner"]:
            deployment.save(owner=owner)
