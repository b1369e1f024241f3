"""`fleet refresh`: survey the devices, get the engines, record the attempt, and roll out."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from orchestrator.building.sources import ResolvedEngine
from orchestrator.errors import Blocked, BuildFailed, InputError, OrchestrateError
from orchestrator.events import Listener, Prompter, Unattended
from orchestrator.fleet.attempts import record_attempts, restore
from orchestrator.fleet.bundle import ReleaseBundle
from orchestrator.fleet.delivery import deliver
from orchestrator.fleet.desired import Deployment, DesiredEngine, DesiredState, apply_limit
from orchestrator.fleet.dla_cores import SubgraphCheck
from orchestrator.fleet.drift import Assessment, Drift
from orchestrator.fleet.holds import changes
from orchestrator.fleet.ledger import Ledger
from orchestrator.fleet.releases import summarise
from orchestrator.fleet.resolver import EngineResolver, engine_result
from orchestrator.fleet.results import UNHEALTHY_REMEDY, DeviceResult, FleetResult, status_of_error
from orchestrator.fleet.rollback import take_back
from orchestrator.fleet.rollout import Rollout
from orchestrator.fleet.steps import recover
from orchestrator.fleet.survey import FleetSession, Survey, UnavailableDevice, open_fleet
from orchestrator.text import printable

MAX_LABEL_CHARACTERS = 100

Confirm = Callable[[str], bool]


def refresh(
    limit: str | Sequence[str] = (),
    *,
    label: str | None = None,
    canary: str | Sequence[str] = (),
    dry_run: bool = False,
    allow_tensor_changes: bool = False,
    allow_removals: bool = True,
    retry_held: bool = False,
    take_over: bool = False,
    rehash: bool = False,
    parallel: int | None = None,
    wave: int | None = None,
    max_failures: int | None = None,
    bandwidth: int | str | None = None,
    build_on_devices: bool | None = None,
    config: str | Path | None = None,
    listener: Listener | None = None,
    prompter: Prompter | None = None,
) -> FleetResult:
    """Build what is needed and roll it out. A setting left at `None` is as in `[fleet]`."""
    asked = Unattended() if dry_run or not prompter else prompter
    with open_fleet(
        limit,
        config,
        listener,
        prompter,
        parallel=parallel,
        wave=wave,
        max_failures=max_failures,
        bandwidth=bandwidth,
        build_on_devices=build_on_devices,
    ) as fleet:
        run = _Refresh(
            fleet,
            fleet.desired_state(),
            label=None if label is None else _checked_label(label),
            canaries=_canary_hosts([canary] if isinstance(canary, str) else canary, fleet),
            dry_run=dry_run,
            retry_held=retry_held,
            confirm_tensors=cache(lambda text: allow_tensor_changes or asked.confirm(text)),
            confirm_removal=cache(lambda text: allow_removals or dry_run or asked.confirm(text)),
        )
        conflict = (lambda _: None) if take_over else fleet.other_owner
        survey = fleet.survey(conflict, builders=True, witnesses=True, rehash=rehash)
        taken = [replace(d, is_taken_over=True) for d in survey.own_devices if fleet.other_owner(d)]
        return run.on(survey.updated(taken))


def _checked_label(label: str) -> str:
    words = " ".join(label.split())
    if not (0 < len(words) <= MAX_LABEL_CHARACTERS and words.isprintable()):
        raise InputError(
            f"--label cannot be {label[: 2 * MAX_LABEL_CHARACTERS]!r}.",
            f"Use 1 to {MAX_LABEL_CHARACTERS} printable characters.",
        )
    return words


def _canary_hosts(names: Sequence[str], fleet: FleetSession) -> set[str]:
    config = fleet.context.config
    hosts = {host for name in names for host in apply_limit(fleet.deployments, [name], config)}
    if outside := sorted(hosts - fleet.selected):
        raise InputError(f"The canary {outside[0]} is outside --limit.", "Add it to --limit.")
    return hosts


@dataclass(frozen=True)
class _Refresh:
    fleet: FleetSession
    state: DesiredState
    label: str | None
    canaries: set[str]
    dry_run: bool
    retry_held: bool
    confirm_tensors: Confirm
    confirm_removal: Confirm

    def on(self, survey: Survey) -> FleetResult:
        context, state = self.fleet.context, self.state
        survey = survey if self.dry_run else recover(survey, context, check_health=True)
        ledger = Ledger(survey, self.fleet)
        if self.retry_held:
            restore(list(map(Drift(survey, state, ledger).assess, survey.devices)), survey, ledger)
        self._warn_if_label_is_taken(survey, ledger)
        survey, taken_back = take_back(survey, ledger, context, self.dry_run)

        drift = Drift(
            survey,
            state,
            ledger,
            context.store,
            ignore_holds=self.retry_held,
            is_shared=lambda key: context.shared and context.shared.find(key, context.reporter),
        )
        assessments = [self._with_consent(drift.assess(device)) for device in survey.devices]
        needed = _one_per_key(e for a in assessments if not a.obstacle for e in a.needed)
        resolver = EngineResolver(drift, survey, context)
        resolver.assign_builders(engine for a in assessments for engine in a.desired)
        resolved = resolver.resolve(list(needed.values()), dry_run=self.dry_run)
        results, bundles = self._sort_out(survey, assessments, resolved)
        releases = [a for a in assessments if a.is_current] + [b.assessment for b in bundles]
        warnings = self._warn_of_full_dla_cores(releases, resolved)

        record_attempts(assessments, survey, state, ledger, self.label, self.fleet.project)
        current = [a.device for a in assessments if a.is_current and not a.device.conflict]
        unowned = {device.deployment for device in current if not device.snapshot.owner}
        survey = survey if self.dry_run else ledger.share(survey, claims=unowned)
        rollout = self._roll_out(bundles, results, survey, ledger)
        results |= rollout.results
        for deployment, result in taken_back.items():
            results[deployment] = _after_take_back(results[deployment], result)
        for deployment, texts in warnings.items():
            results[deployment] = replace(results[deployment], warnings=texts)
        wanted = {
            a.device.running if a.is_current else (a.device.deployment.path, a.release.id)
            for a in assessments
            if not a.obstacle
        }
        return FleetResult.of(
            (results[found.deployment] for found in survey.selected),
            (each for each in summarise(survey, ledger) if (each.path, each.id) in wanted),
            engines=tuple(engine_result(needed[key], resolved[key]) for key in needed),
            halted=rollout.halted,
        )

    def _warn_if_label_is_taken(self, survey: Survey, ledger: Ledger) -> None:
        wanted = {self.state.release_id(found.deployment) for found in survey.selected}
        named = {entry.release for entry in ledger.attempts() if entry.label == self.label}
        if self.label and named and named.isdisjoint(wanted):
            self.fleet.context.reporter.warn(
                f"The label {self.label} names an earlier release too, so --to will need an id."
            )

    def _warn_of_full_dla_cores(
        self, assessments: list[Assessment], resolved: dict[str, ResolvedEngine]
    ) -> dict[Deployment, tuple[str, ...]]:
        """Warn before any device is switched, and return each device's warnings for its result."""
        check = SubgraphCheck(resolved)
        warnings = {a.device.deployment: tuple(check.warnings(a)) for a in assessments}
        for text in dict.fromkeys(text for texts in warnings.values() for text in texts):
            self.fleet.context.reporter.warn(text)
        return warnings

    def _with_consent(self, assessment: Assessment) -> Assessment:
        if assessment.obstacle or not assessment.removals:
            return assessment
        files = printable(", ".join(assessment.removals))
        removal = f"This removes {files} from {assessment.device.deployment.path}."
        if self.confirm_removal(f"{removal} Go on?"):
            return assessment
        remedy = "If the application no longer loads that, pass --allow-removals."
        return replace(assessment, obstacle=Blocked(removal, remedy))

    def _sort_out(
        self, survey: Survey, assessments: list[Assessment], resolved: dict[str, ResolvedEngine]
    ) -> tuple[dict[Deployment, DeviceResult], list[ReleaseBundle]]:
        """The results of the devices that are not to be switched, and bundles for the others."""
        results = {
            found.deployment: DeviceResult.of_error(found.deployment, found.error)
            for found in survey.selected
            if isinstance(found, UnavailableDevice)
        }
        bundles = []
        for assessment in assessments:
            device = assessment.device
            try:
                if not assessment.is_current:
                    bundles.append(self._bundle(assessment, resolved))
                elif failure := device.snapshot.unhealthy:
                    raise BuildFailed(f"It is unhealthy: {failure}", UNHEALTHY_REMEDY)
                else:
                    results[device.deployment] = DeviceResult.on(device, "current")
            except OrchestrateError as error:
                details = status_of_error(error), error.cause, error.remedy
                results[device.deployment] = DeviceResult.on(device, *details)
        return results, bundles

    def _bundle(self, assessment: Assessment, resolved: dict[str, ResolvedEngine]) -> ReleaseBundle:
        if assessment.obstacle:
            raise assessment.obstacle
        for engine in assessment.needed:
            if error := resolved[engine.key].error:
                kind = BuildFailed if isinstance(error, BuildFailed) else Blocked
                raise kind(f"{engine.model.name} was not built. {error.cause}", error.remedy)
            if (found := resolved[engine.key].manifest) and (mismatch := engine.mismatch(found)):
                raise Blocked(
                    f"This refresh's {engine.model.name} is for another device: it is {mismatch}.",
                    f"Refresh again with --limit {assessment.device.host.name}.",
                )
        bundle = ReleaseBundle(assessment, resolved)
        for change in map(printable, bundle.interface_changes()):
            if not self.confirm_tensors(f"The tensors differ: {change}. Deploy it anyway?"):
                raise Blocked(
                    f"The tensors differ: {change}.",
                    "If the application is ready for that, pass --allow-tensor-changes.",
                )
        return bundle

    def _roll_out(
        self,
        bundles: list[ReleaseBundle],
        others: dict[Deployment, DeviceResult],
        survey: Survey,
        ledger: Ledger,
    ) -> Rollout:
        context = self.fleet.context
        for warning in dict.fromkeys(text for bundle in bundles for text in bundle.warnings):
            context.reporter.warn(warning)
        with context.store.scratch() as scratch:
            send = partial(deliver, self.fleet, ledger, scratch, self.dry_run)
            rollout = Rollout(send, context, self.canaries)
            try:
                rollout.run(bundles, others.values())
            except KeyboardInterrupt:
                raise KeyboardInterrupt("Devices finish the steps that they have begun.") from None
        for bundle in rollout.lost:
            device, release = bundle.device, bundle.assessment.release
            brings = (changes(release.engines, device.snapshot.live),)
            ledger.add("lost", release.id, [device], host=device.host.name, brings=brings)
        if rollout.lost:
            gone = {bundle.device.host.name for bundle in rollout.lost}
            left = [f for f in survey.selected if f.deployment.host.name not in gone]
            ledger.share(replace(survey, selected=left))
        return rollout


def _one_per_key(engines: Iterable[DesiredEngine]) -> dict[str, DesiredEngine]:
    """The store has one engine for a key, so take the first that names TensorRT's fourth number."""
    chosen: dict[str, DesiredEngine] = {}
    for engine in engines:
        pair = chosen.get(engine.key, engine), engine
        chosen[engine.key] = max(pair, key=lambda each: (each.tensorrt or "").count("."))
    return chosen


def _after_take_back(result: DeviceResult, taken_back: DeviceResult) -> DeviceResult:
    """One result for a device that was first taken off a withdrawn release."""
    if taken_back.status == "rolled_back":
        reason = "It missed a rollback, and was taken back."
        status = "rolled_back" if result.status == "current" else result.status
        return replace(result, status=status, reason=f"{reason} {result.reason or ''}".strip())
    return result if result.status in ("updated", "planned") else taken_back
