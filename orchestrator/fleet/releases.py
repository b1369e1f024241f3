"""`fleet releases`: each release that the devices keep or remember, and where it runs."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator.errors import InputError, suggest
from orchestrator.events import Listener, Prompter
from orchestrator.fleet.ledger import Ledger
from orchestrator.fleet.results import DeviceResult, FleetReleases, ReleaseSummary
from orchestrator.fleet.snapshot import Release, short
from orchestrator.fleet.survey import Device, Survey, UnavailableDevice, open_fleet

MIN_ID_CHARACTERS = 4


def releases(
    limit: str | Sequence[str] = (),
    *,
    path: str | None = None,
    parallel: int | None = None,
    config: str | Path | None = None,
    listener: Listener | None = None,
    prompter: Prompter | None = None,
) -> FleetReleases:
    """List the releases, newest first. This changes no device, and needs no model file."""
    with open_fleet(limit, config, listener, prompter, path, parallel=parallel) as fleet:
        survey = fleet.survey(fleet.other_project)
        errors = [
            DeviceResult.of_error(found.deployment, error)
            for found in survey.selected
            if (error := found.error if isinstance(found, UnavailableDevice) else found.conflict)
        ]
        return FleetReleases(summarise(survey, Ledger(survey, fleet)), tuple(errors))


def summarise(survey: Survey, ledger: Ledger) -> tuple[ReleaseSummary, ...]:
    by_path: dict[str, list[Device]] = {}
    for device in survey.own_devices:
        by_path.setdefault(device.deployment.path, []).append(device)
    summaries = []
    for path, devices in by_path.items():
        records: dict[str, Release | None] = {
            entry.release: None for entry in ledger.attempts() if entry.path == path
        }
        for device in devices:
            records |= {release.fleet_id: release for release in device.snapshot.releases.values()}
        summaries += [_summary(*found, path, devices, ledger) for found in records.items()]
    return tuple(sorted(summaries, key=lambda summary: summary.created, reverse=True))


def find_release(name: str, known: Sequence[ReleaseSummary]) -> list[ReleaseSummary]:
    """What a label or the start of an id stands for. One label may name a release on each path."""
    found = [each for each in known if name in each.labels] or [
        each for each in known if len(name) >= MIN_ID_CHARACTERS and each.id.startswith(name)
    ]
    if not found:
        names = [name for each in known for name in (short(each.id), *each.labels)]
        hint = suggest(name, set(names)) if names else "See `orchestrate fleet releases`."
        raise InputError(f"No device that answered knows a release {name!r}.", hint)
    places = [(each.path, host) for each in found for host in each.kept_on]
    if len(set(places)) < len(places):
        ids = ", ".join(dict.fromkeys(short(each.id) for each in found))
        raise InputError(f"{name!r} names several releases: {ids}.", "Give the id of one.")
    return found


def _summary(
    release: str, record: Release | None, path: str, devices: list[Device], ledger: Ledger
) -> ReleaseSummary:
    provenance = ledger.provenance(release, record)
    assert provenance
    running = [d for d in devices if d.snapshot.live and d.snapshot.live.fleet_id == release]
    labels = [
        record.label if record else None,
        *(entry.label for entry in ledger.attempts(release)),
    ]
    return ReleaseSummary(
        id=release,
        path=path,
        label=provenance.label,
        labels=tuple(dict.fromkeys(filter(None, labels))),
        author=provenance.author,
        commit=provenance.commit,
        created=provenance.at,
        withdrawn=any(ledger.withdrawal(release, device) for device in devices),
        held=any(hold.release == release for d in devices for hold in d.snapshot.own_holds)
        or [entry.event for entry in ledger.decisions(release)[-1:]] == ["lost"],
        devices=tuple(device.host.name for device in running),
        kept_on=tuple(device.host.name for device in devices if device.snapshot.kept(release)),
    )
