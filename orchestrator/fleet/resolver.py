"""Where a needed engine comes from: the registry, a device, reuse, else a build on a host."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from orchestrator.building.context import Context
from orchestrator.building.reusable import ExistingEngine, Reuse, WantedEngine, find_reuse
from orchestrator.building.sources import (
    MAX_PARALLEL_BUILDS,
    BuildSource,
    EngineSource,
    ResolvedEngine,
    ReuseSource,
    get_or_build,
    preview,
    queue_of,
    registry_sources,
)
from orchestrator.config.deploy import DeploySettings
from orchestrator.errors import Blocked, BuildFailed, OrchestrateError, Unreachable
from orchestrator.fleet.desired import DesiredEngine
from orchestrator.fleet.drift import Drift
from orchestrator.fleet.results import EngineResult, status_of_error
from orchestrator.fleet.steps import application_stopped, memory_needed_mib
from orchestrator.fleet.survey import Device, Survey, probe_host, read_again
from orchestrator.platforms.facts import Target
from orchestrator.remote.fanout import map_by_host
from orchestrator.remote.jobs.workdir import Workdir
from orchestrator.store.identity import network_id
from orchestrator.store.manifest import Manifest

MAX_HOSTS_TRIED = 3
"""The most devices to pull one engine from, and the most hosts to try building it on."""


class EngineResolver:
    def __init__(self, drift: Drift, survey: Survey, context: Context) -> None:
        self._drift, self._context = drift, context
        self._devices: dict[str, list[Device]] = defaultdict(list)
        for device in (*survey.devices, *survey.other_builders):
            self._devices[device.host.name].append(device)
        self._turns: dict[str, int] = {}
        self._live = [
            ExistingEngine(
                manifest, partial(_download, device, manifest, context), device.host.name
            )
            for copies in drift.devices_with.values()
            for device, file in _builders_first(copies)
            if (manifest := device.snapshot.manifest(file))
        ]

    def assign_builders(self, engines: Iterable[DesiredEngine]) -> None:
        """Spread the engines of each fingerprint over its builders, round robin.

        Engines that exist count too, so that a rerun finds an unfinished build on the same host.
        Those of one network share a host, so that the first is built and the others reuse it.
        """
        counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
        turns: dict[tuple[str, str], int] = {}
        for engine in {engine.key: engine for engine in engines}.values():
            network = network_id(
                engine.model, engine.model_set.options, self._context.store.digests
            )
            if (variant := (network, engine.fingerprint.id)) not in turns:
                turns[variant] = next(counters[engine.fingerprint.id])
            self._turns[engine.key] = turns[variant]

    def resolve(
        self, engines: Sequence[DesiredEngine], *, dry_run: bool
    ) -> dict[str, ResolvedEngine]:
        """Get the engines into the store, and return them by key. A host supplies one at a time."""
        context = self._context
        plans = {e.key: preview(e, self._sources(e, context), context) for e in engines}
        if dry_run:
            return plans

        def queue(engine: DesiredEngine) -> str | None:
            plan = plans[engine.key]
            return queue_of(plan.checked_on or plan.host, engine.key, context)

        try:
            found = map_by_host(self._resolve, engines, queue, parallel=MAX_PARALLEL_BUILDS)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(context.left_running()) from None
        return dict(zip(plans, found, strict=True))

    def _resolve(self, engine: DesiredEngine) -> ResolvedEngine:
        context = self._context.about(f"{engine.model.name} for {engine.fingerprint.id}")
        try:
            return get_or_build(engine, self._sources(engine, context), context)
        finally:
            context.reporter.done()

    def _sources(self, engine: DesiredEngine, context: Context) -> Iterator[EngineSource]:
        wanted = WantedEngine(
            engine.model_set, engine.model, engine.identity, engine.file, engine.tensorrt
        )
        yield from registry_sources(wanted, context)
        if context.config.fleet.take_from_devices:
            copies = _builders_first(
                (device, file)
                for device, file in self._drift.devices_with.get(engine.key, ())
                if (manifest := device.snapshot.manifest(file)) and not engine.mismatch(manifest)
            )
            for device, file in copies[:MAX_HOSTS_TRIED]:
                yield DeviceSource(device, file, engine.file, context)
        reuse = find_reuse(wanted, context, self._live)
        if reuse and not reuse.carryover.needs_run:
            yield ReuseSource(reuse, None, context)
            reuse = None
        yield from self._builders(engine, reuse, context)

    def _builders(
        self, engine: DesiredEngine, reuse: Reuse | None, context: Context
    ) -> list[EngineSource]:
        """The hosts to try, in order."""
        peers = self._drift.peers[engine.fingerprint]
        marked = [target for target in peers if target.host.builder]
        if not marked and not context.config.fleet.build_on_devices:
            raise Blocked(
                f"No builder like {peers[0].name} answered, and devices may not build.",
                "Mark such a host with `builder = true`, or allow `build_on_devices`.",
            )
        pool = marked or peers
        builds = {
            t.name: FleetBuildSource(engine, reuse, t, self._devices[t.name], context) for t in pool
        }
        ready = [t for t in pool if t.facts.building or not builds[t.name].memory_error()] or pool
        turn = self._turns[engine.key] % len(ready)
        ordered = {target.name: target for target in (*ready[turn:], *ready[:turn], *pool)}
        return [builds[t.name] for t in engine.builders_among(ordered.values(), MAX_HOSTS_TRIED)]


class DeviceSource(EngineSource):
    """Pulls an engine from a device on which it is live as `file`, instead of building it again."""

    kind = "device"

    def __init__(self, device: Device, file: str, stored_name: str, context: Context) -> None:
        self.host = device.host.name
        self._device, self._stored_name, self._context = device, stored_name, context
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
        manifest = found.delivered_as(self._stored_name)
        with context.store.scratch() as scratch:
            files = {file.file: scratch / file.file for file in manifest.delivered}
            _download(device, found, context, list(files.values()))
            return self.preview().stored_as(context.store.add(manifest, files))

    def falls_back(self, error: OrchestrateError) -> bool:
        self._context.reporter.warn(f"Not taken from {self.host}: {error.cause}")
        return True


def _builders_first(copies: Iterable[tuple[Device, str]]) -> list[tuple[Device, str]]:
    return sorted(copies, key=lambda copy: not copy[0].host.builder)


def _download(device: Device, manifest: Manifest, context: Context, paths: Sequence[Path]) -> None:
    """Download a live engine and then its plugins to `paths`."""
    folder = f"{device.snapshot.root}/releases/{device.snapshot.current}"
    workdir = Workdir(context.connections.open(device.host), context.bandwidth)
    for file, path in zip(manifest.delivered, paths, strict=True):
        workdir.download(f"{folder}/{file.file}", file.sha256, path, context.reporter)
        if path.stat().st_size != file.size:
            raise BuildFailed(f"Its manifest gives {path.name} the wrong size.")


class FleetBuildSource(EngineSource):
    """A job on a host of the fleet, whose application may have to stop to free memory.

    It repeats the checks of `reuse` if there is one, and builds if that cannot serve.
    """

    kind = "build"

    def __init__(
        self,
        engine: DesiredEngine,
        reuse: Reuse | None,
        target: Target,
        devices: list[Device],
        context: Context,
    ) -> None:
        self.host = target.name
        self._engine, self._target, self._devices = engine, target, devices
        self._reuse = reuse
        self._stoppable = [
            device
            for device in devices
            if device.deployment.settings.stop and not (device.conflict or device.snapshot.foreign)
        ]
        self._resolver_reporter = context.reporter
        self._context = context.about(f"{engine.model.name} on {target.name}")

    def preview(self) -> ResolvedEngine:
        if not self._stoppable and (error := self.memory_error()):
            raise error
        if self._reuse:
            plan = self._engine.request_on(self._target).plan
            return ReuseSource(self._reuse, plan, self._context).preview()
        return ResolvedEngine("build", self.host)

    def fetch(self) -> ResolvedEngine:
        self._resolver_reporter.done()
        with ExitStack() as stack:
            stack.callback(self._context.reporter.done)
            # Earlier builds may have taken hours.
            self._target = probe_host(self._target.host, self._context)
            if self.memory_error():
                self._free_memory(stack)
            request = self._engine.request_on(self._target)
            if self._reuse:
                source = ReuseSource(self._reuse, request.plan, self._context)
                try:
                    return source.fetch()
                except OrchestrateError as error:
                    if not source.falls_back(error):
                        raise
            return BuildSource(request, self._context).fetch()

    def falls_back(self, error: OrchestrateError) -> bool:
        """Only for a fault of this host. Another would repeat a failed build or bad input."""
        if is_host_fault := isinstance(error, Blocked | Unreachable):
            self._context.reporter.warn(error.cause)
        return is_host_fault

    def _free_memory(self, stack: ExitStack) -> None:
        context = self._context
        # A build that is running there has the memory, and this one attaches to it or waits.
        jobs = Workdir(context.connections.open(self._target.host)).list()
        is_building = any(job.is_active and job.id.startswith("build-") for job in jobs)
        for device in self._stoppable:
            if not (is_building and read_again(device, context).snapshot.stopped):
                stack.enter_context(application_stopped(device, context))
        self._target = probe_host(self._target.host, context)
        if not is_building and (error := self.memory_error()):
            raise error

    def memory_error(self) -> Blocked | None:
        """The error, if the host had too little free memory for the build when last probed."""
        declared = [device.deployment.settings for device in self._devices] or [DeploySettings()]
        model_bytes = self._engine.model.files.total_bytes
        needed = max(memory_needed_mib(settings, model_bytes) for settings in declared)
        if (free := self._target.facts.memory_free_mib) is None or free >= needed:
            return None
        return Blocked(
            f"The build needs {needed} MiB of free memory, and {self.host} has {free} MiB.",
            "Give its [[deploy]] table a `stop` command that frees it, or set `min_free_mib`.",
        )


def engine_result(engine: DesiredEngine, found: ResolvedEngine) -> EngineResult:
    error, manifest = found.error, found.manifest
    return EngineResult(
        engine.model.name,
        engine.key,
        engine.fingerprint,
        found.source,
        status_of_error(error) if error else "ready" if found.entry else "planned",
        found.host,
        size=sum(file.size for file in manifest.delivered) if manifest else None,
        reason=error.cause if error else None if found.source == "build" else found.reason,
        remedy=error.remedy if error else None,
    )
