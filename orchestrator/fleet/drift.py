"""How each device differs from the desired state, and what blocks an update."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from orchestrator.errors import Blocked, InputError, OrchestrateError, Unreachable
from orchestrator.fleet.desired import DesiredEngine, DesiredRelease, DesiredState
from orchestrator.fleet.holds import Holds
from orchestrator.fleet.ledger import Ledger
from orchestrator.fleet.results import ModelStatus, State
from orchestrator.fleet.snapshot import Snapshot, short
from orchestrator.fleet.survey import Device, Survey, UnavailableDevice
from orchestrator.platforms.application import runtime_tensorrt
from orchestrator.platforms.environment import application_environment, runtime_fingerprint
from orchestrator.platforms.facts import Fingerprint, Target
from orchestrator.store.engines import Entry, Store
from orchestrator.store.identity import differences
from orchestrator.text import first_few, printable
from orchestrator.values import digest_of


@dataclass(frozen=True)
class Assessment:
    device: Device
    fingerprint: Fingerprint | None
    release: DesiredRelease
    models: list[ModelStatus]
    obstacle: OrchestrateError | None = None
    """Why the device cannot be given its release, which is switched whole or not at all."""

    @property
    def desired(self) -> tuple[DesiredEngine, ...]:
        return self.release.engines

    @property
    def is_current(self) -> bool:
        return all(model.state == "current" for model in self.models)

    @property
    def needed(self) -> list[DesiredEngine]:
        return [e for e in self.desired if not self.device.snapshot.satisfying(e)]

    @property
    def removals(self) -> list[str]:
        """The live engines' files that the release does not have."""
        live, wanted = self.device.snapshot.live, {engine.file for engine in self.desired}
        return [file for file in live.engines if file not in wanted] if live else []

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
        ledger: Ledger,
        store: Store | None = None,
        *,
        ignore_holds: bool = False,
        is_shared: Callable[[str], object] = lambda key: False,
    ) -> None:
        self._state, self._ledger, self._store = state, ledger, store
        self._is_shared = is_shared
        self._holds = None if ignore_holds else Holds(survey, ledger, store)
        self._obstacles: dict[tuple[str, str | None], Blocked | None] = {}
        self.peers: dict[Fingerprint, list[Target]] = defaultdict(list)
        """The hosts of each fingerprint that answered, builders first."""
        for target in sorted(survey.targets, key=lambda target: not target.host.builder):
            with suppress(Blocked, InputError):
                self.peers[runtime_fingerprint(target)].append(target)
        self._file_names = {
            (found.deployment.path, model): file
            for found in reversed(survey.known)
            for model, file in _live_names(found.snapshot).items()
        }
        self._live_networks: set[tuple[str | None, str | None]] = set()
        self.devices_with: dict[str, list[tuple[Device, str]]] = defaultdict(list)
        """By key, the devices on which that engine is live and intact, each with its file name."""
        for device in (*survey.devices, *survey.other_builders):
            if (live := device.snapshot.live) and not device.snapshot.pending:
                for file, engine in live.engines.items():
                    if device.snapshot.intact(file, engine.key):
                        self.devices_with[engine.key].append((device, file))
                        self._live_networks.add((engine.network, live.fingerprint))

    def assess(self, device: Device) -> Assessment:
        release_id = self._state.release_id(device.deployment)
        try:
            fingerprint = runtime_fingerprint(device.target)
        except Blocked as error:
            models = self.error_statuses(device, error)
            return Assessment(device, None, DesiredRelease(release_id, ()), models, error)
        release = DesiredRelease(release_id, self._named_engines(device, fingerprint))
        snapshot, withdrawal = device.snapshot, self._ledger.live_withdrawal(device)
        reasons = [snapshot.unfinished_step] if snapshot.unfinished_step else []
        if device.is_taken_over:
            reasons.append("taken over")
        if withdrawal:
            reasons.append(f"release {short(withdrawal.release)} {withdrawal}")
        models = [_compare(engine, snapshot, reasons) for engine in release.engines]
        models += _undeclared(release, snapshot)
        assessment = Assessment(device, fingerprint, release, models)
        if assessment.is_current:
            return assessment
        hold = self._holds.obstacle(device, release) if self._holds else None
        shared = _device_obstacle(device) or hold
        own = {engine.file: self._engine_obstacle(engine) for engine in assessment.needed}
        obstacle = device.conflict or next(filter(None, [*own.values(), shared]), None)
        # Whatever blocks the update, a refresh takes the device off a withdrawn release.
        if device.conflict or not self._ledger.is_to_be_taken_back(device):
            models = [_blocked(m, device.conflict or own.get(m.file) or shared) for m in models]
        return replace(assessment, models=models, obstacle=obstacle)

    def error_statuses(
        self, found: Device | UnavailableDevice, error: OrchestrateError
    ) -> list[ModelStatus]:
        state: State = "unreachable" if isinstance(error, Unreachable) else "blocked"
        return [
            ModelStatus(model.name, model.engine.file_name(), state, error.cause, error.remedy)
            for model in (declared.model for declared in self._state.models(found.deployment))
        ]

    def _named_engines(self, device: Device, fingerprint: Fingerprint) -> tuple[DesiredEngine, ...]:
        """A model keeps the file name that it has on the device, or else on those like it."""
        engines = list(self._state.engines(device.deployment, fingerprint))
        own, usual = _live_names(device.snapshot), {engine.file for engine in engines}
        named, tensorrt = [], runtime_tensorrt(device.target)
        for engine in engines:
            model = digest_of([engine.model.name, engine.model.settings])
            file = own.get(model) or self._file_names.get((device.deployment.path, model))
            file = file if file and file not in usual else engine.file
            named.append(replace(engine, file=file, tensorrt=tensorrt))
        return tuple(named)

    def _engine_obstacle(self, engine: DesiredEngine) -> Blocked | None:
        """The error for an engine that exists nowhere, and that no host can build."""
        if (build := (engine.key, engine.tensorrt)) not in self._obstacles:
            self._obstacles[build] = None
            is_stored = self._store and isinstance(self._store.get(engine.key), Entry)
            may_be_reused = (engine.network, engine.fingerprint.id) in self._live_networks
            try:
                if not (is_stored or may_be_reused or self.devices_with[engine.key]):
                    engine.builders_among(self.peers[engine.fingerprint], limit=1)
            except Blocked as error:
                self._obstacles[build] = None if self._is_shared(engine.key) else error
        return self._obstacles[build]


