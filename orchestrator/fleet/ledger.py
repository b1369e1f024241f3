"""The fleet's ledger: which releases were attempted, withdrawn and restored.

Every device keeps a copy. Entries are only ever added, so the copies merge by union, and one
device that answers is enough to know of a withdrawal.
"""

import secrets
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Any

from orchestrator.errors import OrchestrateError
from orchestrator.fleet.desired import Deployment
from orchestrator.fleet.project import operator
from orchestrator.fleet.snapshot import LedgerEntry, LedgerEvent, ObservedDeployment, Release
from orchestrator.fleet.survey import Device, FleetSession, Survey, UnavailableDevice, map_fleet

MAX_ROLLOUTS = 20
MAX_DECISIONS = 100
MAX_REPEATS = 100
"""Of the entries that only label a release again, or catch a device up."""
BEFORE_THE_LEDGER = datetime.fromtimestamp(0, timezone.utc)
"""The `rollout` of a release that was already live when the ledger first heard of it."""

Located = ObservedDeployment | UnavailableDevice


@dataclass(frozen=True)
class Provenance:
    label: str | None
    author: str
    commit: str | None
    at: datetime


class Ledger:
    def __init__(self, survey: Survey, fleet: FleetSession) -> None:
        self._fleet, self._config = fleet, fleet.context.config
        # A deployment that is being taken over has another project's ledger.
        own = [found for found in survey.known if not fleet.other_project(found)]
        merged = {entry.id: entry for found in own for entry in found.snapshot.ledger}
        self.entries = sorted(merged.values(), key=lambda entry: (entry.at, entry.id))
        """Oldest first."""
        self.seen = {entry.id for found in survey.known for entry in found.snapshot.ledger}
        """The entries that were read or added. Any other is a second operator's, and newer."""

    def next_time(self) -> datetime:
        """Now, but after every entry: operators' clocks differ, and a board may have none."""
        now = datetime.now(timezone.utc)
        return max(now, self.entries[-1].at + timedelta(microseconds=1)) if self.entries else now

    def add(
        self, event: LedgerEvent, release: str, devices: Iterable[Located], **details: Any
    ) -> None:
        """Add an entry that applies to `devices`, or one for each path that they have."""
        hosts: dict[str, set[str]] = {}
        for found in devices:
            hosts.setdefault(found.deployment.path, set()).add(found.deployment.host.name)
        for path, names in hosts.items():
            entry = LedgerEntry(
                id=secrets.token_hex(8),
                event=event,
                release=release,
                path=path,
                hosts=self._shortest_list(names, path),
                at=self.next_time(),
                by=operator(),
                **details,
            )
            self.entries.append(entry)
            self.seen.add(entry.id)

    def applies(self, entry: LedgerEntry, found: Located) -> bool:
        name = found.deployment.host.name
        names = {name, *self._config.groups_by_host[name]}
        return entry.path in found.paths and not (entry.hosts and names.isdisjoint(entry.hosts))

    def attempts(self, release: str | None = None) -> list[LedgerEntry]:
        """In the order of their rollouts."""
        found = [e for e in self.entries if e.event == "attempted" and release in (None, e.release)]
        return sorted(found, key=lambda entry: entry.rollout or BEFORE_THE_LEDGER)

    def decisions(self, release: str | None = None) -> list[LedgerEntry]:
        return [e for e in self.entries if e.event != "attempted" and release in (None, e.release)]

    def last_decision(self, release: str, found: Located | None = None) -> LedgerEntry | None:
        """The latest withdrawal or restoration of a release, for one device or for any."""
        decisions = (e for e in reversed(self.decisions(release)) if e.event != "lost")
        return next((e for e in decisions if not found or self.applies(e, found)), None)

    def withdrawal(self, release: str, found: Located) -> LedgerEntry | None:
        last = self.last_decision(release, found)
        return last if last and last.event == "withdrawn" else None

    def live_withdrawal(self, device: ObservedDeployment) -> LedgerEntry | None:
        live = device.snapshot.live
        return self.withdrawal(live.fleet_id, device) if live else None

    def destination(self, device: ObservedDeployment) -> Release | None:
        """Where a rollback takes the device: the last release before this that is not withdrawn."""
        earlier = device.snapshot.earlier()
        return next((r for r in earlier if not self.withdrawal(r.fleet_id, device)), None)

    def is_to_be_taken_back(self, device: ObservedDeployment) -> bool:
        """Whether a refresh does so. Only a person may try a release that has failed there."""
        earlier = self.live_withdrawal(device) and self.destination(device)
        return bool(earlier and all(hold.id != earlier.id for hold in device.snapshot.own_holds))

    def provenance(self, release: str, record: Release | None = None) -> Provenance | None:
        """From the release's last rollout, else from a device's `record` of it."""
        attempts = self.attempts(release)
        label = next((entry.label for entry in reversed(attempts) if entry.label), None)
        if attempts and not (record and attempts[-1].rollout == BEFORE_THE_LEDGER):
            first = next(entry for entry in attempts if entry.rollout == attempts[-1].rollout)
            return Provenance(label, first.by, first.commit, first.at)
        if not record:
            return None
        author = record.author or record.by
        return Provenance(label or record.label, author, record.commit, record.created)

    def share(self, survey: Survey, claims: Collection[Deployment] = ()) -> Survey:
        """Bring each device's copy up to date. Those that were written to are read again.

        `claims` are deployments whose owner is to be recorded as well.
        """
        kept = {entry.id: entry for entry in self._recent()}

        def lacks(found: ObservedDeployment) -> list[LedgerEntry]:
            has = {entry.id for entry in found.snapshot.ledger}
            return [entry for entry in kept.values() if entry.id not in has]

        def send(found: ObservedDeployment) -> ObservedDeployment:
            add = [entry.model_dump(mode="json", exclude_defaults=True) for entry in lacks(found)]
            drop = [e.id for e in found.snapshot.ledger if e.id in self.seen and e.id not in kept]
            try:
                return self._fleet.add_to_ledger(found, add, drop, claim=found.deployment in claims)
            except OrchestrateError as error:
                if isinstance(found, Device):
                    reporter = self._fleet.context.reporter.about(found.host.name)
                    reporter.warn(f"Its ledger was not updated: {error.cause}")
                return found

        behind = [
            found for found in _recipients(survey) if lacks(found) or found.deployment in claims
        ]
        return survey.updated(map_fleet(send, behind, lambda f: f.host, self._fleet.context))

    def _recent(self) -> list[LedgerEntry]:
        attempts = self.attempts()
        rollouts = list(dict.fromkeys(entry.rollout for entry in attempts))[-MAX_ROLLOUTS:]
        repeats = [e for e in self.entries if e.event == "attempted" and not e.brings]
        old = {entry.id for entry in repeats[:-MAX_REPEATS]}
        recent = [e for e in attempts if e.rollout in rollouts and e.id not in old]
        return recent + self.decisions()[-MAX_DECISIONS:]

    def _shortest_list(self, names: set[str], path: str) -> tuple[str, ...]:
        """The hosts as groups where they can be, since every device stores the list."""
        if all(d.host.name in names for d in self._fleet.deployments if d.path == path):
            return ()
        words, left = [], set(names)
        for group, members in sorted(self._config.groups.items(), key=lambda g: -len(g[1])):
            if len(members) > 1 and left.issuperset(members):
                words.append(group)
                left -= set(members)
        return (*words, *sorted(left))


def _recipients(survey: Survey) -> Iterator[ObservedDeployment]:
    """No folder is made on a host that the command leaves out, nor written among a user's files."""
    selected = {device.deployment for device in survey.devices}
    for found in survey.known:
        snapshot = found.snapshot
        is_in_use = snapshot.releases or snapshot.ledger
        is_wanted = is_in_use or (found.deployment in selected and not snapshot.foreign)
        if is_wanted and snapshot.writable and "ledger.json" not in snapshot.foreign:
            yield found
