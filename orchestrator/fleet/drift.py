"""`fleet status`: how each device differs from the desired state, and what blocks an update."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.errors import Blocked, InputError, OrchestrateError, Unreachable
from orchestrator.events import Listener, Prompter
from orchestrator.fleet.desired import DesiredEngine, DesiredState, release_id
from orchestrator.fleet.results import DeviceStatus, FleetStatus, ModelStatus, State
from orchestrator.fleet.session import open_fleet
from orchestrator.fleet.snapshot import Snapshot
from orchestrator.fleet.survey import Device, Survey, UnavailableDevice
from orchestrator.platforms.environment import application_environment, runtime_fingerprint
from orchestrator.platforms.facts import Fingerprint, Target
from orchestrator.store.engines import Entry, Store
from orchestrator.store.identity import differences
from orchestrator.text import printable


def status(
    limit: str | Sequence[str] = (),
    *,
    rehash: bool = False,
    parallel: int | None = None,
    config: str | Path | None = None,
    listener: Listener | None = None,
    prompter: Prompter | None = None,
) -> FleetStatus:
    """Say how each device's engines compare with what is declared. This changes no device."""
    with open_fleet(limit, config, listener, prompter, parallel=parallel) as fleet:
        desired = fleet.desired()
        found = fleet.survey(builders=True, rehash=rehash)
        return FleetStatus(tuple(map(Drift(found, desired).status_of, found.chosen)))


@dataclass(frozen=True)
class Assessment:
    device: Device
    fingerprint: Fingerprint | None
    wanted: list[DesiredEngine]
    models: list[ModelStatus]
    obstacle: OrchestrateError | None = None
    """Why the device cannot be given its release, which is switched whole or not at all."""

    @property
    def is_current(self) -> bool:
        return all(model.state == "current" for model in self.models)

    @property
    def lacking(self) -> list[DesiredEngine]:
        return [one for one in self.wanted if not self.device.snapshot.intact(one.file, one.key)]

    @property
    def changes(self) -> str:
        drifted = (model for model in self.models if model.state != "current")
        return "; ".join(f"{model.model}: {model.reason or 'new'}" for model in drifted)


