"""`check`: are the inputs sound? It reads everything and changes nothing."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from orchestrator.building.context import Context
from orchestrator.building.conversion import fitted_graph
from orchestrator.building.rehearsal import dry_run
from orchestrator.capabilities import capabilities_of, oldest_capabilities
from orchestrator.dla.prediction import predict_placement
from orchestrator.dla.rules import Chip
from orchestrator.errors import InputError
from orchestrator.formats.base import Model
from orchestrator.formats.lookup import FORMATS, find_models
from orchestrator.options import Options
from orchestrator.planning import Plan, check_options, choose_route, make_plan
from orchestrator.quantisation.attempts import check_int8
from orchestrator.remote.targets import UnavailableTarget, resolve_targets
from orchestrator.verification.feeds import make_feeds

_USUAL_DLA_BOARDS = {
    "Xavier, JetPack 5.1": ("7.2", capabilities_of("8.5.2")),
    "Orin, JetPack 6.2": ("8.7", capabilities_of("10.3.0")),
}


def inspect_models(
    models: Sequence[str | Path],
    targets: Sequence[str],
    options: Options,
    context: Context,
    folders: Sequence[Path] = (),
) -> list[dict[str, Any]]:
    """A report on each network, as JSON. The first fault is raised."""
    found = (
        resolve_targets(targets, context.config, context.connections, dry_run=True)
        if targets
        else []
    )
    reports = []
    for spec in models:
        selection = find_models(spec, options, context.config, folders)
        for model in selection.models:
            report = _report(model, selection.options)
            if not found:
                _try_generation(model, selection.options)
            plans: list[Plan] = []
            for target in found:
                if isinstance(target, UnavailableTarget):
                    raise target.error
                plans.append(make_plan(model, selection.options, target))
                dry_run(plans[-1], context)
            report["plans"] = {plan.target.name: plan.summary() for plan in plans}
            if selection.options.dla is not None:
                report["dla"] = _predict_dla(model, selection.options, plans)
            reports.append(report)
    return reports


def _report(model: Model, options: Options) -> dict[str, Any]:
    check_options(model, options)
    model.class_names(options)
    if options.labels and not options.calib:
        raise InputError("--labels judges INT8, so it needs --calib.", "Add it, or drop --labels.")
    graph = model.reference()
    if options.samples and not options.calib:
        make_feeds(model, graph.inputs, options.samples)
    return {
        "model": model.name,
        "format": model.format,
        "files": {role: str(path) for role, path in model.files.items()},
        "inputs": [asdict(spec) for spec in graph.inputs],
        "outputs": [asdict(spec) for spec in graph.outputs],
        # Reading each weight is what finds NaN.
        "parameters": sum(weight.read().size for weight in graph.weights.values()),
        "details": model.describe(),
        "warnings": check_int8(model, options) if options.calib else [],
    }


def _try_generation(model: Model, options: Options) -> None:
    """With no target, the options that choose a route are tried as `convert` would try them."""
    if options.generation or options.route or options.decode:
        tensorrt = oldest_capabilities(
            options.generation or FORMATS[model.format].default_generation
        )
        if (route := choose_route(model, options, tensorrt)).name == "onnx":
            fitted_graph(model, route)


def _predict_dla(model: Model, options: Options, plans: Sequence[Plan]) -> dict[str, Any]:
    """Predicted placement on each target, or with none, on both generations of DLA."""
    places = {
        plan.target.name: (plan.target.facts.compute_capability, plan.route.tensorrt)
        for plan in plans
    } or _USUAL_DLA_BOARDS
    predictions = {}
    for name, (capability, tensorrt) in places.items():
        route = replace(
            model.route(tensorrt, options.model_copy(update={"route": "onnx"})), for_dla=True
        )
        chip: Chip = "xavier" if capability == "7.2" else "orin"
        placement = predict_placement(fitted_graph(model, route), chip, tensorrt)
        predictions[name] = {
            "summary": placement.summary,
            "reasons": placement.reasons,
            "heavy_fallback": placement.warning is not None,
            **placement.model_dump(mode="json"),
        }
    return predictions
