"""One `--model` for one target: planned, keyed and given a place, before anything is built."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.building.context import Context
from orchestrator.building.request import BuildRequest
from orchestrator.building.results import BuildResult
from orchestrator.errors import InputError, OrchestrateError
from orchestrator.formats.lookup import ModelSet
from orchestrator.planning import make_plan
from orchestrator.platforms.facts import Target
from orchestrator.store.ownership import require_replaceable


@dataclass(frozen=True)
class BuildGroup:
    """Engines that are published together or not at all."""

    requests: tuple[BuildRequest, ...]
    target: Target
    folder: Path

    def destination(self, request: BuildRequest) -> Path:
        return self.folder / request.plan.engine_name


def plan_group(
    selection: ModelSet, target: Target, out: Path, context: Context
) -> BuildGroup | list[BuildResult]:
    """An order, or the reason why this target cannot have it. Bad input stops every build."""
    try:
        plans = [make_plan(model, selection.options, target) for model in selection.models]
    except InputError:
        raise
    except OrchestrateError as error:
        return [BuildResult.of_error(model.name, target.name, error) for model in selection.models]
    digests = context.store.digests
    requests = tuple(BuildRequest.of(selection, plan, digests) for plan in plans)
    order = BuildGroup(requests, target, out / target.name)
    if not context.force:
        for request in requests:
            require_replaceable(order.destination(request), request.plan.model, digests)
    return order


def require_distinct_destinations(orders: Sequence[BuildGroup]) -> None:
    owners: dict[Path, BuildRequest] = {}
    for order in orders:
        for request in order.requests:
            owner = owners.setdefault(order.destination(request), request)
            if owner.key != request.key:
                raise InputError(
                    f"{owner.selection.source} and {request.selection.source} would both be "
                    f"written to {order.destination(request)}.",
                    "Name them in orchestrate.toml, or build them with different --out folders.",
                )
