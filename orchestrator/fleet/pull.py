"""Copying an engine from a device into the store, in place of building it again."""

from orchestrator.building.context import Context
from orchestrator.building.sources import EngineSource, ResolvedEngine
from orchestrator.errors import BuildFailed, OrchestrateError
from orchestrator.fleet.survey import Device
from orchestrator.remote.jobs.workdir import Workdir


class DeviceSource(EngineSource):
    """A device on which the engine is live, as `file`."""

    kind = "device"

    def __init__(self, device: Device, file: str, own_name: str, context: Context) -> None:
        self.host = device.host.name
        self._device, self._own_name, self._context = device, own_name, context
        self._manifest = device.snapshot.manifest(file)

    def preview(self) -> ResolvedEngine:
        return ResolvedEngine("device", self.host, manifest=self._manifest)

    def fetch(self) -> ResolvedEngine:
        """Download its files, which must match a manifest that has the right key."""
        device, context, found = self._device, self._context, self._manifest
        assert found
        if any(check.status == "failed" for check in found.checks.values()):
            raise BuildFailed("Its manifest has a check that failed.")
        # The device does not get to choose the name of a file in the store.
        manifest = found.delivered_as(self._own_name)
        folder = f"{device.snapshot.root}/releases/{device.snapshot.current}"
        workdir = Workdir(context.connections.open(device.host), context.bandwidth)
        with context.store.scratch() as scratch:
            files = {file.file: scratch / file.file for file in manifest.delivered}
            for there, here in zip(found.delivered, manifest.delivered, strict=True):
                path = files[here.file]
                workdir.download(f"{folder}/{there.file}", here.sha256, path, context.reporter)
                if path.stat().st_size != here.size:
                    raise BuildFailed(f"Its manifest gives {here.file} the wrong size.")
            return self.preview().stored_as(context.store.add(manifest, files))

    def falls_back(self, error: OrchestrateError) -> bool:
        self._context.reporter.warn(f"Not taken from {self.host}: {error.cause}")
        return True
