"""`fleet refresh`: look, get the engines, ask for consent, and roll out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from orchestrator.building.context import Context, local_file_errors
from orchestrator.building.sources import ResolvedEngine
from orchestrator.errors import Blocked, BuildFailed, OrchestrateError
from orchestrator.events import Listener, Prompter, Unattended
from orchestrator.fleet.bundle import ReleaseBundle
from orchestrator.fleet.desired import Deployment, DesiredEngine, DesiredState
from orchestrator.fleet.drift import Assessment, Drift
from orchestrator.fleet.resolver import EngineResolver, engine_result
from orchestrator.fleet.results import DeviceResult, FleetResult
from orchestrator.fleet.rollout import Delivery, Rollout
from orchestrator.fleet.session import open_fleet
from orchestrator.fleet.steps import StepJob, recover
from orchestrator.fleet.survey import Survey, UnavailableDevice, read_again
from orchestrator.text import printable


def refresh(
    limit: str | Sequence[str] = (),
    *,
    dry_run: bool = False,
    allow_tensor_changes: bool = False,
    retry_held: bool = False,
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
        return _Refresh(
            fleet.context,
            fleet.desired(),
            consent=lambda question: allow_tensor_changes or asked.confirm(question),
            dry_run=dry_run,
            retry_held=retry_held,
        ).run(fleet.survey(builders=True, rehash=rehash))


@dataclass(frozen=True)
class _Refresh:
    context: Context
    desired: DesiredState
    consent: Callable[[str], bool]
    dry_run: bool = False
    retry_held: bool = False

    def run(self, survey: Survey) -> FleetResult:
        survey = survey if self.dry_run else recover(survey, self.context)
        drift = Drift(survey, self.desired, self.context.store, ignore_holds=self.retry_held)
        assessments = [drift.assess(device) for device in survey.devices]
        needed = {one.key: one for a in assessments if not a.obstacle for one in a.lacking}
        resolved = self._resolve(needed, assessments, drift, survey)

        results: dict[Deployment, DeviceResult] = {
            found.deployment: DeviceResult.of_error(found.deployment, found.error)
            for found in survey.chosen
            if isinstance(found, UnavailableDevice)
        }
        bundles, consent = [], cache(self.consent)
        for assessment in assessments:
            deployment, release = assessment.device.deployment, assessment.device.snapshot.current
            try:
                if assessment.is_current:
                    results[deployment] = DeviceResult.of(deployment, "current", release=release)
                else:
                    bundles.append(_bundle(assessment, resolved, consent))
            except OrchestrateError as error:
                results[deployment] = DeviceResult.of_error(deployment, error, release)

        with self.context.store.scratch() as scratch:
            rollout = Rollout(lambda bundle: self._deliver(bundle, scratch), self.context)
            try:
                rollout.run(bundles)
            except KeyboardInterrupt:
                raise KeyboardInterrupt("Devices finish the steps that they have begun.") from None
        results |= rollout.results
        return FleetResult(
            devices=tuple(results[found.deployment] for found in survey.chosen),
            engines=tuple(engine_result(needed[key], resolved[key]) for key in needed),
            halted=rollout.halted,
        )

    def _resolve(
        self,
        needed: dict[str, DesiredEngine],
        assessments: Sequence[Assessment],
        drift: Drift,
        survey: Survey,
    ) -> dict[str, ResolvedEngine]:
        resolver = EngineResolver(drift, [*survey.devices, *survey.other_builders], self.context)
        resolver.assign_builders(one for assessment in assessments for one in assessment.wanted)
        engines = list(needed.values())
        try:
            found = map(resolver.preview, engines) if self.dry_run else resolver.resolve(engines)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(self.context.left_running()) from None
        return dict(zip(needed, found, strict=True))

    def _deliver(self, bundle: ReleaseBundle, scratch: Path) -> Delivery:
        device = bundle.device
        attempt = self._dry_run(bundle) if self.dry_run else self._install(bundle, scratch)
        if attempt.result.status in ("planned", "updated"):
            size, estimated = bundle.bytes_to_send, bundle.unbuilt_bytes > 0
            attempt = Delivery(replace(attempt.result, bytes=size, bytes_estimated=estimated))
        if not self.dry_run:
            self.context.reporter.about(device.host.name).note(attempt.result.status)
        return attempt

    def _dry_run(self, bundle: ReleaseBundle) -> Delivery:
        details = {"reason": bundle.assessment.changes, "release": bundle.device.snapshot.current}
        return Delivery(DeviceResult.of(bundle.device.deployment, "planned", **details))

    def _install(self, bundle: ReleaseBundle, scratch: Path) -> Delivery:
        device, deployment = bundle.device, bundle.device.deployment
        step = StepJob(device, "install", self.context)
        try:
            change = bundle.change(self.context)
            with local_file_errors(scratch):
                outcome = step.run(change, bundle.inputs(scratch))
            result = outcome.result(deployment, "updated", bundle.assessment.changes)
            if outcome.status == "overtaken":
                return self._after_another_operator(bundle, result)
            return Delivery(result, blames_release=outcome.status == "rejected")
        except OrchestrateError as error:
            # A release may be what silenced a device, so silence after the start is a failure.
            release = None if step.started else device.snapshot.current
            return Delivery(DeviceResult.of_error(deployment, error, release), step.started)

    def _after_another_operator(self, bundle: ReleaseBundle, overtaken: DeviceResult) -> Delivery:
        """If theirs was the same release, its verdict stands for this rollout too."""
        snapshot = read_again(bundle.device, self.context).snapshot
        live = snapshot.live
        if live and live.id == bundle.id and not (live.altered or snapshot.pending):
            return Delivery(replace(overtaken, status="current"))
        for hold in snapshot.holds:
            if hold.id == bundle.id and hold not in bundle.device.snapshot.holds:
                result = replace(overtaken, status="failed", reason=f"the release {hold}")
                return Delivery(result, blames_release=True)
        return Delivery(replace(overtaken, remedy="Agree on what it should have, and run again."))


def _bundle(
    assessment: Assessment, resolved: dict[str, ResolvedEngine], consent: Callable[[str], bool]
) -> ReleaseBundle:
    if assessment.obstacle:
        raise assessment.obstacle
    for wanted in assessment.lacking:
        if error := resolved[wanted.key].error:
            kind = BuildFailed if isinstance(error, BuildFailed) else Blocked
            raise kind(f"{wanted.model.name} was not built. {error.cause}", error.remedy)
    bundle = ReleaseBundle(assessment, resolved)
    for change in map(printable, bundle.interface_changes()):
        if not consent(f"The tensors differ: {change}. Deploy it anyway?"):
            raise Blocked(
                f"The tensors differ: {change}.",
                "If the application is ready for that, pass --allow-tensor-changes.",
            )
    return bundle
