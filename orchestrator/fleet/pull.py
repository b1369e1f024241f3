"""Taking an engine from a device into the store, in place of building it again."""

from orchestrator.building.context import Context
from orchestrator.building.obtain import build_lock
from orchestrator.errors import BuildFailed
from orchestrator.fleet.survey import Device
from orchestrator.remote.jobs.workspace import Workspace
from orchestrator.store.engines import Entry


def take_engine(device: Device, file: str, own_name: str, context: Context) -> Entry:
    """The live engine `file`, if its bytes are those of a manifest that has the right key."""
    found = device.snapshot.manifest(file)
    assert found
    if any(check.status == "failed" for check in found.checks.values()):
        raise BuildFailed("Its manifest has a check that failed.")
    # The device does not get to choose the name of a file in the store.
    manifest = found.delivered_as(own_name)
    folder = f"{device.snapshot.root}/releases/{device.snapshot.current}"
    workspace = Workspace(context.connections.open(device.host), context.bandwidth)
    with build_lock(manifest.key, context), context.store.scratch() as scratch:
        if isinstance(entry := context.store.get(manifest.key), Entry):
            return entry
        for there, here in zip(found.delivered, manifest.delivered, strict=True):
            path = scratch / here.file
            workspace.download(f"{folder}/{there.file}", here.sha256, path, context.reporter)
            if path.stat().st_size != here.size:
                raise BuildFailed(f"Its manifest gives {here.file} the wrong size.")
        return context.store.add(manifest, {f.file: scratch / f.file for f in manifest.delivered})
