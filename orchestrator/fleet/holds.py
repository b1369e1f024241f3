"""Whether a release is held: withdrawn by an operator, or suspected of harming a device."""

from collections.abc import Iterable, Iterator
from itertools import product

from orchestrator.errors import Blocked
from orchestrator.fleet.desired import DesiredEngine, DesiredRelease, source_of
from orchestrator.fleet.ledger import Ledger
from orchestrator.fleet.snapshot import LedgerEntry, Release, ReleasedEngine
from orchestrator.fleet.survey import Device, Survey
from orchestrator.store.engines import Entry, Store
from orchestrator.store.identity import changed_inputs, has_same_network
from orchestrator.store.manifest import Manifest

_REMEDY = "Change the model, or run `orchestrate fleet refresh --retry-held`."


def changes(
    engines: Iterable[DesiredEngine | ReleasedEngine], before: Release | None
) -> tuple[str, ...]:
    """What a release brings. If it is withdrawn, so is any later one that has all of this.

    That is its new networks, so that new class names do not bring a bad network back. With no
    new network, it is the changes themselves.
    """
    old = list(before.engines.values()) if before else []
    contents, networks = {e.content for e in old}, {e.network for e in old}
    # Records from before the ledger have only a source.
    sources = {e.source for e in old if not e.content}
    new = [
        e
        for e in engines
        if not (e.content and e.content in contents) and (e.source not in sources or e.export)
    ]
    marks = [
        f"network:{e.network}" if e.network else f"source:{e.source}"
        for e in new
        if not e.network or (e.network not in networks and e.source not in sources)
    ]
    return tuple(sorted(marks or [f"content:{e.content}" for e in new]))


def _marks(release: DesiredRelease) -> set[str]:
    kinds = ("network", "source", "content")
    return {f"{kind}:{getattr(engine, kind)}" for engine in release.engines for kind in kinds}


class Holds:
    def __init__(self, survey: Survey, ledger: Ledger, store: Store | None = None) -> None:
        self._ledger, self._store = ledger, store
        self._stored: list[Manifest] | None = None
        self._holds = {h.id: (h, d.host.name) for d in survey.known for h in d.snapshot.own_holds}
        self._answered = {found.host.name for found in survey.known}
        settled = [d for d in survey.known if not (d.snapshot.pending or ledger.live_withdrawal(d))]
        running = [found.snapshot.live for found in settled if found.snapshot.live]
        self._live_releases = {release.fleet_id for release in running}
        self._live_engines = {release.id for release in running}

    def obstacle(self, device: Device, release: DesiredRelease) -> Blocked | None:
        reasons = [f"it {entry}" for entry in self.entries_against(device, release)]
        reasons += self._failures(device, release)
        return Blocked(f"The release is held: {reasons[0]}.", _REMEDY) if reasons else None

    def entries_against(self, device: Device, release: DesiredRelease) -> Iterator[LedgerEntry]:
        """The ledger's entries that keep the release from being installed on the device."""
        runs_on_its_kind = release.engines_id in self._live_engines
        is_proven, marks = runs_on_its_kind or release.id in self._live_releases, _marks(release)
        for held in dict.fromkeys(entry.release for entry in self._ledger.decisions()):
            silences = () if runs_on_its_kind else self._silences(held)
            for entry in (*self._withdrawals(held, device), *silences):
                has_its_changes = any(new and marks >= set(new) for new in entry.brings)
                if held == release.id or (has_its_changes and not is_proven):
                    yield entry

    def _withdrawals(self, held: str, device: Device) -> list[LedgerEntry]:
        """A rollback of other devices only keeps the release from spreading to this one."""
        live = device.snapshot.live
        last = self._ledger.last_decision(held, device)
        if not (last or (live and live.fleet_id == held)):
            last = self._ledger.last_decision(held)
        return [last] if last and last.event == "withdrawn" else []

    def _silences(self, held: str) -> Iterator[LedgerEntry]:
        """A device that fell silent with a release holds it, until it answers again."""
        for entry in reversed(self._ledger.decisions(held)):
            if entry.event == "restored":
                return
            if entry.event == "lost" and entry.host not in self._answered:
                yield entry

    def _failures(self, device: Device, release: DesiredRelease) -> Iterator[str]:
        """A device's own holds always apply. Others' apply while the release is live nowhere."""
        holds = [(hold, device.host.name) for hold in reversed(device.snapshot.own_holds)]
        if release.engines_id not in self._live_engines:
            holds += [
                found for held, found in self._holds.items() if held not in self._live_engines
            ]
        aliases = list(self._aliases(release)) if any(not h.release for h, _ in holds) else []
        yield from (f"on {host} it {hold}" for hold, host in holds if hold.covers(release, aliases))

    def _aliases(self, release: DesiredRelease) -> Iterator[str]:
        """The keys and sources of stored builds from other exports of the same ONNX networks.

        A hold from before the ledger names only those.
        """
        if not self._store:
            return
        if self._stored is None:
            self._stored = [e.manifest for e in self._store.entries() if isinstance(e, Entry)]
        for engine, manifest in product(release.engines, self._stored):
            options, digests = engine.model_set.options, self._store.digests
            if has_same_network(manifest, engine.model, options, digests) and not changed_inputs(
                manifest.identity, engine.identity
            ):
                yield from (manifest.key, source_of(manifest.identity))
