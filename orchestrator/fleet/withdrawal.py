"""Which releases a rollback withdraws."""

from collections.abc import Sequence

from orchestrator.errors import OrchestrateError
from orchestrator.fleet.holds import changes
from orchestrator.fleet.ledger import BEFORE_THE_LEDGER, Ledger, Located
from orchestrator.fleet.snapshot import HistoryEntry, LedgerEntry, Snapshot
from orchestrator.fleet.survey import Device, FleetSession
from orchestrator.platforms.environment import runtime_fingerprint

ONE_ROLLOUT_SECONDS = 6 * 3600
"""Without a ledger, devices that changed within this time count as one rollout."""

Withdrawal = tuple[str, str]
"""A path, and the id of a release."""


def last_attempted(selected: Sequence[Located], ledger: Ledger) -> set[Withdrawal]:
    """The releases of the last rollout that was meant for any of the devices."""
    attempts = [
        (entry, found)
        for entry in ledger.attempts()
        for found in selected
        if ledger.applies(entry, found)
    ]
    devices = _answered(selected)
    spared = {device.running for device in devices if _went_back(device.snapshot)}
    return _last_rollout(attempts) or _newest(devices) - spared


def newest_live(selected: Sequence[Located], ledger: Ledger) -> set[Withdrawal]:
    """For `--further`: of the releases that run and are not withdrawn, the last to arrive."""
    devices = [device for device in _answered(selected) if not ledger.live_withdrawal(device)]
    attempts = [
        (entry, device)
        for entry in ledger.attempts()
        for device in devices
        if entry.path in device.paths and entry.release == device.running[1]
    ]
    return _last_rollout(attempts) or _newest(devices)


def later_than(release: str, selected: Sequence[Located], ledger: Ledger) -> set[Withdrawal]:
    """For `--to`: all that came after the release, also on a device that is off."""
    since = next((e.rollout for e in reversed(ledger.attempts(release))), None) or BEFORE_THE_LEDGER
    later = {
        (found.deployment.path, entry.release)
        for entry in ledger.attempts()
        for found in selected
        if entry.rollout and entry.rollout > since and ledger.applies(entry, found)
    }
    for device in _answered(selected):
        if (kept := device.snapshot.kept(release)) and device.snapshot.live:
            chain = (device.snapshot.live, *device.snapshot.earlier())
            later |= {(device.deployment.path, r.fleet_id) for r in chain if r.name > kept.name}
    return {(path, other) for path, other in later if other != release}


def withdraw(
    withdrawals: set[Withdrawal], selected: Sequence[Located], ledger: Ledger, fleet: FleetSession
) -> None:
    """Add to the ledger those that it does not have yet."""
    for path, release in sorted(withdrawals):
        devices = [found for found in selected if found.deployment.path == path]
        if all(ledger.withdrawal(release, found) for found in devices):
            continue
        brings = {new for entry in ledger.attempts(release) for new in entry.brings} or {
            changes(kept.engines.values(), device.snapshot.releases.get(kept.previous or ""))
            for device in _answered(devices)
            if (kept := device.snapshot.kept(release))
        }
        if any(mark.startswith("source:") for new in brings for mark in new):
            contents = _declared_contents(_answered(devices), fleet)
            brings |= {tuple(contents.get(mark, mark) for mark in new) for new in brings}
        ledger.add("withdrawn", release, devices, brings=tuple(sorted(brings)))


def _declared_contents(devices: Sequence[Device], fleet: FleetSession) -> dict[str, str]:
    """An old record has only a source, which a new date stamp changes. The model has more."""
    try:
        state = fleet.desired_state()
        return {
            f"source:{engine.source}": f"content:{engine.content}"
            for device in devices
            for engine in state.engines(device.deployment, runtime_fingerprint(device.target))
        }
    except (OrchestrateError, OSError):  # A rollback does not depend on the model's files.
        return {}


def _answered(selected: Sequence[Located]) -> list[Device]:
    return [found for found in selected if isinstance(found, Device) and found.snapshot.live]


def _last_rollout(attempts: Sequence[tuple[LedgerEntry, Located]]) -> set[Withdrawal]:
    return {
        (found.deployment.path, entry.release)
        for entry, found in attempts
        if entry.rollout == attempts[-1][0].rollout != BEFORE_THE_LEDGER
    }


# Where the ledger has no rollout, the devices' own records are all that there is to go by.


def _newest(devices: Sequence[Device]) -> set[Withdrawal]:
    """The live releases that no device has moved on from, and that were the last to change."""
    last_on_host = {d.host.name: _changed(d) for d in sorted(devices, key=_changed)}
    older_paths = {d.deployment.path for d in devices if _changed(d) < last_on_host[d.host.name]}
    devices = [d for d in devices if d.deployment.path not in older_paths] or devices
    superseded = {
        (device.deployment.path, release.fleet_id)
        for device in devices
        for release in device.snapshot.earlier()
        if release.fleet_id != device.running[1]
    }
    newest = [device for device in devices if device.running not in superseded]
    since = max(map(_changed, newest), default=0) - ONE_ROLLOUT_SECONDS
    return {device.running for device in newest if _changed(device) >= since}


def _last_change(snapshot: Snapshot) -> HistoryEntry | None:
    return next((entry for entry in reversed(snapshot.history) if entry.event != "stopped"), None)


def _changed(device: Device) -> float:
    last = _last_change(device.snapshot)
    return last.at.timestamp() if last else 0


def _went_back(snapshot: Snapshot) -> bool:
    """Whether the last change was undone or refused, so that the live release is not at fault."""
    if not ((last := _last_change(snapshot)) and snapshot.current):
        return False
    was_update = last.release is None or last.release > snapshot.current
    return last.event == "rolled back" or (last.event != "installed" and was_update)
