"""The checks that an engine must pass, from what its job reported."""

from collections.abc import Iterator
from pathlib import Path

from orchestrator.arrays import Tensors
from orchestrator.building.context import Context
from orchestrator.building.jobs import JobResult, release, run_job
from orchestrator.checks import Check
from orchestrator.dla.placement import read_placement
from orchestrator.errors import BuildFailed
from orchestrator.graph.graph import Graph
from orchestrator.options import Precision
from orchestrator.platforms.facts import Environment, Target
from orchestrator.quantisation.report import Int8Report
from orchestrator.remote.jobs.job import Job
from orchestrator.values import digest_of
from orchestrator.verification.feeds import read_tensors
from orchestrator.verification.verifier import Verifier

GPU_CHECKS = ("deserialised", "bindings", "accuracy", "detections", "latency")
_CRASHES = {128 + number for number in (4, 6, 7, 8, 11)}
"""Linux's SIGILL, SIGABRT, SIGBUS, SIGFPE and SIGSEGV, as exit codes."""


def not_run(reason: str) -> dict[str, Check]:
    return {name: Check.not_run(reason) for name in GPU_CHECKS}


def judge(finished: JobResult, verifier: Verifier, precision: Precision) -> dict[str, Check]:
    result = finished.result
    if not result.loaded:
        raise BuildFailed("The builder did not load the engine.", "Run it again with --verbose.")
    outputs = list(outputs_of(finished, 0, len(verifier.feeds)))
    return {
        "deserialised": Check.judged(None),
        "bindings": verifier.check_bindings(result.tensors, result.implicit_batch),
        "accuracy": verifier.check_accuracy(outputs, precision),
        "detections": verifier.check_detections(outputs, precision),
        "latency": _latency_of(finished),
    }


def outputs_of(finished: JobResult, first: int, count: int) -> Iterator[Tensors]:
    for number in range(first, first + count):
        yield read_tensors(finished.folder / f"outputs-{number}.npz")


def judging_outputs(finished: JobResult, verifier: Verifier, count: int) -> Iterator[Tensors]:
    """For the INT8 gate, whose feeds follow the exam's."""
    return map(verifier.as_reference, outputs_of(finished, len(verifier.feeds), count))


def load_failure(finished: JobResult) -> str | None:
    if finished.result.loaded:
        return None
    return finished.failure.cause if finished.failure else "the builder did not load it"


def of_int8(report: Int8Report) -> Check:
    figures = report.model_dump(mode="json", exclude={"status", "reason"})
    return Check(
        status=report.status, reason=report.reason, figures={"summary": report.summary, **figures}
    )


def of_dla(finished: JobResult, graph: Graph | None, core: int | None) -> Check:
    if core is None:
        return Check.not_run("it was not built for a DLA")
    result = finished.result
    if not (placement := read_placement(result.dla_log or (), result.layers, graph)):
        return Check.not_run("this TensorRT does not say where the layers run")
    warnings = [placement.warning] if placement.warning else []
    if result.dla_core_selected is False:
        warnings.append(
            "This TensorRT's Python API cannot choose a DLA core when it loads an engine, "
            f"so the checks did not select core {core}."
        )
    failure = (
        None
        if placement.subgraphs
        else "no layer runs on the DLA; leave out --dla for a GPU engine"
    )
    return Check.judged(
        failure,
        summary=placement.summary,
        core_selected=result.dla_core_selected,
        warnings=warnings,
        **placement.model_dump(mode="json"),
    )


def _latency_of(finished: JobResult) -> Check:
    if not (measured := finished.result.latency_ms):
        return Check.not_run("it was not measured")
    return Check.judged(None, median_ms=measured.median, p95_ms=measured.p95, runs=measured.runs)


def require_passed(checks: dict[str, Check], precision: Precision) -> None:
    failures = [
        f"{name}: {check.reason}" for name, check in checks.items() if check.status == "failed"
    ]
    if failures:
        remedy = "Try --precision fp32, to tell rounding from a fault."
        raise BuildFailed(
            "\n".join(["The engine failed verification, so it was not published.", *failures]),
            "Run it again with --verbose for TensorRT's log." if precision == "fp32" else remedy,
        )


def run_engine(
    files: list[Path],
    dla_core: int | None,
    feeds: list[Path],
    target: Target,
    environment: Environment,
    context: Context,
    scratch: Path,
) -> JobResult:
    """Load an engine, the first of `files`, with the plugins that follow it, and run any feeds.

    A failure that says nothing about the engine, such as a missing TensorRT, is raised.
    """
    inputs = {"engine": files[0], **{path.name: path for path in (*files[1:], *feeds)}}
    spec = {
        "task": "run",
        "generation": environment.generation,
        "tensorrt": environment.tensorrt,
        "engine": "in/engine",
        "libraries": [f"in/{path.name}" for path in files[1:]],
        "dla": None if dla_core is None else {"core": dla_core, "strict": False},
        "feeds": [f"in/{path.name}" for path in feeds],
        "measure_latency": bool(feeds),
    }
    digests = {name: context.store.digests.of(path) for name, path in inputs.items()}
    job_id = f"run-{digest_of([spec, digests, environment.image])[:16]}"
    job = Job(job_id, "Load an engine", spec, inputs)
    finished = run_job(job, target, environment, context.waiting(), scratch, fresh=True)
    release(job, target, context)
    error = finished.result.error
    is_the_engines = error.stage != "starting" if error else finished.exit_code in _CRASHES
    if finished.failure and not is_the_engines:
        raise finished.failure
    return finished