def _live_names(snapshot: Snapshot) -> dict[str, str]:
    """The live engines' files, by the hash of their model's name and settings."""
    names = {}
    for file, engine in snapshot.live.engines.items() if snapshot.live else ():
        settings = engine.settings
        if settings is None and (manifest := snapshot.manifest(file)):
            settings = manifest.model.settings
        names[digest_of([engine.model, settings])] = file
    return names


def _compare(engine: DesiredEngine, snapshot: Snapshot, shared_reasons: list[str]) -> ModelStatus:
    name, file = engine.model.name, engine.file
    if not snapshot.live or file not in snapshot.live.engines:
        damaged = snapshot.current and not snapshot.live
        return ModelStatus(name, file, "missing", "release.json is damaged" if damaged else None)
    manifest, reasons = snapshot.manifest(file), list(shared_reasons)
    if altered := snapshot.altered(file):
        reasons.append(f"file altered on the device: {', '.join(altered)}")
    if manifest and manifest.key != engine.key:
        reasons += differences(manifest.identity, engine.identity) or ["it is another build"]
    elif manifest and (mismatch := engine.mismatch(manifest)):
        reasons.append(mismatch)
    exports = snapshot.live.engines[file].export, engine.export
    reasons += differences(*({"": {"export": export}} for export in exports))
    reason = printable(", ".join(reasons)) or None
    return ModelStatus(name, file, "stale" if reason else "current", reason, manifest=manifest)


def _undeclared(release: DesiredRelease, snapshot: Snapshot) -> Iterator[ModelStatus]:
    for file, engine in snapshot.live.engines.items() if snapshot.live else ():
        if all(one.file != file for one in release.engines):
            reason = printable(f"no longer declared, so a refresh removes {file}")
            yield ModelStatus(engine.model, file, "stale", reason, manifest=snapshot.manifest(file))


def _device_obstacle(device: Device) -> Blocked | None:
    foreign, remedy = device.snapshot.foreign, "Move that away, or choose another `path`."
    if foreign == ("current",):
        cause = "has a `current` that is not a link to one of its releases"
        return Blocked(f"{device.deployment} {cause}.", remedy)
    if foreign:
        names = first_few(foreign)
        return Blocked(f"{device.deployment} has {names}, which orchestrate did not make.", remedy)
    if not device.snapshot.writable:
        return Blocked(
            f"{device.deployment} is not a folder that this user may write to.",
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
