"""The order of a rollout: a canary for each release, then waves, until too many have failed."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from orchestrator.building.context import Context
from orchestrator.fleet.bundle import ReleaseBundle
from orchestrator.fleet.desired import Deployment
from orchestrator.fleet.results import DeviceResult
from orchestrator.fleet.survey import map_fleet

MAX_INCONCLUSIVE_CANARIES = 3
"""Each was restarted twice, and so many alike point to a wrong `restart` or `health`."""

Effect = Literal["blamed", "lost", "inconclusive", "withdrawn"]

_SUCCESSES = ("updated", "current", "planned")
_BAD_EVENTS = ("refused", "failed", "abandoned")


@dataclass(frozen=True)
class Delivery:
    result: DeviceResult
    effect: Effect | None = None
    """`None` if it says nothing about the next device, as with a full disk or an offline host.

    `blamed`: the release failed. `lost`: the device fell silent with it. `inconclusive`: it
    failed, and so did the old one. `withdrawn`: another operator has rolled back meanwhile.
    """


class Rollout:
    def __init__(
        self,
        deliver: Callable[[ReleaseBundle, bool], Delivery],
        context: Context,
        canaries: Collection[str] = (),
    ) -> None:
        """`deliver` is told whether its device is a canary. `canaries` names hosts to go first."""
        self._deliver, self._context, self._chosen = deliver, context, canaries
        self._failures: list[str] = []
        self._inconclusive: list[str] = []
        self.results: dict[Deployment, DeviceResult] = {}
        self.lost: list[ReleaseBundle] = []
        self.halted: str | None = None

    def run(self, bundles: Sequence[ReleaseBundle], others: Iterable[DeviceResult] = ()) -> None:
        """`others` are the results of the devices that have no bundle."""
        chosen = [bundle for bundle in bundles if bundle.device.host.name in self._chosen]
        self._require_chosen_canaries(others if bundles else ())
        self._wave(chosen, 0)
        self._require_chosen_canaries(self.results.values())
        tested = {bundle.id for bundle in chosen}
        self._canaries([bundle for bundle in bundles if bundle.id not in tested])
        rest = [bundle for bundle in bundles if bundle.device.deployment not in self.results]
        size = self._context.config.fleet.wave
        for number, start in enumerate(range(0, len(rest), size), 1):
            self._wave(rest[start : start + size], number)

    def _require_chosen_canaries(self, results: Iterable[DeviceResult]) -> None:
        """No other device stands in for one that the operator chose."""
        for result in results:
            if result.host in self._chosen and result.status not in _SUCCESSES:
                self._halt(f"the canary {result.host} could not test the release")

    def _canaries(self, bundles: Sequence[ReleaseBundle]) -> None:
        """A canary that cannot test its release, being offline or full, is replaced by the next."""
        queues: dict[str, deque[ReleaseBundle]] = {}
        for bundle in sorted(bundles, key=_failed_last_time):
            queues.setdefault(bundle.id, deque()).append(bundle)
        while queues and not self.halted:
            canaries = [queue.popleft() for queue in queues.values()]
            self._wave(canaries, 0)
            for canary in canaries:
                passed = self.results[canary.device.deployment].status in _SUCCESSES
                if passed or not queues[canary.id]:
                    del queues[canary.id]

    def _wave(self, bundles: Sequence[ReleaseBundle], number: int) -> None:
        def attempt(bundle: ReleaseBundle) -> None:
            device = bundle.device
            if self.halted:
                self.results[device.deployment] = DeviceResult.on(device, "skipped", self.halted)
                return
            done = self._deliver(bundle, number == 0)
            self.results[device.deployment] = replace(done.result, wave=number)
            self._count(done.effect, bundle, is_canary=number == 0)

        map_fleet(attempt, bundles, lambda bundle: bundle.device.host, self._context)

    def _count(self, effect: Effect | None, bundle: ReleaseBundle, *, is_canary: bool) -> None:
        host = bundle.device.host.name
        if effect == "lost":
            self.lost.append(bundle)
        if effect == "withdrawn":
            self._halt("another operator has rolled back")
        elif effect == "inconclusive" and is_canary:
            self._inconclusive.append(host)
            if len(self._inconclusive) >= MAX_INCONCLUSIVE_CANARIES:
                self._halt(
                    f"`restart` or `health` does not work on {', '.join(self._inconclusive)}"
                )
        elif effect in ("blamed", "lost"):
            self._failures.append(host)
            if is_canary:
                self._halt(f"the canary {host} failed")
            elif len(self._failures) >= self._context.config.fleet.max_failures:
                self._halt(f"{', '.join(self._failures)} failed")

    def _halt(self, reason: str) -> None:
        self.halted = self.halted or reason


def _failed_last_time(bundle: ReleaseBundle) -> bool:
    """One broken device must not be the canary of every run."""
    history = bundle.device.snapshot.history
    return bool(history) and history[-1].event in _BAD_EVENTS
