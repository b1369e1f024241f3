"""Every model for every target: planned first, then built host by host, and published."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator.building.context import Context
from orchestrator.building.fulfilment import run_builds
from orchestrator.building.obtain import why_build
from orchestrator.building.orders import BuildGroup, plan_group, require_distinct_destinations
from orchestrator.building.request import BuildRequest
from orchestrator.building.results import BuildResult
from orchestrator.errors import OrchestrateError
from orchestrator.formats.lookup import find_models
from orchestrator.options import Options
from orchestrator.platforms.facts import Target
from orchestrator.remote.targets import UnavailableTarget, resolve_targets
from orchestrator.store.engines import Entry


def build_matrix(
    models: Sequence[str | Path],
    targets: Sequence[str],
    options: Options,
    context: Context,
    *,
    folders: Sequence[Path] = (),
    out: Path = Path("engines"),
    dry_run: bool = False,
) -> list[BuildResult]:
    found = resolve_targets(
        targets, context.config, context.connections, dry_run=dry_run, reporter=context.reporter
    )
    unavailable = [
        BuildResult.of_error(str(model), target.name, target.error)
        for target in found
        if isinstance(target, UnavailableTarget)
        for model in models
    ]
    if not (usable := [target for target in found if isinstance(target, Target)]):
        return unavailable
    for target in usable:
        for note in () if dry_run else target.notes:
            context.reporter.note(note)

    selections = [
        find_models(model, options, context.config, folders) for model in dict.fromkeys(models)
    ]
    if all(s.options.precision != "int8" for s in selections):
        for key in sorted(options.model_fields_set & {"calib", "labels", "max_drop"}):
            flag = key.replace("_", "-")
            context.reporter.warn(f"--{flag} does nothing without --precision int8.")
    planned = [
        plan_group(selection, target, out.absolute(), context)
        for selection in selections
        for target in usable
    ]
    orders = [order for order in planned if isinstance(order, BuildGroup)]
    require_distinct_destinations(orders)
    done = iter([_preview(o, context) for o in orders] if dry_run else run_builds(orders, context))
    results = [next(done) if isinstance(order, BuildGroup) else order for order in planned]
    return [result for group in results for result in group] + unavailable


def _preview(order: BuildGroup, context: Context) -> list[BuildResult]:
    return [_preview_one(request, context) for request in order.requests]


def _preview_one(request: BuildRequest, context: Context) -> BuildResult:
    from orchestrator.building.rehearsal import dry_run

    try:
        dry_run(request.plan, context)
    except OrchestrateError as error:
        return BuildResult.stopped_by(error, request.plan)
    if isinstance(context.store.get(request.key), Entry) and not context.force:
        reason = "it is in the store, so nothing would be built"
    else:
        reason = why_build(request, context.store)
    return BuildResult.of(request.plan, "planned", reason)
