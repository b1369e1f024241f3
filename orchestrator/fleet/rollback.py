"""`fleet rollback`: withdraw a release, and take the devices that run it back, with no transfer."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.building.context import Context
from orchestrator.errors import Blocked, InputError, OrchestrateError
from orchestrator.events import Listener, Prompter
from orchestrator.fleet.desired import Deployment
from orchestrator.fleet.ledger import Ledger
from orchestrator.fleet.releases import find_release, summarise
from orchestrator.fleet.results import DeviceResult, FleetResult
from orchestrator.fleet.snapshot import Release, short
from orchestrator.fleet.steps import ReleaseChange, StepJob, load_checks, recover
from orchestrator.fleet.survey import (
    Device,
    FleetSession,
    Survey,
    UnavailableDevice,
    map_fleet,
    open_fleet,
    read_again,
)
from orchestrator.fleet.withdrawal import (
    Withdrawal,
    last_attempted,
    later_than,
    newest_live,
    withdraw,
)

_REBUILD = "Put the old model back, and refresh to build it anew."


def rollback(
    limit: str | Sequence[str] = (),
    *,
    to: str | None = None,
    path: str | None = None,
    dry_run: bool = False,
    further: bool = False,
    parallel: int | None = None,
    config: str | Path | None = None,
    listener: Listener | None = None,
    prompter: Prompter | None = None,
) -> FleetResult:
    """Withdraw the last release that was attempted, or all that came after `to`.

    No model file or stored engine is needed.
    """
    if to is not None and further:
        raise InputError("--to and --further both say how far to go back.", "Give one of them.")
    with open_fleet(limit, config, listener, prompter, path, parallel=parallel) as fleet:
        context, before = fleet.context, fleet.survey(fleet.other_project)
        plan = _Rollback(before, fleet, dry_run)
        if to is None:
            plan.withdraw_last(further)
        else:
            plan.withdraw_after(to)
        # First the record, which stops a rollout that is under way from going further.
        survey = before if dry_run else recover(plan.ledger.share(before), context)
        results = map_fleet(plan.move, survey.selected, lambda f: f.deployment.host, context)
        withdrawn = [s for s in summarise(before, plan.ledger) if (s.path, s.id) in plan.withdrawn]
        return FleetResult.of(plan.with_hint(results), withdrawn)


class _Rollback:
    def __init__(self, survey: Survey, fleet: FleetSession, dry_run: bool) -> None:
        self.ledger, self._survey = Ledger(survey, fleet), survey
        self._fleet, self._context, self._dry_run = fleet, fleet.context, dry_run
        self._own = [f for f in survey.selected if not (isinstance(f, Device) and f.conflict)]
        self._folders_before = {d.deployment: d.snapshot.current for d in survey.devices}
        self.withdrawn: set[Withdrawal] = set()
        self._stranded: set[Withdrawal] = set()
        self._destinations: dict[Deployment, str] = {}

    def withdraw_last(self, further: bool) -> None:
        chosen = (newest_live if further else last_attempted)(self._own, self.ledger)
        # A fleet's only release stays as it is, or no new device could be given it.
        self._stranded = {
            (path, release)
            for path, release in chosen
            if all(self._has_only(release, f) for f in self._own if f.deployment.path == path)
        }
        self.withdrawn = chosen - self._stranded
        withdraw(self.withdrawn, self._own, self.ledger, self._fleet)

    def _has_only(self, release: str, found: Device | UnavailableDevice) -> bool:
        if isinstance(found, UnavailableDevice) or found.snapshot.pending:
            return False
        return found.running[1] == release and not self.ledger.destination(found)

    def withdraw_after(self, name: str) -> None:
        found = [r for r in find_release(name, summarise(self._survey, self.ledger)) if r.kept_on]
        if not found:
            raise Blocked(f"No device that answered still keeps release {name}.", _REBUILD)
        for release in found:
            on_path = [f for f in self._own if f.deployment.path == release.path]
            keepers = [f.deployment for f in on_path if f.deployment.host.name in release.kept_on]
            kinds = {frozenset(deployment.models) for deployment in keepers}
            devices = [f for f in on_path if frozenset(f.deployment.models) in kinds]
            later = later_than(release.id, devices, self.ledger)
            withdraw(later, devices, self.ledger, self._fleet)
            if any(self.ledger.withdrawal(release.id, found) for found in devices):
                self.ledger.add("restored", release.id, devices)
            self.withdrawn |= later
            self._destinations |= {found.deployment: release.id for found in devices}

    def move(self, found: Device | UnavailableDevice) -> DeviceResult:
        if isinstance(found, UnavailableDevice):
            return DeviceResult.of_error(found.deployment, found.error)
        if found.conflict:
            return DeviceResult.on(found, "blocked", found.conflict.cause)
        live, wanted = found.snapshot.live, self._destinations.get(found.deployment)
        must_leave = self.ledger.live_withdrawal(found) or found.running in self._stranded
        if wanted and wanted != found.running[1]:
            if kept := found.snapshot.kept(wanted):
                return switch_back(found, kept, self._context, self._dry_run)
            attempts = self.ledger.attempts(wanted)
            if must_leave or not attempts or any(self.ledger.applies(e, found) for e in attempts):
                return self._without(wanted, found)
        if must_leave:
            return switch_back(found, self.ledger.destination(found), self._context, self._dry_run)
        if found.snapshot.current and not live:
            remedy = "Name the release to go to, with --to."
            return DeviceResult.on(found, "blocked", "its release.json is damaged", remedy)
        if found.snapshot.current != self._folders_before[found.deployment]:
            return DeviceResult.on(found, "rolled_back", "its switch had been cut short")
        return DeviceResult.on(found, "skipped", "it runs no withdrawn release")

    def _without(self, wanted: str, device: Device) -> DeviceResult:
        """A device that lacks the release to go to. It still leaves one that is withdrawn."""
        ids = dict.fromkeys(short(each.fleet_id) for each in device.snapshot.releases.values())
        cause = f"it keeps {', '.join(ids) or 'nothing'}, but not {short(wanted)}"
        remedy = "Name one that it keeps, with --to and --limit, or refresh it with the old model."
        if not self.ledger.live_withdrawal(device):
            return DeviceResult.on(device, "blocked", cause, remedy)
        result = switch_back(device, self.ledger.destination(device), self._context, self._dry_run)
        return replace(result, reason=f"{result.reason}; {cause}", remedy=result.remedy or remedy)

    def with_hint(self, results: list[DeviceResult]) -> tuple[DeviceResult, ...]:
        """If nothing moved, say how to go back further."""
        if self._destinations or any(r.status not in ("skipped", "unreachable") for r in results):
            return tuple(results)
        hint = "--further also withdraws the release that it runs."
        return tuple(replace(r, remedy=hint) if r.status == "skipped" else r for r in results)


def take_back(
    survey: Survey, ledger: Ledger, context: Context, dry_run: bool
) -> tuple[Survey, dict[Deployment, DeviceResult]]:
    """For a refresh: take the devices that missed a rollback back, and read them again."""

    def move(device: Device) -> tuple[Device | UnavailableDevice, DeviceResult]:
        result = switch_back(device, ledger.destination(device), context, dry_run)
        try:
            return device if dry_run else read_again(device, context), result
        except OrchestrateError as error:
            return UnavailableDevice(device.deployment, error), result

    behind = [device for device in survey.own_devices if ledger.is_to_be_taken_back(device)]
    moved = map_fleet(move, behind, lambda device: device.host, context)
    return survey.updated(f for f, _ in moved), {f.deployment: result for f, result in moved}


def switch_back(
    device: Device, release: Release | None, context: Context, dry_run: bool
) -> DeviceResult:
    if not release:
        cause = f"{device.host.name} has no previous release in {device.deployment.path}."
        return DeviceResult.on(device, "blocked", cause, _REBUILD)
    detail = f"from release {device.snapshot.current} to {release.name}"
    if dry_run:
        return DeviceResult.on(device, "planned", detail)
    try:
        largest = max((file.size for file in release.files.values()), default=0)
        checks = load_checks(device, release.engines, largest, context)
        change = ReleaseChange(detail, [release.id], checks, to=release.name)
        outcome = StepJob(device, "rollback", context).run(change)
    except OrchestrateError as error:
        return DeviceResult.of_error(device.deployment, error)
    result = outcome.result(device, "rolled_back", detail)
    if outcome.status == "overtaken":
        return replace(result, remedy="Run the same command again.")
    return (
        replace(result, remedy=result.remedy or _REBUILD) if result.status == "blocked" else result
    )
