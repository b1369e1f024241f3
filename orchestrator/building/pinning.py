"""The FP32 pins of a build or of `convert`, and the advice after a failed FP16 engine."""

import math
from collections.abc import Mapping
from dataclasses import replace

from onnx import NodeProto

from orchestrator.arrays import Tensors
from orchestrator.building.conversion import fitted_graph
from orchestrator.errors import Blocked, InputError
from orchestrator.events import BuildLog
from orchestrator.formats.base import Model
from orchestrator.fp16.patterns import flags_for, matching_layers
from orchestrator.fp16.pins import PinnedGraph, pin_layers
from orchestrator.fp16.ranges import measure_ranges
from orchestrator.fp16.simulation import diagnose
from orchestrator.graph.graph import Graph
from orchestrator.graph.topology import Topology, label_of
from orchestrator.options import Options
from orchestrator.planning.plan import Plan
from orchestrator.store.manifest import Manifest
from orchestrator.strategies import strategy_for
from orchestrator.strategies.base import NotReusable
from orchestrator.text import first_few
from orchestrator.values import Check
from orchestrator.verification.feeds import make_feeds
from orchestrator.verification.verifier import Verifier

MAX_MEASURED_VALUES = 1 << 25
"""A larger input is not run on the host, since its first layers would take gigabytes."""

_TOLERANCE_ADVICE = "If the error is acceptable, raise --tolerance."


def asked_layers(model: Model, options: Options, graph: Graph | None) -> list[NodeProto]:
    """The layers of `graph` that `--keep-fp32` names. A native route has no graph."""
    if not options.keep_fp32:
        return []
    if options.dla_strict:
        raise InputError(
            "A DLA has no FP32, so --keep-fp32 needs the GPU, which --dla-strict forbids.",
            "Leave out one of them.",
        )
    if not graph:
        raise Blocked(
            "--keep-fp32 cannot pin layers through TensorRT's Caffe or UFF parser.",
            "Use --route onnx.",
        )
    return matching_layers(options.keep_fp32, Topology(graph), Topology(model.reference()))


def with_pins(model: Model, options: Options, graph: Graph, log: BuildLog) -> PinnedGraph:
    """Pin the layers that FP16 would spoil. INT8 needs that too, as it falls back to FP16."""
    asked = asked_layers(model, options, graph)
    if options.precision == "fp32":
        if asked:
            log.warn("--keep-fp32 changes nothing with --precision fp32.")
        return PinnedGraph(graph)
    topology = Topology(graph)
    ranges = measure_ranges(topology, _feeds(model, options, log))
    pinned = pin_layers(topology, ranges, asked)
    # An NMS plugin of our own is pinned already, and only counts follow it.
    unmeasured = [
        node
        for node in ranges.unmeasured.values()
        if graph.fp32_tensors.isdisjoint([*node.input, *node.output])
    ]
    if unmeasured:
        log.warn(
            f"FP16 overflow was not looked for in {first_few(list(map(label_of, unmeasured)), 3)}, "
            "which onnxruntime cannot compute."
        )
    added = pinned.graph.fp32_tensors - graph.fp32_tensors
    if options.dla is None or not added:
        return pinned
    layers = first_few([label_of(node) for node in topology.nodes if node.output[0] in added], 3)
    if options.dla_strict:
        log.warn(f"FP16 may spoil {layers}, but --dla-strict allows no layer in FP32.")
        return PinnedGraph(graph)
    log.warn(
        f"A DLA has no FP32, so the GPU runs the layers that are pinned: {layers}. "
        "Each change between DLA and GPU costs a copy."
    )
    return pinned


def advice_for(
    checks: Mapping[str, Check],
    model: Model,
    options: Options,
    built: Graph | None,
    verifier: Verifier,
) -> str | None:
    """What to try, if an FP16 engine failed by its values. `built` is the graph that was sent."""
    if model.is_quantised or not _failed_by_rounding(checks, options):
        return None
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
    checks: Mapping[str, Check], plan: Plan, earlier: Manifest, verifier: Verifier
) -> str | None:
    """As `advice_for`. Raises `NotReusable` if today's samples call for other pins."""
    model, options, graph = plan.model, plan.options, None
    if plan.route.name == "onnx" and _failed_by_rounding(checks, options):
        pinned = with_pins(model, options, fitted_graph(model, plan.route), BuildLog())
        if pinned.layers != earlier.build.fp32_layers:
            raise NotReusable("It fails its checks, and a new one would pin other layers in FP32.")
        graph = pinned.graph
    return advice_for(checks, model, options, graph, verifier)


def _failed_by_rounding(checks: Mapping[str, Check], options: Options) -> bool:
    """Whether FP16 could explain every failed check."""
    failed = {name for name, check in checks.items() if check.status == "failed"}
    return options.precision == "fp16" and bool(failed) and failed <= {"accuracy", "detections"}


def _feeds(model: Model, options: Options, log: BuildLog) -> list[Tensors]:
    """The verifier's inputs, as far as they are small enough."""
    inputs = model.reference().inputs
    profile = {
        name: shapes._replace(max=shapes.opt) if _is_too_large(shapes.max) else shapes
        for name, shapes in model.profile.items()
    }
    if any(_is_too_large(profile[s.name].opt if s.name in profile else s.shape) for s in inputs):
        log.warn("FP16 overflow was not looked for, since the input is too large to run here.")
        return []
    feeds = make_feeds(replace(model, profile=profile), inputs, strategy_for(options).samples)
    return [feed.tensors for feed in feeds]


def _is_too_large(shape: tuple[int | None, ...]) -> bool:
    return math.prod(side or 1 for side in shape) > MAX_MEASURED_VALUES
