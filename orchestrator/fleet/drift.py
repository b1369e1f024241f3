"""`fleet status`: how each device differs from the desired state, and what blocks an update."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.errors import Blocked, InputError, OrchestrateError, Unreachable
from orchestrator.events import Listener, Prompter
from orchestrator.fleet.desired import DesiredEngine, DesiredState, release_id
from orchestrator.fleet.results import DeviceStatus, FleetStatus, ModelStatus, State
from orchestrator.fleet.snapshot import Snapshot
from orchestrator.fleet.survey import Device, Survey, UnavailableDevice, open_fleet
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
    """Compare each device's engines with the declared ones. This changes no device."""
    with open_fleet(limit, config, listener, prompter, parallel=parallel) as fleet:
        state = fleet.desired_state()
        survey = fleet.survey(builders=True, rehash=rehash)
        return FleetStatus(tuple(map(Drift(survey, state).status_of, survey.selected)))


@dataclass(frozen=True)
class Assessment:
    device: Device
    fingerprint: Fingerprint | None
    desired: list[DesiredEngine]
    models: list[ModelStatus]
    obstacle: OrchestrateError | None = None
    """Why the device cannot be given its release, which is switched whole or not at all."""

    @property
    def is_current(self) -> bool:
        return all(model.state == "current" for model in self.models)

    @property
    def needed(self) -> list[DesiredEngine]:
        return [e for e in self.desired if not self.device.snapshot.intact(e.file, e.key)]

    @property
    def changes(self) -> str:
        drifted = (model for model in self.models if model.state != "current")
        return "; ".join(f"{model.model}: {model.reason or 'new'}" for model in drifted)


class Drift:
    """Compares devices with the desired state. Without a `store`, all operators get one answer."""

    def __init__(
        self,
        survey: Survey,
        state: DesiredState,
        store: Store | None = None,
        *,
        ignore_holds: bool = False,
    ) -> None:
        self._state, self._store = state, store
        self._ignore_holds = ignore_holds
        self._obstacles: dict[str, Blocked | None] = {}
        self.peers: dict[Fingerprint, list[Target]] = defaultdict(list)
        """The hosts of each fingerprint that answered, builders first."""
        for target in sorted(survey.targets, key=lambda target: not target.host.builder):
            with suppress(Blocked, InputError):
                self.peers[runtime_fingerprint(target)].append(target)
        devices = [*survey.devices, *survey.other_builders]
        self._holds = {h.id: (h, d.host.name) for d in devices for h in d.snapshot.holds}
        self._live: set[str] = set()
        self.devices_with: dict[str, list[tuple[Device, str]]] = defaultdict(list)
        """By key, the devices on which that engine is live and intact, each with its file name."""
        for device in devices:
            if (live := device.snapshot.live) and not device.snapshot.pending:
                self._live.add(live.id)
                for file, engine in live.engines.items():
                    if device.snapshot.intact(file, engine.key):
                        self.devices_with[engine.key].append((device, file))

    def status_of(self, found: Device | UnavailableDevice) -> DeviceStatus:
        host, path = found.deployment.host.name, found.deployment.path
        if isinstance(found, UnavailableDevice):
            return DeviceStatus(host, path, tuple(self._error_statuses(found, found.error)))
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
            return Assessment(device, None, [], self._error_statuses(device, error), error)
        desired = self._state.engines(device.deployment, fingerprint)
        models = [_compare(engine, device.snapshot) for engine in desired]
        models += _undeclared(desired, device.snapshot)
        assessment = Assessment(device, fingerprint, desired, models)
        if assessment.is_current:
            return assessment
        shared = _device_obstacle(device) or self._hold_on(device, desired)
        own = {engine.file: self._engine_obstacle(engine) for engine in assessment.needed}
        return replace(
            assessment,
            models=[_blocked(model, own.get(model.file) or shared) for model in models],
            obstacle=next(filter(None, [*own.values(), shared]), None),
        )

    def _error_statuses(
        self, found: Device | UnavailableDevice, error: OrchestrateError
    ) -> list[ModelStatus]:
        state: State = "unreachable" if isinstance(error, Unreachable) else "blocked"
        return [
            ModelStatus(model.name, model.engine.file_name(), state, error.cause, error.remedy)
            for _, model in self._state.models(found.deployment)
        ]

    def _hold_on(self, device: Device, desired: list[DesiredEngine]) -> Blocked | None:
        """A device's own holds always apply. Others' apply while the release is live nowhere."""
        if self._ignore_holds:
            return None
        holds = [(hold, device.host.name) for hold in reversed(device.snapshot.holds)]
        if release_id(desired) not in self._live:
            holds += [found for held, found in self._holds.items() if held not in self._live]
        for hold, host in holds:
            if hold.covers(desired):
                return Blocked(
                    f"The release is held: on {host} it {hold}.",
                    "Change the model, or run `orchestrate fleet refresh --retry-held`.",
                )
        return None

    def _engine_obstacle(self, engine: DesiredEngine) -> Blocked | None:
        """The error for an engine that exists nowhere, and that no host can build."""
        if engine.key not in self._obstacles:
            self._obstacles[engine.key] = None
            is_stored = self._store and isinstance(self._store.get(engine.key), Entry)
            try:
                if not (is_stored or self.devices_with[engine.key]):
                    engine.builders_among(self.peers[engine.fingerprint], limit=1)
            except Blocked as error:
                self._obstacles[engine.key] = error
        return self._obstacles[engine.key]


def _compare(engine: DesiredEngine, snapshot: Snapshot) -> ModelStatus:
    name, file = engine.model.name, engine.file
    if not snapshot.live or file not in snapshot.live.engines:
        damaged = snapshot.current and not snapshot.live
        return ModelStatus(name, file, "missing", "release.json is damaged" if damaged else None)
    manifest = snapshot.manifest(file)
    reasons = [snapshot.unfinished_step] if snapshot.unfinished_step else []
    if altered := snapshot.altered(file):
        reasons.append(f"file altered on the device: {', '.join(altered)}")
    if manifest and manifest.key != engine.key:
        reasons += differences(manifest.identity, engine.identity) or ["it is another build"]
    reason = printable(", ".join(reasons)) or None
    return ModelStatus(name, file, "stale" if reason else "current", reason, manifest=manifest)


def _undeclared(desired: list[DesiredEngine], snapshot: Snapshot) -> Iterator[ModelStatus]:
    for file, engine in snapshot.live.engines.items() if snapshot.live else ():
        if all(one.file != file for one in desired):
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