class Drift:
    """Without a `store`, it says the same to every operator."""

    def __init__(
        self,
        survey: Survey,
        desired: DesiredState,
        store: Store | None = None,
        *,
        ignore_holds: bool = False,
    ) -> None:
        self._desired, self._store = desired, store
        self._ignore_holds = ignore_holds
        self._obstacles: dict[str, Blocked | None] = {}
        self._peers: dict[Fingerprint, list[Target]] = {}
        for target in sorted(survey.targets, key=lambda target: not target.host.builder):
            with suppress(Blocked, InputError):
                self._peers.setdefault(runtime_fingerprint(target), []).append(target)
        devices = [*survey.devices, *survey.other_builders]
        self._holds = {h.id: (h, d.host.name) for d in devices for h in d.snapshot.holds}
        self._live: set[str] = set()
        self._owners: dict[str, list[tuple[Device, str]]] = {}
        for device in devices:
            if (live := device.snapshot.live) and not device.snapshot.pending:
                self._live.add(live.id)
                for file, engine in live.engines.items():
                    if device.snapshot.intact(file, engine.key):
                        self._owners.setdefault(engine.key, []).append((device, file))

    def peers(self, fingerprint: Fingerprint) -> list[Target]:
        """The hosts of a fingerprint that answered, builders first."""
        return self._peers.get(fingerprint, [])

    def owners(self, key: str) -> list[tuple[Device, str]]:
        """The devices on which a build is live and sound, each with its file's name there."""
        return self._owners.get(key, [])

    def status_of(self, found: Device | UnavailableDevice) -> DeviceStatus:
        host, path = found.deployment.host.name, found.deployment.path
        if isinstance(found, UnavailableDevice):
            return DeviceStatus(host, path, tuple(self._all_stopped_by(found, found.error)))
        assessment, facts = self.assess(found), found.target.facts
        return DeviceStatus(
            host,
            path,
            tuple(assessment.models),
            hardware=facts.gpu,
            jetpack=facts.jetpack,
            fingerprint=assessment.fingerprint,
            release=found.snapshot.current,
            history=found.snapshot.history,
        )

    def assess(self, device: Device) -> Assessment:
        try:
            fingerprint = runtime_fingerprint(device.target)
        except Blocked as error:
            return Assessment(device, None, [], self._all_stopped_by(device, error), error)
        wanted = self._desired.engines(device.deployment, fingerprint)
        models = [_compare(one, device.snapshot) for one in wanted]
        models += _leftovers(wanted, device.snapshot)
        assessment = Assessment(device, fingerprint, wanted, models)
        if assessment.is_current:
            return assessment
        shared = _device_obstacle(device) or self._hold_on(device, wanted)
        own = {one.file: self._engine_obstacle(one) for one in assessment.lacking}
        return replace(
            assessment,
            models=[_blocked(model, own.get(model.file) or shared) for model in models],
            obstacle=next(filter(None, [*own.values(), shared]), None),
        )

    def _all_stopped_by(
        self, found: Device | UnavailableDevice, error: OrchestrateError
    ) -> list[ModelStatus]:
        state: State = "unreachable" if isinstance(error, Unreachable) else "blocked"
        return [
            ModelStatus(model.name, model.engine.file_name(), state, error.cause, error.remedy)
            for _, model in self._desired.models(found.deployment)
        ]

    def _hold_on(self, device: Device, wanted: list[DesiredEngine]) -> Blocked | None:
        """A device's own holds bind it. Those of others do while the release is live nowhere."""
        if self._ignore_holds:
            return None
        holds = [(hold, device.host.name) for hold in reversed(device.snapshot.holds)]
        if release_id(wanted) not in self._live:
            holds += [found for held, found in self._holds.items() if held not in self._live]
        for hold, host in holds:
            if hold.covers(wanted):
                return Blocked(
                    f"The release is held: on {host} it {hold}.",
                    "Change the model, or run `orchestrate fleet refresh --retry-held`.",
                )
        return None

    def _engine_obstacle(self, wanted: DesiredEngine) -> Blocked | None:
        """Why no host of its fingerprint can build an engine that none has."""
        if wanted.key not in self._obstacles:
            is_stored = self._store and isinstance(self._store.get(wanted.key), Entry)
            exists = is_stored or self.owners(wanted.key)
            self._obstacles[wanted.key] = None if exists else self._plan(wanted)
        return self._obstacles[wanted.key]

    def _plan(self, wanted: DesiredEngine) -> Blocked | None:
        first = None
        for target in self.peers(wanted.fingerprint):
            try:
                wanted.request_on(target)
                return None
            except Blocked as error:
                first = first or error
        return first


def _compare(wanted: DesiredEngine, snapshot: Snapshot) -> ModelStatus:
    name, file = wanted.model.name, wanted.file
    if not snapshot.live or file not in snapshot.live.engines:
        damaged = snapshot.current and not snapshot.live
        return ModelStatus(name, file, "missing", "release.json is damaged" if damaged else None)
    manifest = snapshot.manifest(file)
    reasons = [snapshot.unsettled] if snapshot.unsettled else []
    if altered := snapshot.altered(file):
        reasons.append(f"file altered on the device: {', '.join(altered)}")
    if manifest and manifest.key != wanted.key:
        reasons += differences(manifest.identity, wanted.identity) or ["it is another build"]
    reason = printable(", ".join(reasons)) or None
    return ModelStatus(name, file, "stale" if reason else "current", reason, manifest=manifest)


def _leftovers(wanted: list[DesiredEngine], snapshot: Snapshot) -> Iterator[ModelStatus]:
    for file, engine in snapshot.live.engines.items() if snapshot.live else ():
        if all(one.file != file for one in wanted):
            manifest = snapshot.manifest(file)
            yield ModelStatus(engine.model, file, "stale", "no longer declared", manifest=manifest)


def _device_obstacle(device: Device) -> Blocked | None:
    place = f"{device.deployment.path} on {device.host.name}"
    if device.snapshot.foreign:
        return Blocked(
            f"{place} has a `current` that is not a link to one of its releases.",
            "Move it away, or choose another `path`.",
        )
    if not device.snapshot.writable:
        return Blocked(
            f"{place} is not a folder that this user may write to.",
            'Make it there with: sudo install -d -o "$USER" PATH',
        )
    try:
        application_environment(device.target)
    except Blocked as error:
        return error
    return None


def _blocked(model: ModelStatus, obstacle: Blocked | None) -> ModelStatus:
    if not obstacle or model.state == "current":
        return model
    reason = f"{model.reason}. {obstacle.cause}" if model.reason else obstacle.cause
    return replace(model, state="blocked", reason=reason, remedy=obstacle.remedy)
