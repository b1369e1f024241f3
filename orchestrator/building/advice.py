"""What to try after an FP16 engine has failed by its values."""

from collections.abc import Mapping
from dataclasses import replace

from orchestrator.arrays import Tensors
from orchestrator.building.preparation import prepare_graph
from orchestrator.errors import InputError
from orchestrator.events import BuildLog
from orchestrator.formats.base import Model
from orchestrator.fp16.patterns import flags_for
from orchestrator.fp16.simulation import diagnose
from orchestrator.graph.graph import Graph
from orchestrator.options import Options
from orchestrator.planning.plan import Plan
from orchestrator.store.manifest import Manifest
from orchestrator.strategies.base import NotReusable
from orchestrator.text import first_few
from orchestrator.values import Check
from orchestrator.verification.verifier import BaseVerifier, Verifier

_TOLERANCE_ADVICE = "If the error is acceptable, raise --tolerance."
_END_TO_END_ADVICE = (
    "Build it without --end-to-end, which shows whether FP16 spoils the network, and where.\n"
    + _TOLERANCE_ADVICE
)


def advice_for(
    checks: Mapping[str, Check], plan: Plan, built: Graph | None, verifier: BaseVerifier
) -> str | None:
    """`built` is the graph that was sent."""
    if plan.model.is_quantised or not _failed_by_rounding(checks, plan.options):
        return None
    advice: str | None = _END_TO_END_ADVICE
    if isinstance(verifier, Verifier):
        advice = _rounding_advice(plan.model, plan.options, built, verifier)
    if not plan.approximation:
        return advice
    exact = f"It approximates {plan.approximation.summary}. To rule that out, add --dla-exact."
    return "\n".join(filter(None, (exact, advice)))


def _rounding_advice(
    model: Model, options: Options, built: Graph | None, verifier: Verifier
) -> str | None:
    if not built:
        return f"Try --route onnx, which pins the layers that need FP32. {_TOLERANCE_ADVICE}"
    if isinstance(expected := verifier.expected, str):
        return None

    def passes(outputs: list[Tensors]) -> bool:
        judges = verifier.check_accuracy, verifier.check_detections
        return all(judge(outputs, "fp16").status != "failed" for judge in judges)

    # The reference has no plugins, and its layers have the names that the user knows.
    graph = model.reference()
    graph = replace(graph, fp32_tensors=graph.fp32_tensors | built.fp32_tensors)
    try:
        found = diagnose(graph, [feed.tensors for feed in verifier.feeds], expected, passes)
    except InputError:  # Such as for an index that rounding has put out of bounds.
        return f"FP16 could not be simulated. Try --precision fp32. {_TOLERANCE_ADVICE}"
    if not found:
        return (
            "A simulation of FP16 passes these checks, so the fault is likely TensorRT's.\n"
            f"Try --precision fp32, or another TensorRT. {_TOLERANCE_ADVICE}"
        )
    where = f"first at {first_few(found.diverging, 3)}" if found.diverging else "little by little"
    remedy = "Use --precision fp32."
    if found.to_pin:
        instead = " in place of --dla-strict" if options.dla_strict else ""
        remedy = f"The simulation passes with this added{instead}: {flags_for(found.to_pin)}"
    return f"A simulation of FP16 diverges too, {where}.\n{remedy}\n{_TOLERANCE_ADVICE}"


def advice_for_reused(
    checks: Mapping[str, Check], plan: Plan, earlier: Manifest, verifier: BaseVerifier
) -> str | None:
    """As `advice_for`. Raises `NotReusable` if today's samples call for another graph."""
    model, options, graph = plan.model, plan.options, None
    if plan.route.name == "onnx" and _failed_by_rounding(checks, options):
        prepared = prepare_graph(model, options, plan.route, BuildLog())
        if prepared.fp32_layers != earlier.build.fp32_layers:
            raise NotReusable("It fails its checks, and a new one would pin other layers in FP32.")
        old, new = earlier.build.approximation, prepared.approximation
        if (old and old.fits) != (new and new.fits):
            raise NotReusable("It fails its checks, and a new one would have other activations.")
        plan, graph = replace(plan, approximation=new), prepared.graph
    return advice_for(checks, plan, graph, verifier)


def _failed_by_rounding(checks: Mapping[str, Check], options: Options) -> bool:
    """Whether FP16 could explain every failed check."""
    failed = {name for name, check in checks.items() if check.status == "failed"}
    return options.precision == "fp16" and bool(failed) and failed <= {"accuracy", "detections"}
