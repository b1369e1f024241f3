"""Giving one device its release, and what the result means for the rest of the rollout."""

from dataclasses import replace
from pathlib import Path

from orchestrator.building.context import Context, local_file_errors
from orchestrator.errors import OrchestrateError, Unreachable
from orchestrator.fleet.bundle import ReleaseBundle
from orchestrator.fleet.ledger import Ledger
from orchestrator.fleet.results import DeviceResult, status_of_error
from orchestrator.fleet.rollout import Delivery, Effect
from orchestrator.fleet.steps import StepJob
from orchestrator.fleet.survey import FleetSession, read_again

_EFFECTS: dict[str, Effect] = {
    "rejected": "blamed",
    "inconclusive": "inconclusive",
    "withdrawn": "withdrawn",
}


def deliver(
    fleet: FleetSession,
    ledger: Ledger,
    scratch: Path,
    dry_run: bool,
    bundle: ReleaseBundle,
    is_canary: bool,
) -> Delivery:
    if dry_run:
        delivery = Delivery(DeviceResult.on(bundle.device, "planned", bundle.assessment.changes))
    else:
        delivery = _install(fleet, ledger, scratch, bundle, is_canary)
        fleet.context.reporter.about(bundle.device.host.name).note(delivery.result.status)
    if delivery.result.status not in ("planned", "updated"):
        return delivery
    size, estimated = bundle.bytes_to_send, bundle.unbuilt_bytes > 0
    return Delivery(replace(delivery.result, bytes=size, bytes_estimated=estimated))


def _install(
    fleet: FleetSession, ledger: Ledger, scratch: Path, bundle: ReleaseBundle, is_canary: bool
) -> Delivery:
    device, assessment = bundle.device, bundle.assessment
    step = StepJob(device, "install", fleet.context, is_canary=is_canary)
    try:
        change = bundle.change(fleet, ledger)
        with local_file_errors(scratch):
            outcome = step.run(change, bundle.inputs(scratch))
        result = outcome.result(device, "updated", assessment.changes)
        if outcome.status == "overtaken":
            return _after_another_operator(bundle, result, fleet.context)
        if outcome.status == "done":
            return Delivery(replace(result, release_id=bundle.release_id(ledger)))
        return Delivery(result, _EFFECTS.get(outcome.status))
    except OrchestrateError as error:
        if not step.started:
            return Delivery(
                DeviceResult.on(device, status_of_error(error), error.cause, error.remedy)
            )
        # The release may be why the device stopped answering.
        effect: Effect = "lost" if isinstance(error, Unreachable) else "blamed"
        return Delivery(DeviceResult.of_error(device.deployment, error), effect)


def _after_another_operator(
    bundle: ReleaseBundle, result: DeviceResult, context: Context
) -> Delivery:
    """If another operator installed the same release, use their result for this rollout."""
    device = read_again(bundle.device, context)
    snapshot, live = device.snapshot, device.snapshot.live
    is_whole = live and not (live.altered or snapshot.pending)
    if live and is_whole and live.id == bundle.id and live.is_same_as(bundle.assessment.release):
        return Delivery(DeviceResult.on(device, "current", result.reason))
    for hold in snapshot.own_holds:
        if hold.id == bundle.id and hold not in bundle.device.snapshot.own_holds:
            return Delivery(DeviceResult.on(device, "failed", f"the release {hold}"), "blamed")
    remedy = "Agree on what it should have, and run again."
    return Delivery(DeviceResult.on(device, "blocked", result.reason, remedy))
