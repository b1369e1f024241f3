"""Carrying orders out: hosts at once, each engine built once, and each set published whole."""

from collections.abc import Sequence
from dataclasses import replace

from orchestrator.building.context import Context
from orchestrator.building.jobs import Detached
from orchestrator.building.local_faults import local_faults
from orchestrator.building.obtain import get_or_build
from orchestrator.building.orders import BuildGroup
from orchestrator.building.request import BuildRequest
from orchestrator.building.results import BuildResult
from orchestrator.errors import BuildFailed, OrchestrateError
from orchestrator.remote.fanout import map_by_host
from orchestrator.store.engines import Entry
from orchestrator.store.publish import Publication, publish

_HELD_BACK = "it is stored, and will be published with the rest of its set"


def run_builds(orders: Sequence[BuildGroup], context: Context) -> list[list[BuildResult]]:
    """Orders for one engine share the lane of the first, which builds it for all of them."""
    lanes: dict[str, str] = {}
    for order in orders:
        lanes.setdefault(order.requests[0].key, order.target.host.name)
    try:
        return map_by_host(
            orders, lambda order: lanes[order.requests[0].key], _Fulfilment(context).of
        )
    except KeyboardInterrupt:
        raise KeyboardInterrupt(context.left_running()) from None


class _Fulfilment:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._entries: dict[str, Entry] = {}
        self._unfinished: dict[str, BuildResult] = {}
        """Builds that are running or have failed, which no other host should spend as long on."""

    def of(self, order: BuildGroup) -> list[BuildResult]:
        results = [self._obtain(request) for request in order.requests]
        if all(map(_is_stored, results)):
            return self._publish(order, results)
        return [replace(r, reason=_HELD_BACK) if _is_stored(r) else r for r in results]

    def _obtain(self, request: BuildRequest) -> BuildResult:
        plan, key = request.plan, request.key
        if shared := self._unfinished.get(key):
            return replace(shared, model=plan.model.name, target=plan.target.name, plan=plan)
        context = self._context.about(f"{plan.model.name} for {plan.target.name}")
        try:
            obtained = get_or_build(request, context)
        except Detached as job:
            return self._unfinished.setdefault(key, BuildResult.of(plan, "running", str(job)))
        except BuildFailed as error:
            return self._unfinished.setdefault(key, BuildResult.stopped_by(error, plan))
        except OrchestrateError as error:
            return BuildResult.stopped_by(error, plan)
        finally:
            context.reporter.done()
        self._entries[key] = obtained.entry
        return BuildResult.of(plan, "built" if obtained.built else "cached", obtained.reason)

    def _publish(self, order: BuildGroup, results: list[BuildResult]) -> list[BuildResult]:
        publications = [
            Publication(self._entries[request.key], request.plan.model, order.destination(request))
            for request in order.requests
        ]
        digests, force = self._context.store.digests, self._context.force
        try:
            with local_faults(order.folder):
                manifests = publish(publications, digests, force=force)
        except OrchestrateError as error:
            failure = type(error)(f"It is stored, but not published. {error.cause}", error.remedy)
            return [BuildResult.stopped_by(failure, request.plan) for request in order.requests]
        return [
            replace(result, engine=publication.destination, manifest=manifest)
            for result, publication, manifest in zip(results, publications, manifests, strict=True)
        ]


def _is_stored(result: BuildResult) -> bool:
    return result.status in ("built", "cached")
