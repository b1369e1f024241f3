"""Getting each engine that devices lack: from the store, else from a device, else by one build."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from orchestrator.building.context import Context
from orchestrator.building.obtain import get_or_build
from orchestrator.config.deploy import DeploySettings
from orchestrator.errors import Blocked, BuildFailed, InputError, OrchestrateError, Unreachable
from orchestrator.fleet.desired import DesiredEngine
from orchestrator.fleet.drift import Drift
from orchestrator.fleet.pause import application_stopped
from orchestrator.fleet.pull import take_engine
from orchestrator.fleet.results import EngineResult, Source, status_of_error
from orchestrator.fleet.steps import memory_needed_mib
from orchestrator.fleet.survey import Device, probe_again, read_again
from orchestrator.platforms.facts import Target
from orchestrator.remote.fanout import map_by_host
from orchestrator.remote.jobs.workspace import Workspace
from orchestrator.store.engines import Entry
from orchestrator.store.manifest import Manifest

MAX_HOSTS_TRIED = 3
"""For one engine, before its trouble counts as that of the whole group."""


@dataclass(frozen=True)
class Supplied:
    result: EngineResult
    entry: Entry | None = None
    manifest: Manifest | None = None
    """Known for all but an engine that is still to be built."""
    error: OrchestrateError | None = None


def model_bytes(wanted: DesiredEngine) -> int:
    return sum(path.stat().st_size for path in wanted.model.files.values())


class EngineResolver:
    def __init__(self, drift: Drift, devices: Iterable[Device], context: Context) -> None:
        self._drift, self._context = drift, context
        self._devices: dict[str, list[Device]] = {}
        for device in devices:
            self._devices.setdefault(device.host.name, []).append(device)
        self._turns: dict[str, int] = {}

    def assign_builders(self, wanted: Iterable[DesiredEngine]) -> None:
        """Give every engine of a fingerprint its turn among the builders, needed now or not.

        A rerun then finds each unfinished build where it left it.
        """
        counts: dict[str, int] = {}
        for one in wanted:
            if one.key not in self._turns:
                self._turns[one.key] = counts.get(one.fingerprint.id, 0)
                counts[one.fingerprint.id] = self._turns[one.key] + 1

    def preview(self, wanted: DesiredEngine) -> Supplied:
        if isinstance(entry := self._context.store.get(wanted.key), Entry):
            return _ready(wanted, "store", None, entry)
        for device, file in self._owners(wanted):
            manifest = device.snapshot.manifest(file)
            result = _result(wanted, "device", device.host.name, manifest)
            return Supplied(replace(result, status="planned"), manifest=manifest)
        try:
            builder = self._builders(wanted)[0]
            if self._is_short(builder, wanted) and not self._stoppable(builder):
                raise self._short_of_memory(builder, wanted)
        except Blocked as error:
            return _failed(wanted, None, error)
        return Supplied(replace(_result(wanted, "build", builder.name, None), status="planned"))

    def fetch(self, wanted: Sequence[DesiredEngine]) -> list[Supplied]:
        """Each host does one at a time."""
        hosts = {one.key: self.preview(one).result.host for one in wanted}
        return map_by_host(wanted, lambda one: hosts[one.key], self._fetch)

    def _fetch(self, wanted: DesiredEngine) -> Supplied:
        context = self._context.about(f"{wanted.model.name} for {wanted.fingerprint.id}")
        try:
            if isinstance(entry := context.store.get(wanted.key), Entry):
                return _ready(wanted, "store", None, entry)
            for device, file in self._owners(wanted):
                try:
                    entry = take_engine(device, file, wanted.file, context)
                    return _ready(wanted, "device", device.host.name, entry)
                except OrchestrateError as error:
                    context.reporter.warn(f"Not taken from {device.host.name}: {error.cause}")
        finally:
            context.reporter.done()
        return self._build(wanted)

    def _owners(self, wanted: DesiredEngine) -> list[tuple[Device, str]]:
        if not self._context.config.fleet.take_from_devices:
            return []
        owners = sorted(self._drift.owners(wanted.key), key=lambda owner: not owner[0].host.builder)
        return owners[:MAX_HOSTS_TRIED]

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
        roomy = [t for t in pool if t.facts.building or not self._is_short(t, wanted)] or pool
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

    def _build(self, wanted: DesiredEngine) -> Supplied:
        try:
            builders = self._builders(wanted)
        except Blocked as error:
            return _failed(wanted, None, error)
        failures = []
        for builder in builders:
            context = self._context.about(f"{wanted.model.name} on {builder.name}")
            try:
                return self._build_on(builder, wanted, context)
            except (Blocked, Unreachable) as error:
                context.reporter.warn(error.cause)
                failures.append(_failed(wanted, builder.name, error))
            except (BuildFailed, InputError) as error:  # Another host would only repeat it.
                return _failed(wanted, builder.name, error)
            finally:
                context.reporter.done()
        return failures[0]

    def _build_on(self, builder: Target, wanted: DesiredEngine, context: Context) -> Supplied:
        builder = probe_again(builder.host, context)  # Earlier builds may have taken hours.
        with ExitStack() as pauses:
            if self._is_short(builder, wanted):
                builder = self._make_room(builder, wanted, pauses, context)
            obtained = get_or_build(wanted.request_on(builder), context)
        if not obtained.built:  # Another command on this machine was building it.
            return _ready(wanted, "store", None, obtained.entry)
        return _ready(wanted, "build", builder.name, obtained.entry)

    def _make_room(
        self, builder: Target, wanted: DesiredEngine, pauses: ExitStack, context: Context
    ) -> Target:
        # A build that is running there has the memory, and this one attaches to it or waits.
        jobs = Workspace(context.connections.open(builder.host)).list()
        is_building = any(job.is_active and job.id.startswith("build-") for job in jobs)
        for device in self._stoppable(builder):
            if not (is_building and read_again(device, context).snapshot.stopped):
                pauses.enter_context(application_stopped(device, context))
        builder = probe_again(builder.host, context)
        if self._is_short(builder, wanted) and not is_building:
            raise self._short_of_memory(builder, wanted)
        return builder

    def _stoppable(self, target: Target) -> list[Device]:
        return [d for d in self._devices.get(target.name, ()) if d.deployment.settings.stop]

    def _needed_mib(self, target: Target, wanted: DesiredEngine) -> int:
        settings = [device.deployment.settings for device in self._devices.get(target.name, ())]
        return max(
            memory_needed_mib(settings, model_bytes(wanted))
            for settings in settings or [DeploySettings()]
        )

    def _is_short(self, target: Target, wanted: DesiredEngine) -> bool:
        free = target.facts.memory_free_mib
        return free is not None and free < self._needed_mib(target, wanted)

    def _short_of_memory(self, target: Target, wanted: DesiredEngine) -> Blocked:
        return Blocked(
            f"The build needs {self._needed_mib(target, wanted)} MiB of free memory, "
            f"and {target.name} has {target.facts.memory_free_mib} MiB.",
            "Give its [[deploy]] table a `stop` command that frees it, or set `min_free_mib`.",
        )


def _result(
    wanted: DesiredEngine, source: Source, host: str | None, manifest: Manifest | None
) -> EngineResult:
    size = sum(file.size for file in manifest.delivered) if manifest else None
    return EngineResult(
        wanted.model.name, wanted.key, wanted.fingerprint, source, "ready", host, size
    )


def _ready(wanted: DesiredEngine, source: Source, host: str | None, entry: Entry) -> Supplied:
    return Supplied(_result(wanted, source, host, entry.manifest), entry, entry.manifest)


def _failed(wanted: DesiredEngine, host: str | None, error: OrchestrateError) -> Supplied:
    result = _result(wanted, "build", host, None)
    result = replace(result, status=status_of_error(error), reason=error.cause, remedy=error.remedy)
    return Supplied(result, error=error)
