"""`fleet refresh`: survey the devices, get the engines, confirm tensor changes, and roll out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from orchestrator.building.context import Context, local_file_errors
from orchestrator.building.sources import ResolvedEngine
from orchestrator.errors import Blocked, BuildFailed, OrchestrateError
from orchestrator.events import Listener, Prompter, Unattended
from orchestrator.fleet.bundle import ReleaseBundle
from orchestrator.fleet.desired import Deployment
from orchestrator.fleet.drift import Assessment, Drift
from orchestrator.fleet.resolver import EngineResolver, engine_result
from orchestrator.fleet.results import DeviceResult, FleetResult
from orchestrator.fleet.rollout import Delivery, Rollout
from orchestrator.fleet.steps import StepJob, recover
from orchestrator.fleet.survey import Survey, UnavailableDevice, open_fleet, read_again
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
        context, state = fleet.context, fleet.desired_state()
        survey = fleet.survey(builders=True, rehash=rehash)
        survey = survey if dry_run else recover(survey, context)
        drift = Drift(survey, state, context.store, ignore_holds=retry_held)
        confirm = cache(lambda question: allow_tensor_changes or asked.confirm(question))
        return _refresh(survey, drift, confirm, context, dry_run=dry_run)


def _refresh(
    survey: Survey, drift: Drift, confirm: Callable[[str], bool], context: Context, *, dry_run: bool
) -> FleetResult:
    assessments = [drift.assess(device) for device in survey.devices]
    needed = {engine.key: engine for a in assessments if not a.obstacle for engine in a.needed}
    resolver = EngineResolver(drift, survey, context)
    resolver.assign_builders(engine for a in assessments for engine in a.desired)
    resolved = resolver.resolve(list(needed.values()), dry_run=dry_run)

    results: dict[Deployment, DeviceResult] = {
        found.deployment: DeviceResult.of_error(found.deployment, found.error)
        for found in survey.selected
        if isinstance(found, UnavailableDevice)
    }
    bundles = []
    for assessment in assessments:
        deployment, release = assessment.device.deployment, assessment.device.snapshot.current
        try:
            if assessment.is_current:
                results[deployment] = DeviceResult.of(deployment, "current", release=release)
            else:
                bundles.append(_bundle(assessment, resolved, confirm))
        except OrchestrateError as error:
            results[deployment] = DeviceResult.of_error(deployment, error, release)

    with context.store.scratch() as scratch:
        rollout = Rollout(lambda bundle: _deliver(bundle, scratch, context, dry_run), context)
        try:
            rollout.run(bundles)
        except KeyboardInterrupt:
            raise KeyboardInterrupt("Devices finish the steps that they have begun.") from None
    results |= rollout.results
    return FleetResult(
        devices=tuple(results[found.deployment] for found in survey.selected),
        engines=tuple(engine_result(needed[key], resolved[key]) for key in needed),
        halted=rollout.halted,
    )


def _deliver(bundle: ReleaseBundle, scratch: Path, context: Context, dry_run: bool) -> Delivery:
    device = bundle.device
    if dry_run:
        details = {"reason": bundle.assessment.changes, "release": device.snapshot.current}
        delivery = Delivery(DeviceResult.of(device.deployment, "planned", **details))
    else:
        delivery = _install(bundle, scratch, context)
        context.reporter.about(device.host.name).note(delivery.result.status)
    if delivery.result.status not in ("planned", "updated"):
        return delivery
    size, estimated = bundle.bytes_to_send, bundle.unbuilt_bytes > 0
    return Delivery(replace(delivery.result, bytes=size, bytes_estimated=estimated))


def _install(bundle: ReleaseBundle, scratch: Path, context: Context) -> Delivery:
    device, deployment = bundle.device, bundle.device.deployment
    step = StepJob(device, "install", context)
    try:
        change = bundle.change(context)
        with local_file_errors(scratch):
            outcome = step.run(change, bundle.inputs(scratch))
        result = outcome.result(deployment, "updated", bundle.assessment.changes)
        if outcome.status == "overtaken":
            return _after_another_operator(bundle, result, context)
        return Delivery(result, blames_release=outcome.status == "rejected")
    except OrchestrateError as error:
        # The release may be why the device stopped answering, once the step has started.
        release = None if step.started else device.snapshot.current
        return Delivery(DeviceResult.of_error(deployment, error, release), step.started)


def _after_another_operator(
    bundle: ReleaseBundle, result: DeviceResult, context: Context
) -> Delivery:
    """If another operator installed the same release, use their result for this rollout."""
    snapshot = read_again(bundle.device, context).snapshot
    live = snapshot.live
    if live and live.id == bundle.id and not (live.altered or snapshot.pending):
        return Delivery(replace(result, status="current"))
    for hold in snapshot.holds:
        if hold.id == bundle.id and hold not in bundle.device.snapshot.holds:
            failed = replace(result, status="failed", reason=f"the release {hold}")
            return Delivery(failed, blames_release=True)
    return Delivery(replace(result, remedy="Agree on what it should have, and run again."))


def _bundle(
    assessment: Assessment, resolved: dict[str, ResolvedEngine], confirm: Callable[[str], bool]
) -> ReleaseBundle:
    if assessment.obstacle:
        raise assessment.obstacle
    for engine in assessment.needed:
        if error := resolved[engine.key].error:
            kind = BuildFailed if isinstance(error, BuildFailed) else Blocked
            raise kind(f"{engine.model.name} was not built. {error.cause}", error.remedy)
    bundle = ReleaseBundle(assessment, resolved)
    for change in map(printable, bundle.interface_changes()):
        if not confirm(f"The tensors differ: {change}. Deploy it anyway?"):
            raise Blocked(
                f"The tensors differ: {change}.",
                "If the application is ready for that, pass --allow-tensor-changes.",
            )
    return bundle
