"""`run`: on a target's engine, which is built if need be, or else on the FP32 graph."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from orchestrate_runtime.decoding import DEFAULT_IOU, DEFAULT_THRESHOLD
from orchestrator.arrays import Tensors
from orchestrator.building.context import Context, local_file_errors
from orchestrator.building.engine_io import EngineIO
from orchestrator.building.request import BuildRequest
from orchestrator.building.sources import get_or_build, sources_for
from orchestrator.errors import InputError
from orchestrator.formats.lookup import ModelSet
from orchestrator.inference.results import EngineUsed, RunResult
from orchestrator.inference.running import Network, on_onnxruntime, run_model
from orchestrator.options import ModelOptions, flag_of
from orchestrator.planning.plan import Plan, make_plan
from orchestrator.planning.route import check_options
from orchestrator.platforms.facts import Target
from orchestrator.store.engines import Entry


def run_images(
    model_set: ModelSet,
    sources: Sequence[Path],
    target: Target | None,
    context: Context,
    *,
    threshold: float,
    iou: float,
    out: Path | None,
) -> RunResult:
    (model,), options, reporter = model_set.models, model_set.options, context.reporter
    check_options(model, options)
    plan = make_plan(model, options, target) if target else None
    if plan and plan.environment.has_gpu:
        _require_reachable(plan, threshold, iou)
        open_network = partial(_on_target, model_set, plan, context)
    else:
        if plan:
            reporter.warn(f"{plan.target.name} has no GPU to run an engine on.")
        if unused := sorted(model_set.given_as_flags.difference(ModelOptions.model_fields)):
            flags = ", ".join(map(flag_of, unused))
            reporter.warn(f"The FP32 graph is run, so {flags} does nothing.")
        open_network = partial(on_onnxruntime, model)
    try:
        return run_model(
            model,
            options,
            sources,
            open_network,
            threshold=threshold,
            iou=iou,
            out=out,
            reporter=reporter,
        )
    except KeyboardInterrupt:
        raise KeyboardInterrupt(context.left_running()) from None


def _require_reachable(plan: Plan, threshold: float, iou: float) -> None:
    """An end-to-end engine has a threshold and an NMS of its own, which `run` cannot undo."""
    options = plan.options
    if not options.end_to_end:
        return
    if iou not in (DEFAULT_IOU, options.iou_threshold) and not plan.head.includes_nms:
        raise InputError(
            "An end-to-end engine does its own NMS.", f"Use --iou-threshold {iou:g}, not --iou."
        )
    if threshold != DEFAULT_THRESHOLD and threshold < options.score_threshold:
        raise InputError(
            f"This end-to-end engine drops scores under {options.score_threshold:g}.",
            "Lower --score-threshold too.",
        )


def _on_target(model_set: ModelSet, plan: Plan, context: Context) -> Network:
    request = BuildRequest.of(model_set, plan, context.store.digests)
    found = get_or_build(request, sources_for(request, context), context)
    if found.error:
        raise found.error
    assert found.entry
    build = request.completed(found.entry.manifest).build
    used = EngineUsed(plan.target.name, request.key, build.precision, build.tensorrt)
    io = EngineIO(plan)
    return Network(io.batcher, io.head, partial(_outputs, io, found.entry, context), used)


def _outputs(
    io: EngineIO, entry: Entry, context: Context, images: Sequence[Path]
) -> Iterator[Tensors]:
    """In several jobs if there are many images, since a board's disk is small."""
    room = io.batcher.images_per_job()
    for start in range(0, len(images), room):
        chunk = images[start : start + room]
        with local_file_errors(context.store.root), context.store.scratch() as scratch:
            yield from io.engine_outputs(chunk, io.run(entry, chunk, context, scratch).folder)
