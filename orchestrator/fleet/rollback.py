"""`fleet rollback`: every device returns to its previous release, at once and with no transfer."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.building.context import Context
from orchestrator.errors import Blocked, OrchestrateError
from orchestrator.events import Listener, Prompter
from orchestrator.fleet.results import DeviceResult, FleetResult
from orchestrator.fleet.snapshot import Snapshot
from orchestrator.fleet.steps import ReleaseChange, StepJob, load_checks, recover
from orchestrator.fleet.survey import Device, UnavailableDevice, map_fleet, open_fleet


def rollback(
    limit: str | Sequence[str] = (),
    *,
    dry_run: bool = False,
    further: bool = False,
    parallel: int | None = None,
    config: str | Path | None = None,
    listener: Listener | None = None,
    prompter: Prompter | None = None,
) -> FleetResult:
    """Return each device to its previous release. No model file or stored engine is needed."""
    with open_fleet(limit, config, listener, prompter, parallel=parallel) as fleet:
        context, survey = fleet.context, fleet.survey(builders=False)
        survey = survey if dry_run else recover(survey, context)
        # The releases that devices will be rolled back to, or already were.
        destinations = {
            release.id
            for snapshot in (device.snapshot for device in survey.devices)
            if (release := snapshot.live if _was_rolled_back(snapshot) else snapshot.previous)
        }

        def roll_back(found: Device | UnavailableDevice) -> DeviceResult:
            if isinstance(found, UnavailableDevice):
                return DeviceResult.of_error(found.deployment, found.error)
            if not further and (reason := _skip_reason(found.snapshot, destinations)):
                remedy = "--further takes it back one more."
                details = {"reason": reason, "remedy": remedy, "release": found.snapshot.current}
                return DeviceResult.of(found.deployment, "skipped", **details)
            try:
                return _switch_back(found, context, dry_run)
            except OrchestrateError as error:
                return DeviceResult.of_error(found.deployment, error)

        results = map_fleet(roll_back, survey.selected, lambda f: f.deployment.host, context)
        return FleetResult(tuple(results))


def _was_rolled_back(snapshot: Snapshot) -> bool:
    """Whether the last change was undone, by an operator or by a failed health check."""
    changes = [
        entry for entry in snapshot.history if entry.event in ("installed", "rolled back", "failed")
    ]
    if not changes or not snapshot.live:
        return False
    last = changes[-1]
    was_update = (last.release or "") > snapshot.live.name
    return last.event == "rolled back" or (last.event == "failed" and was_update)


def _skip_reason(snapshot: Snapshot, destinations: set[str]) -> str | None:
    """Keep a rerun, or the rollback of a halted rollout, from taking a device back too far."""
    if _was_rolled_back(snapshot):
        return "it has gone back already"
    if snapshot.live and snapshot.live.id in destinations:
        return "it has the release that the others go back to"
    return None


def _switch_back(device: Device, context: Context, dry_run: bool) -> DeviceResult:
    deployment, snapshot = device.deployment, device.snapshot
    if not (previous := snapshot.previous):
        error = Blocked(f"{device.host.name} has no previous release in {deployment.path}.")
        return DeviceResult.of_error(deployment, error, snapshot.current)
    detail = f"from release {snapshot.current} to {previous.name}"
    if dry_run:
        return DeviceResult.of(deployment, "planned", reason=detail, release=snapshot.current)
    largest = max((file.size for file in previous.files.values()), default=0)
    checks = load_checks(device, previous.engines, largest, context)
    change = ReleaseChange(detail, [previous.id], checks, to=previous.name)
    outcome = StepJob(device, "rollback", context).run(change)
    result = outcome.result(deployment, "rolled_back", detail)
    if result.status == "blocked" and not result.remedy:
        return replace(result, remedy="Put the old model back, and refresh to build it anew.")
    return result
