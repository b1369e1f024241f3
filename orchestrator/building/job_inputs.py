"""A model as a build job takes it: an ONNX file, or the files of TensorRT's Caffe or UFF parser."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.building.context import Context, one_target
from orchestrator.building.conversion import with_end_to_end, write_graph
from orchestrator.building.jobs import job_id, mark_collected, run_job
from orchestrator.errors import Blocked
from orchestrator.graph.graph import Graph
from orchestrator.job_format import CaffeSource, OnnxSource, UffSource, UffSpec
from orchestrator.options import ShapeRange
from orchestrator.planning.plan import Plan
from orchestrator.planning.route import onnx_alternative
from orchestrator.platforms.environment import uff_environment
from orchestrator.platforms.facts import Environment, Target
from orchestrator.remote.jobs.job import Job
from orchestrator.remote.runners import runner_for

UFF_FILE = "model.uff"


@dataclass(frozen=True)
class ConvertedModel:
    """A model as a build job takes it."""

    source: OnnxSource | CaffeSource | UffSource
    files: dict[str, Path]
    fp32_tensors: Sequence[str] = ()
    profile: dict[str, ShapeRange] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    """The reference's name for each output of the engine, where a parser renames them."""


def convert_to_onnx(plan: Plan, graph: Graph, folder: Path) -> ConvertedModel:
    model, route = plan.model, plan.route
    graph = with_end_to_end(graph, model, plan.options, route)
    # The other generations take FP16 from a builder flag.
    fp16 = plan.options.precision == "fp16" and route.tensorrt.strongly_typed
    files = write_graph(graph, route, folder / "model.onnx", fp16=fp16)
    profile, max_batch = model.profile, None
    if profile and not route.tensorrt.at_least(7):  # These drop the batch axis, and need its limit.
        profile, max_batch = {}, max(shapes.max[0] for shapes in profile.values())
    source = OnnxSource(file="in/model.onnx", tail=graph.plugin_tail, max_batch=max_batch)
    return ConvertedModel(source, {p.name: p for p in files}, sorted(graph.fp32_tensors), profile)


def convert_natively(plan: Plan, context: Context, scratch: Path) -> ConvertedModel:
    native = plan.model.native_source(plan.route, scratch)
    files = native.files
    if native.uff_job:
        files = {UFF_FILE: _make_uff(native.uff_job, files, plan, context, scratch)}
    return ConvertedModel(native.source, files, outputs=native.outputs)


def uff_target(plan: Plan, context: Context) -> Target:
    """A UFF file is portable, so it is made on `--via`, else an x86 target, else this machine."""
    is_x86_machine = plan.target.facts.architecture == "x86_64" and not plan.target.host.kubernetes
    if is_x86_machine and not plan.options.via:
        return plan.target
    return one_target(plan.options.via or "local", "--via", context)


def uff_converter(plan: Plan, context: Context) -> tuple[Target, Environment]:
    """Where to make the UFF file. If there is no such place, the error offers the other route."""
    target = uff_target(plan, context)
    try:
        return target, uff_environment(target)
    except Blocked as obstacle:
        alternative = onnx_alternative(plan.model, plan.options, plan.route.tensorrt)
        remedy = "\n".join(filter(None, [obstacle.remedy, alternative]))
        raise Blocked(obstacle.cause, remedy) from None


def _make_uff(
    spec: UffSpec, files: dict[str, Path], plan: Plan, context: Context, scratch: Path
) -> Path:
    runner = runner_for(*uff_converter(plan, context))
    name = job_id("uff", spec, files, runner, context)
    job = Job(name, f"UFF for {plan.model.name}", spec, files, needs_slot=False)
    done = run_job(job, runner, context.waiting(), scratch)
    mark_collected(job, runner, context)
    if done.failure:
        raise done.failure
    return done.folder / UFF_FILE
