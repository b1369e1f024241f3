"""Which releases a rollback withdraws."""

from collections.abc import Sequence

from orchestrator.fleet.holds import changes
from orchestrator.fleet.ledger import BEFORE_THE_LEDGER, Ledger, Located
from orchestrator.fleet.snapshot import Release, Snapshot
from orchestrator.fleet.survey import Device

Withdrawal = tuple[str, str]
"""A path, and the id of a release."""


def last_attempted(selected: Sequence[Located], ledger: Ledger) -> set[Withdrawal]:
    """The releases of the last rollout that was meant for any of the devices."""
    attempts = [
        (entry.rollout, (found.deployment.path, entry.release))
        for entry in ledger.attempts()
        for found in selected
        if entry.rollout != BEFORE_THE_LEDGER and ledger.applies(entry, found)
    ]
    if attempts:
        return {withdrawal for rollout, withdrawal in attempts if rollout == attempts[-1][0]}
    devices = _last_changed(_answered(selected))
    return _newest(devices) - {_live(device) for device in devices if _went_back(device.snapshot)}


def newest_live(selected: Sequence[Located], ledger: Ledger) -> set[Withdrawal]:
    """For `--further`: of the releases that run and are not withdrawn, the last to arrive."""
    devices = [device for device in _answered(selected) if not ledger.live_withdrawal(device)]
    live = {_live(device) for device in devices}
    attempts = [
        (entry.rollout, (path, release))
        for entry in ledger.attempts()
        for path, release in live
        if (entry.path, entry.release) == (path, release) and entry.rollout != BEFORE_THE_LEDGER
    ]
    if attempts:
        return {withdrawal for rollout, withdrawal in attempts if rollout == attempts[-1][0]}
    return _newest(_last_changed(devices))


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


def withdraw(withdrawals: set[Withdrawal], selected: Sequence[Located], ledger: Ledger) -> None:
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
        ledger.add("withdrawn", release, devices, brings=tuple(sorted(brings)))


def _answered(selected: Sequence[Located]) -> list[Device]:
    return [found for found in selected if isinstance(found, Device) and found.snapshot.live]


def _live(device: Device) -> Withdrawal:
    assert device.snapshot.live
    return device.deployment.path, device.snapshot.live.fleet_id


# Where the ledger has no rollout, the devices' own records are all that there is to go by.


def _last_changed(devices: Sequence[Device]) -> list[Device]:
    """The devices on those paths that were the last to change on some host."""

    def changed(device: Device) -> float:
        events = [entry for entry in device.snapshot.history if entry.event != "stopped"]
        return events[-1].at.timestamp() if events else 0

    by_host = {device.host.name: device for device in sorted(devices, key=changed)}
    newest = list(by_host.values())
    passed_over = {d.deployment.path for d in devices if changed(d) < changed(by_host[d.host.name])}
    paths = {d.deployment.path for d in devices} - passed_over
    return [device for device in devices if device.deployment.path in paths] or newest


def _newest(devices: Sequence[Device]) -> set[Withdrawal]:
    """The live releases that no device has moved on from."""
    left: list[tuple[Device, Release]] = [(d, r) for d in devices for r in d.snapshot.earlier()]
    superseded = {(d.deployment.path, r.fleet_id) for d, r in left if r.fleet_id != _live(d)[1]}
    return {_live(device) for device in devices} - superseded


def _went_back(snapshot: Snapshot) -> bool:
    """Whether the last change was undone or refused, so that the live release is not at fault."""
    events = [entry for entry in snapshot.history if entry.event != "stopped"]
    if not (events and snapshot.current):
        return False
    last = events[-1]
    was_update = last.release is None or last.release > snapshot.current
    return last.event == "rolled back" or (last.event != "installed" and was_update)
