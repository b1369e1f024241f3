"""What a refresh adds to the ledger, before it switches any device.

A rollback then knows what was attempted, even if the canary never answers again.
"""

from collections.abc import Sequence
from datetime import datetime

from orchestrator.fleet.desired import DesiredState
from orchestrator.fleet.drift import Assessment
from orchestrator.fleet.holds import Holds, changes
from orchestrator.fleet.ledger import BEFORE_THE_LEDGER, Ledger, Located
from orchestrator.fleet.project import Project
from orchestrator.fleet.survey import Survey, UnavailableDevice


def record_attempts(
    assessments: Sequence[Assessment],
    survey: Survey,
    state: DesiredState,
    ledger: Ledger,
    label: str | None,
    project: Project,
) -> None:
    started = ledger.next_time()
    for (path, release), group in _by_release(assessments).items():
        behind = [each for each in group if not each.is_current]
        earlier = ledger.attempts(release)
        is_new_label = label and not (earlier and earlier[-1].label == label)
        if not (behind or is_new_label):
            continue
        rollout = _earlier_rollout(release, behind or group, survey, ledger) or started
        devices: list[Located] = [each.device for each in behind or group]
        devices += [
            found
            for found in survey.selected
            if isinstance(found, UnavailableDevice)
            and (found.deployment.path, state.release_id(found.deployment)) == (path, release)
        ]
        known = [entry for entry in earlier if entry.rollout == rollout]
        if is_new_label or not all(any(ledger.applies(e, d) for e in known) for d in devices):
            brings = {changes(each.desired, each.device.snapshot.live) for each in behind}
            ledger.add(
                "attempted",
                release,
                devices,
                rollout=rollout,
                label=label,
                commit=project.commit,
                brings=() if rollout != started else tuple(sorted(filter(None, brings))),
            )


def _by_release(assessments: Sequence[Assessment]) -> dict[tuple[str, str], list[Assessment]]:
    """By path and id. Where no device needs a release, its label is for the ids that they run."""
    usable = [each for each in assessments if not (each.obstacle or each.device.conflict)]
    needed = {(a.device.deployment.path, a.release.id) for a in usable if not a.is_current}
    groups: dict[tuple[str, str], list[Assessment]] = {}
    for each in usable:
        wanted = each.device.deployment.path, each.release.id
        groups.setdefault(wanted if wanted in needed else each.device.running, []).append(each)
    return groups


def _earlier_rollout(
    release: str, group: list[Assessment], survey: Survey, ledger: Ledger
) -> datetime | None:
    """The rollout that this only continues, if it catches devices up or is run a second time."""
    first = group[0]
    path = first.device.deployment.path
    on_path = [entry for entry in ledger.attempts() if entry.path in first.device.paths]
    own = [entry for entry in on_path if entry.release == release]
    last = [entry for entry in on_path if any(ledger.applies(entry, a.device) for a in group)]
    if own and last and own[-1].rollout == last[-1].rollout:
        return own[-1].rollout
    running = [
        live
        for found in survey.known
        if found.deployment.path == path and (live := found.snapshot.live)
    ]
    if own and any(live.fleet_id == release for live in running):
        return own[-1].rollout
    if all(any(live.is_same_as(each.release) for live in running) for each in group):
        return BEFORE_THE_LEDGER
    return None


def restore(assessments: Sequence[Assessment], survey: Survey, ledger: Ledger) -> None:
    """For `--retry-held`: end each entry that keeps a device from its release."""
    holds = Holds(survey, ledger)
    held = {
        (each.device.deployment.path, entry.release)
        for each in assessments
        if not each.device.conflict
        for entry in holds.entries_against(each.device, each.release)
    }
    for path, release in sorted(held):
        ledger.add("restored", release, (f for f in survey.selected if f.deployment.path == path))
