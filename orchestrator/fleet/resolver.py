"""The sources of each engine that devices lack: devices that have it, then hosts that can build."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack

from orchestrator.building.context import Context
from orchestrator.building.sources import (
    MAX_PARALLEL_BUILDS,
    BuildSource,
    EngineSource,
    ResolvedEngine,
    get_or_build,
    preview,
)
from orchestrator.config.deploy import DeploySettings
from orchestrator.errors import Blocked, OrchestrateError, Unreachable
from orchestrator.fleet.desired import DesiredEngine
from orchestrator.fleet.drift import Drift
from orchestrator.fleet.pull import DeviceSource
from orchestrator.fleet.results import EngineResult, status_of_error
from orchestrator.fleet.steps import application_stopped, memory_needed_mib
from orchestrator.fleet.survey import Device, probe_again, read_again
from orchestrator.platforms.facts import Target
from orchestrator.remote.fanout import map_by_host
from orchestrator.remote.jobs.workdir import Workdir

MAX_HOSTS_TRIED = 3
"""For one engine, as sources and again as builders."""


class EngineResolver:
    def __init__(self, drift: Drift, devices: Iterable[Device], context: Context) -> None:
        self._drift, self._context = drift, context
        self._devices: dict[str, list[Device]] = defaultdict(list)
        for device in devices:
            self._devices[device.host.name].append(device)
        self._turns: dict[str, int] = {}

    def assign_builders(self, wanted: Iterable[DesiredEngine]) -> None:
        """Spread the engines of each fingerprint over its builders, round robin.

        Engines that exist count too, so that a rerun finds an unfinished build on the same host.
        """
        counts: dict[str, int] = {}
        for one in wanted:
            if one.key not in self._turns:
                self._turns[one.key] = counts.get(one.fingerprint.id, 0)
                counts[one.fingerprint.id] = self._turns[one.key] + 1

    def preview(self, wanted: DesiredEngine) -> ResolvedEngine:
        return preview(wanted.key, self._sources(wanted, self._context), self._context)

    def resolve(self, wanted: Sequence[DesiredEngine]) -> list[ResolvedEngine]:
        """Get the engines into the store. Each host supplies one at a time."""
        hosts = {one.key: self.preview(one).host for one in wanted}
        return map_by_host(
            self._resolve, wanted, lambda one: hosts[one.key], parallel=MAX_PARALLEL_BUILDS
        )

    def _resolve(self, wanted: DesiredEngine) -> ResolvedEngine:
        context = self._context.about(f"{wanted.model.name} for {wanted.fingerprint.id}")
        try:
            return get_or_build(wanted.key, self._sources(wanted, context), context)
        finally:
            context.reporter.done()

    def _sources(self, wanted: DesiredEngine, context: Context) -> Iterator[EngineSource]:
        if context.config.fleet.take_from_devices:
            owners = sorted(self._drift.owners(wanted.key), key=lambda o: not o[0].host.builder)
            for device, file in owners[:MAX_HOSTS_TRIED]:
                yield DeviceSource(device, file, wanted.file, context)
        for target in self._builders(wanted):
            yield FleetBuildSource(wanted, target, self._devices[target.name], context)

    def _builders(self, wanted: DesiredEngine) -> list[Target]:
        """The hosts to try, in order."""
        peers = self._drift.peers(wanted.fingerprint)
        marked = [target for target in peers if target.host.builder]
        if not marked and not self._context.config.fleet.build_on_devices:
            raise Blocked(
                f"No builder like {peers[0].name} answered, and devices may not build.",
                "Mark such a host with `builder = true`, or allow `build_on_devices`.",
            )
        pool = marked or peers
        roomy = [
            t for t in pool if t.facts.building or not _shortage(t, self._devices[t.name], wanted)
        ] or pool
        turn = self._turns[wanted.key] % len(roomy)
        ordered = {target.name: target for target in (*roomy[turn:], *roomy[:turn], *pool)}
        able: list[Target] = []
        obstacles = []
        for target in ordered.values():
            try:
                wanted.request_on(target)
                able.append(target)
            except Blocked as error:
                obstacles.append(error)
            if len(able) == MAX_HOSTS_TRIED:
                break
        if not able:
            raise obstacles[0]
        return able


class FleetBuildSource(EngineSource):
    """A build on a host of the fleet, whose application may have to stop to free memory."""

    kind = "build"

    def __init__(
        self, wanted: DesiredEngine, target: Target, devices: list[Device], context: Context
    ) -> None:
        self.host = target.name
        self._wanted, self._target, self._devices = wanted, target, devices
        self._stoppable = [device for device in devices if device.deployment.settings.stop]
        self._earlier_stages = context.reporter
        self._context = context.about(f"{wanted.model.name} on {target.name}")

    def preview(self) -> ResolvedEngine:
        if not self._stoppable and (shortage := self._shortage()):
            raise shortage
        return ResolvedEngine("build", self.host)

    def fetch(self) -> ResolvedEngine:
        self._earlier_stages.done()
        with ExitStack() as stack:
            stack.callback(self._context.reporter.done)
            self._probe()  # Earlier builds may have taken hours.
            if self._shortage():
                self._free_memory(stack)
            return BuildSource(self._wanted.request_on(self._target), self._context).fetch()

    def falls_back(self, error: OrchestrateError) -> bool:
        """Another host would only repeat a failed build or bad input."""
        if is_this_hosts := isinstance(error, Blocked | Unreachable):
            self._context.reporter.warn(error.cause)
        return is_this_hosts

    def _free_memory(self, stack: ExitStack) -> None:
        context = self._context
        # A build that is running there has the memory, and this one attaches to it or waits.
        jobs = Workdir(context.connections.open(self._target.host)).list()
        is_building = any(job.is_active and job.id.startswith("build-") for job in jobs)
        for device in self._stoppable:
            if not (is_building and read_again(device, context).snapshot.stopped):
                stack.enter_context(application_stopped(device, context))
        self._probe()
        if not is_building and (shortage := self._shortage()):
            raise shortage

    def _probe(self) -> None:
        self._target = probe_again(self._target.host, self._context)

    def _shortage(self) -> Blocked | None:
        return _shortage(self._target, self._devices, self._wanted)


def _shortage(target: Target, devices: Sequence[Device], wanted: DesiredEngine) -> Blocked | None:
    """The error for a host that has too little free memory to build an engine."""
    declared = [device.deployment.settings for device in devices] or [DeploySettings()]
    needed = max(memory_needed_mib(settings, wanted.model_bytes) for settings in declared)
    if (free := target.facts.memory_free_mib) is None or free >= needed:
        return None
    return Blocked(
        f"The build needs {needed} MiB of free memory, and {target.name} has {free} MiB.",
        "Give its [[deploy]] table a `stop` command that frees it, or set `min_free_mib`.",
    )


def engine_result(wanted: DesiredEngine, found: ResolvedEngine) -> EngineResult:
    error, manifest = found.error, found.manifest
    return EngineResult(
        wanted.model.name,
        wanted.key,
        wanted.fingerprint,
        found.source,
        status_of_error(error) if error else "ready" if found.entry else "planned",
        found.host,
        size=sum(file.size for file in manifest.delivered) if manifest else None,
        reason=error.cause if error else None,
        remedy=error.remedy if error else None,
    )
