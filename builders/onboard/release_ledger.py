"""Adds to a device's copy of the fleet's ledger. It needs no job, and waits for no step."""

import json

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
    return release_survey.survey(deployment, request["workdir"], rehash=False)
