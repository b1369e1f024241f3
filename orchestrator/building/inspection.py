"""`check` and `--dry-run`: are the inputs sound? They read everything and change nothing."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.building.context import Context
from orchestrator.building.conversion import fitted_graph, with_end_to_end
from orchestrator.building.job_inputs import uff_converter
from orchestrator.building.pinning import asked_layers
from orchestrator.building.preparation import PreparedGraph, prepare_graph
from orchestrator.capabilities import TensorRTCapabilities, capabilities_of, oldest_capabilities
from orchestrator.dla.approximation import Approximation
from orchestrator.dla.placement import Placement
from orchestrator.dla.prediction import chip_of, predict_placement
from orchestrator.errors import InputError, OrchestrateError
from orchestrator.events import BuildLog
from orchestrator.formats.base import Model, Route
from orchestrator.formats.lookup import FORMATS, ModelSet, find_models
from orchestrator.formats.onnx.fitting import refuse_unknown_operators
from orchestrator.options import Options
from orchestrator.planning.plan import Plan, make_plan
from orchestrator.planning.route import check_options, choose_route
from orchestrator.platforms.facts import Target
from orchestrator.quantisation.dataset import check_int8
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
    """A report on each network, as JSON. The first fault is raised, with all the `reports`.

    A report's `blocked` has the fault for each such target. Its `error` is the model's own, and
    if the model could not be read, is all that it has besides `model`.
    """
    found = (
        resolve_targets(targets, context.config, context.connections, dry_run=True)
        if targets
        else []
    )
    inspection = _Inspection(found, context)
    for spec in models:
        inspection.add(spec, options, folders)
    if fault := inspection.first_fault:
        fault.reports = inspection.reports
        raise fault
    return inspection.reports


class _Inspection:
    """Goes on after a fault, so that one model or target does not hide the others."""

    def __init__(self, targets: Sequence[Target | UnavailableTarget], context: Context) -> None:
        self._targets, self._context = targets, context
        self.reports: list[dict[str, Any]] = []
        self.first_fault: OrchestrateError | None = None

    def add(self, spec: str | Path, options: Options, folders: Sequence[Path]) -> None:
        unread: dict[str, Any] = {"model": str(spec)}
        with self._recording_fault(unread, "error"):
            model_set = find_models(spec, options, self._context.config, folders)
            for model in model_set.models:
                self.reports.append(report := {"model": model.name})
                with (
                    self._recording_fault(report, "error"),
                    model_set.naming_keys(),
                    model.files.unchanged(),
                ):
                    self._inspect(model, model_set, report)
        if "error" in unread:
            self.reports.append(unread)

    def _inspect(self, model: Model, model_set: ModelSet, report: dict[str, Any]) -> None:
        options = model_set.options
        report |= _report(model, options) | {"plans": {}, "blocked": {}}
        if not self._targets:
            if not options.plugin_library:
                refuse_unknown_operators(model.reference(), model.name)
            _try_generation(model, options)
            asked_layers(model, options, model.reference())
        plans = []
        for target in self._targets:
            with self._recording_fault(report["blocked"], target.name), model_set.naming_keys():
                if isinstance(target, UnavailableTarget):
                    raise target.error
                plan = dry_run(make_plan(model, options, target), self._context)
                plans.append(plan)
                report["plans"][target.name] = plan.summary()
        if options.dla is not None and (plans or not self._targets):
            report["dla"], warnings = _predict_dla(model, options, plans)
            if not plans:  # Else each plan has its own.
                report["warnings"] += dict.fromkeys(warnings)

    @contextmanager
    def _recording_fault(self, place: dict[str, Any], key: str) -> Iterator[None]:
        try:
            yield
        except OrchestrateError as error:
            self.first_fault = self.first_fault or error
            place[key] = error.to_json()


def dry_run(plan: Plan, context: Context) -> Plan:
    """Raise what the conversion would raise, and add what it would approximate to the plan.

    Nothing that it writes is kept.
    """
    plan.model.class_names(plan.options)
    if plan.route.name == "onnx":
        graph = fitted_graph(plan.model, plan.route)
        asked_layers(plan.model, plan.options, graph)
        for weight in with_end_to_end(graph, plan.model, plan.options, plan.route).weights.values():
            weight.read()
        if not plan.route.for_dla:
            return plan
        prepared, warnings = _prepared(plan.model, plan.options, plan.route)
        return replace(
            plan, approximation=prepared.approximation, warnings=(*plan.warnings, *warnings)
        )
    asked_layers(plan.model, plan.options, None)
    with tempfile.TemporaryDirectory() as folder:
        if plan.model.native_source(plan.route, Path(folder)).uff_job:
            uff_converter(plan, context)
    return plan


def _prepared(model: Model, options: Options, route: Route) -> tuple[PreparedGraph, list[str]]:
    """With its warnings. It runs the model, so targets with one TensorRT share it."""

    def prepare() -> tuple[PreparedGraph, list[str]]:
        log = BuildLog()
        return prepare_graph(model, options, route, log), log.warnings

    return model.files.once(("prepared", model.name, repr(options), str(route.tensorrt)), prepare)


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


class DlaPrediction(NamedTuple):
    placement: Placement
    approximation: Approximation | None
    warnings: list[str]


def predict_for_dla(
    model: Model, options: Options, capability: str | None, tensorrt: TensorRTCapabilities
) -> DlaPrediction:
    """Where the layers would run on a Jetson of that compute capability."""
    route = replace(
        model.route(tensorrt, options.model_copy(update={"route": "onnx"})), for_dla=True
    )
    prepared, warnings = _prepared(model, options, route)
    placement = predict_placement(prepared.graph, chip_of(capability), tensorrt)
    return DlaPrediction(placement, prepared.approximation, warnings)


def _predict_dla(
    model: Model, options: Options, plans: Sequence[Plan]
) -> tuple[dict[str, Any], list[str]]:
    """Predicted placement on each target, or else on both generations of DLA; and the warnings."""
    places = {
        plan.target.name: (plan.target.facts.compute_capability, plan.route.tensorrt)
        for plan in plans
    } or _USUAL_DLA_BOARDS
    predictions, warnings = {}, []
    for name, (capability, tensorrt) in places.items():
        placement, approximation, warned = predict_for_dla(model, options, capability, tensorrt)
        warnings += warned
        predictions[name] = {
            "summary": placement.summary,
            "reasons": placement.reasons,
            "heavy_fallback": placement.warning is not None,
            "approximation": approximation and approximation.model_dump(mode="json"),
            **placement.model_dump(mode="json"),
        }
    return predictions, warnings
