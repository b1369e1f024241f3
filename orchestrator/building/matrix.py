"""`build`: every model for every target. All are planned first, then built and published."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.building.context import Context, Detached, local_file_errors
from orchestrator.building.request import BuildRequest
from orchestrator.building.results import BuildResult
from orchestrator.building.sources import (
    MAX_PARALLEL_BUILDS,
    get_or_build,
    preview,
    queue_of,
    sources_for,
)
from orchestrator.errors import BuildFailed, InputError, OrchestrateError
from orchestrator.formats.lookup import ModelSet, find_models
from orchestrator.options import Options, flag_of
from orchestrator.planning.plan import make_plan
from orchestrator.platforms.facts import Target
from orchestrator.remote.fanout import map_by_host
from orchestrator.remote.targets import UnavailableTarget, resolve_targets
from orchestrator.store.engines import Entry
from orchestrator.store.publish import Publication, publish, require_replaceable
from orchestrator.strategies import strategy_for

_NOT_YET_PUBLISHED = "it is stored, and will be published with the rest of its set"


@dataclass(frozen=True)
class BuildGroup:
    """The engines of one `--model` for one target, published together or not at all."""

    requests: tuple[BuildRequest, ...]
    target: Target
    folder: Path

    def destination(self, request: BuildRequest) -> Path:
        return self.folder / request.plan.engine_name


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

    model_sets = [
        find_models(model, options, context.config, folders) for model in dict.fromkeys(models)
    ]
    strategies = [strategy_for(each.options, each.models[0]) for each in model_sets]
    for name in sorted(options.model_fields_set):
        if strategies and all(name in strategy.unused_options for strategy in strategies):
            context.reporter.warn(f"{flag_of(name)} does nothing {strategies[0].why_unused}.")
    planned = [
        plan_group(model_set, target, out.absolute(), context)
        for model_set in model_sets
        for target in usable
    ]
    groups = [group for group in planned if isinstance(group, BuildGroup)]
    require_distinct_destinations(groups)
    done = [_dry_run(g, context) for g in groups] if dry_run else run_builds(groups, context)
    results: list[BuildResult] = []
    for group in planned:  # Blocked groups keep their place among the results.
        results += done.pop(0) if isinstance(group, BuildGroup) else group
    return results + unavailable


def plan_group(
    model_set: ModelSet, target: Target, out: Path, context: Context
) -> BuildGroup | list[BuildResult]:
    """The group, or results that say why this target is blocked. Bad input is raised."""
    try:
        with model_set.naming_keys():
            plans = [make_plan(model, model_set.options, target) for model in model_set.models]
    except InputError:
        raise
    except OrchestrateError as error:
        return [BuildResult.of_error(model.name, target.name, error) for model in model_set.models]
    digests = context.store.digests
    with model_set.naming_keys():
        requests = tuple(BuildRequest.of(model_set, plan, digests) for plan in plans)
    group = BuildGroup(requests, target, out / target.name)
    if not context.force:
        for request in requests:
            require_replaceable(group.destination(request), request.plan.model, digests)
    return group


def require_distinct_destinations(groups: Sequence[BuildGroup]) -> None:
    owners: dict[Path, BuildRequest] = {}
    for group in groups:
        for request in group.requests:
            owner = owners.setdefault(group.destination(request), request)
            if owner.key != request.key:
                raise InputError(
                    f"{owner.model_set.source} and {request.model_set.source} would both be "
                    f"written to {group.destination(request)}.",
                    "Name them in orchestrate.toml, or build them with different --out folders.",
                )


def _dry_run(group: BuildGroup, context: Context) -> list[BuildResult]:
    from orchestrator.building.inspection import dry_run

    results = []
    for request in group.requests:
        try:
            with request.model_set.naming_keys(), request.plan.model.files.unchanged():
                plan = dry_run(request.plan, context)
        except OrchestrateError as error:
            results.append(BuildResult.stopped_by(error, request.plan))
            continue
        found = preview(request, sources_for(request, context), context)
        if found.manifest:  # That engine's activations were chosen when it was built.
            plan = replace(request.plan, approximation=found.manifest.build.approximation)
        reason = "it is in the store, so nothing would be built" if found.entry else found.reason
        results.append(BuildResult.of(plan, "planned", reason))
    return results


def run_builds(groups: Sequence[BuildGroup], context: Context) -> list[list[BuildResult]]:
    """Groups with the same first engine run in turn, so that one host builds for them all."""
    queues: dict[str, str | None] = {}
    for group in groups:
        key = group.requests[0].key
        queues.setdefault(key, queue_of(group.target.host.name, key, context))
    try:
        return map_by_host(
            _GroupBuilder(context).build,
            groups,
            lambda group: queues[group.requests[0].key],
            parallel=MAX_PARALLEL_BUILDS,
        )
    except KeyboardInterrupt:
        raise KeyboardInterrupt(context.left_running()) from None


class _GroupBuilder:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._entries: dict[str, Entry] = {}
        self._unfinished: dict[tuple[str, str], BuildResult] = {}
        """Builds that are detached or have failed, so that no other host repeats them."""

    def build(self, group: BuildGroup) -> list[BuildResult]:
        results = [self._resolve(request) for request in group.requests]
        if all(map(_is_stored, results)):
            return self._publish(group, results)
        return [replace(r, reason=_NOT_YET_PUBLISHED) if _is_stored(r) else r for r in results]

    def _resolve(self, request: BuildRequest) -> BuildResult:
        plan, key = request.plan, request.key
        build = key, request.tensorrt
        if shared := self._unfinished.get(build):
            return replace(shared, model=plan.model.name, target=plan.target.name, plan=plan)
        context = self._context.about(f"{plan.model.name} for {plan.target.name}")
        try:
            found = get_or_build(request, sources_for(request, context), context)
        except Detached as job:
            return self._unfinished.setdefault(build, BuildResult.of(plan, "running", str(job)))
        finally:
            context.reporter.done()
        if isinstance(found.error, BuildFailed):
            return self._unfinished.setdefault(build, BuildResult.stopped_by(found.error, plan))
        if found.error:
            return BuildResult.stopped_by(found.error, plan)
        assert found.entry
        self._entries[key] = context.store.amend(
            found.entry, request.completed(found.entry.manifest)
        )
        plan = replace(plan, approximation=found.entry.manifest.build.approximation)
        if found.existed:
            notes = (found.reason, request.recipe_note(found.entry.manifest))
            return BuildResult.of(plan, "cached", "; ".join(filter(None, notes)) or None)
        return BuildResult.of(plan, "built", found.reason)

    def _publish(self, group: BuildGroup, results: list[BuildResult]) -> list[BuildResult]:
        publications = [
            Publication(self._entries[request.key], request.plan.model, group.destination(request))
            for request in group.requests
        ]
        digests, force = self._context.store.digests, self._context.force
        try:
            with local_file_errors(group.folder):
                manifests = publish(publications, digests, force=force)
        except OrchestrateError as error:
            failure = type(error)(f"It is stored, but not published. {error.cause}", error.remedy)
            return [BuildResult.stopped_by(failure, request.plan) for request in group.requests]
        return [
            replace(result, engine=publication.destination, manifest=manifest)
            for result, publication, manifest in zip(results, publications, manifests, strict=True)
        ]


def _is_stored(result: BuildResult) -> bool:
    return result.status in ("built", "cached")
