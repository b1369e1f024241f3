"""The order of a rollout: a canary for each release, then waves, until too many have failed."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from orchestrator.building.context import Context
from orchestrator.fleet.bundle import ReleaseBundle
from orchestrator.fleet.desired import Deployment
from orchestrator.fleet.results import DeviceResult
from orchestrator.fleet.survey import map_fleet

_SUCCESSES = ("updated", "current", "planned")
_BAD_EVENTS = ("refused", "failed", "abandoned")


@dataclass(frozen=True)
class Delivery:
    result: DeviceResult
    blames_release: bool = False
    """Whether the next device may fail the same way, unlike with a full disk or an offline host."""


class Rollout:
    def __init__(self, deliver: Callable[[ReleaseBundle], Delivery], context: Context) -> None:
        self._deliver, self._context = deliver, context
        self._failures: list[str] = []
        self.results: dict[Deployment, DeviceResult] = {}
        self.halted: str | None = None

    def run(self, bundles: Sequence[ReleaseBundle]) -> None:
        self._canaries(bundles)
        rest = [bundle for bundle in bundles if bundle.device.deployment not in self.results]
        size = self._context.config.fleet.wave
        for number, start in enumerate(range(0, len(rest), size), 1):
            self._wave(rest[start : start + size], number)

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
            device, deployment = bundle.device, bundle.device.deployment
            if self.halted:
                details = {"reason": self.halted, "release": device.snapshot.current}
                self.results[deployment] = DeviceResult.of(deployment, "skipped", **details)
                return
            done = self._deliver(bundle)
            self.results[deployment] = replace(done.result, wave=number)
            if done.blames_release:
                self._count_failure(device.host.name, is_canary=number == 0)

        map_fleet(attempt, bundles, lambda bundle: bundle.device.host, self._context)

    def _count_failure(self, host: str, *, is_canary: bool) -> None:
        self._failures.append(host)
        if is_canary:
            self.halted = self.halted or f"the canary {host} failed"
        elif len(self._failures) >= self._context.config.fleet.max_failures:
            self.halted = self.halted or f"{', '.join(self._failures)} failed"


def _failed_last_time(bundle: ReleaseBundle) -> bool:
    """One broken device must not be the canary of every run."""
    history = bundle.device.snapshot.history
    return bool(history) and history[-1].event in _BAD_EVENTS
