"""The checks that an engine must pass: its outputs and bindings against the FP32 reference."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from orchestrator.arrays import Tensors
from orchestrator.data.npz import read_outputs, write_tensors
from orchestrator.dla.placement import read_placement
from orchestrator.errors import BuildFailed, InputError
from orchestrator.formats.base import Model
from orchestrator.fp16.simulation import Fp16Simulation
from orchestrator.graph.graph import Graph, TensorSpec
from orchestrator.graph.reference import Reference
from orchestrator.graph.selection import row_groups
from orchestrator.graph.topology import reordered_outputs
from orchestrator.heads.base import Comparison
from orchestrator.heads.detector import DetectorHead
from orchestrator.job_format import BuilderResult
from orchestrator.options import Precision
from orchestrator.values import Check, Tensor
from orchestrator.verification.feeds import Samples, make_feeds, raw_pixel_feeds

GPU_CHECKS = ("deserialised", "bindings", "accuracy", "detections", "latency")
ROUNDING_MARGIN = 4
"""An engine may round this many times worse than the simulation, which sums in FP32."""
# Before TensorRT 10, these come out as 32-bit types.
_NARROWED = {"int64": "int32", "float64": "float32"}


class Verifier:
    """Makes the inputs to run an engine on, and judges what the engine gives for them.

    `outputs` maps the engine's output names to the reference's, if a parser renames them.
    """

    def __init__(
        self,
        model: Model,
        samples: Samples,
        outputs: Mapping[str, str] | None = None,
        tolerance: float | None = None,
    ) -> None:
        self._model, self._tolerance = model, tolerance
        self._graph = model.reference()
        self._names = dict(outputs or {spec.name: spec.name for spec in self._graph.outputs})
        specs = {spec.name: spec for spec in self._graph.outputs}
        self._outputs = [replace(specs[theirs], name=ours) for ours, theirs in self._names.items()]
        self.feeds = make_feeds(model, self._graph.inputs, samples)
        self._usual, self._raw_pixels = slice(len(self.feeds)), slice(len(self.feeds), None)
        self.feeds += raw_pixel_feeds(model, self._graph.inputs)

    def write_feeds(self, folder: Path) -> list[Path]:
        paths = [folder / f"feed-{number}.npz" for number in range(len(self.feeds))]
        for path, feed in zip(paths, self.feeds, strict=True):
            write_tensors(path, feed.tensors)
        return paths

    @cached_property
    def expected(self) -> list[Tensors] | str:
        """The reference's outputs for each feed, or why there are none."""
        try:
            reference = Reference(self._graph)
            answers = [reference(feed.tensors) for feed in self.feeds]
        except InputError as error:  # TensorRT has plugins and operators that onnxruntime lacks.
            return error.cause
        return [{ours: a[theirs] for ours, theirs in self._names.items()} for a in answers]

    def judge(self, out: Path, result: BuilderResult, precision: Precision) -> dict[str, Check]:
        """Every GPU check, from the collected `out` folder of a job that ran the feeds."""
        if not result.loaded:
            raise BuildFailed(
                "The builder did not load the engine.", "Run it again with --verbose."
            )
        outputs = [read_outputs(out, number) for number in range(len(self.feeds))]
        return {
            "deserialised": Check.judged(None),
            "bindings": self.check_bindings(result.tensors, result.implicit_batch),
            "accuracy": self.check_accuracy(outputs, precision),
            "detections": self.check_detections(outputs, precision),
            "latency": _latency(result),
        }

    def extra_outputs(self, out: Path, count: int) -> Iterator[Tensors]:
        """The outputs for `count` feeds that a job ran after ours, under the reference's names."""
        for number in range(len(self.feeds), len(self.feeds) + count):
            yield self.as_reference(read_outputs(out, number))

    def as_reference(self, outputs: Tensors) -> Tensors:
        """An engine's outputs under the reference's names."""
        for spec in self._outputs:
            fixed = math.prod(size for size in spec.shape if size)
            if spec.name not in outputs or outputs[spec.name].size % fixed:
                raise BuildFailed(
                    f"The engine's {spec.name} does not have the model's shape, {spec.shape}.",
                    "Run it again with --verbose for TensorRT's log.",
                )
        return {theirs: outputs[ours] for ours, theirs in self._names.items()}

    def check_bindings(self, tensors: Sequence[Tensor], implicit_batch: int | None) -> Check:
        return compare_bindings(
            self._graph.inputs, self._outputs, tensors, implicit_batch=implicit_batch is not None
        )

    def check_usual_inputs(self, actual: Sequence[Tensors], precision: Precision) -> Check:
        """`check_accuracy`, with no second try on raw pixels."""
        return self._compare(self._model.head.compare, actual, precision, self._usual)

    def check_accuracy(self, actual: Sequence[Tensors], precision: Precision) -> Check:
        check = self.check_usual_inputs(actual, precision)
        if check.status != "failed" or precision != "fp16" or not self.feeds[self._raw_pixels]:
            return check
        again = self._compare(self._model.head.compare, actual, precision, self._raw_pixels)
        if again.status != "passed" or not self._is_of_the_wrong_range(check):
            return check
        warning = (
            f"On inputs from 0 to 1, {check.reason}. It passed on inputs from 0 to 255. If the "
            "model does not take those, declare its preprocessing, which the check then uses."
        )
        return Check.judged(None, **again.figures, input_range=[0, 255], warnings=[warning])

    def _is_of_the_wrong_range(self, failed: Check) -> bool:
        """Whether rounding explains a failure, and the raw pixels are a test that can fail."""
        assert not isinstance(self.expected, str)
        compare, control = self._model.head.compare, list(self.expected)
        # Raw pixels may saturate a model that takes 0 to 1, so that every image gives the same.
        control[self._raw_pixels.start] = control[-1]
        if self._compare(compare, control, "fp16", self._raw_pixels).status != "failed":
            return False
        try:
            simulation = Fp16Simulation(self._graph)
            outputs = [simulation(feed.tensors) for feed in self.feeds[self._usual]]
        except InputError:
            return False
        renamed = [{ours: each[theirs] for ours, theirs in self._names.items()} for each in outputs]
        simulated = self._compare(compare, renamed, "fp16", self._usual).figures.get("error", 0)
        return bool(failed.figures.get("error", math.inf) <= ROUNDING_MARGIN * simulated)

    def check_detections(self, actual: Sequence[Tensors], precision: Precision) -> Check:
        if precision == "int8" and not self._model.is_quantised:
            return Check.not_run("the INT8 gate judges them")
        if not isinstance(head := self._model.head, DetectorHead):
            return Check.not_run("the model declares no detector's output layout")
        if not any(feed.images for feed in self.feeds):
            return Check.not_run("no pictures were given with --samples")
        return self._compare(head.compare_detections, actual, precision, self._usual)

    @cached_property
    def _selected_rows(self) -> tuple[list[str], list[list[str]]]:
        """The engine's outputs that a TopK or NMS reorders, and their groups."""
        ours = {theirs: name for name, theirs in self._names.items()}
        reordered = reordered_outputs(self._graph)
        groups = (group for group in row_groups(self._graph) if reordered.intersection(group))
        return (
            [ours[name] for name in reordered if name in ours],
            [[ours[name] for name in group if name in ours] for group in groups],
        )

    def _compare(
        self,
        check: Callable[[Comparison], Check],
        actual: Sequence[Tensors],
        precision: Precision,
        which: slice,
    ) -> Check:
        if isinstance(self.expected, str):
            return Check.not_run(self.expected)
        (reordered, groups), feeds = self._selected_rows, self.feeds[which]
        run = Comparison(
            self.expected[which],
            actual[which],
            batches=[feed.batch for feed in feeds],
            samples=[feed.images for feed in feeds],
            sizes=[feed.size(self._model.preprocessing) for feed in feeds],
            precision=precision,
            reordered=reordered,
            row_groups=groups,
            tolerance=self._tolerance,
            is_prequantised=self._model.is_quantised,
        )
        return check(run)


def gpu_checks_not_run(reason: str) -> dict[str, Check]:
    return {name: Check.not_run(reason) for name in GPU_CHECKS}


def check_placement(result: BuilderResult, graph: Graph | None, core: int | None) -> Check:
    if core is None:
        return Check.not_run("it was not built for a DLA")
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


def accuracy_warnings(checks: dict[str, Check]) -> list[str]:
    """For an engine that was run: say so if there was nothing to compare it with."""
    accuracy = checks["accuracy"]
    if accuracy.status == "not_run":
        return [f"Its accuracy was not checked: {accuracy.reason}"]
    return list(accuracy.figures.get("warnings", ()))


def require_passed(
    checks: dict[str, Check], precision: Precision, advice: str | None = None
) -> None:
    failures = [
        f"{name}: {check.reason}" for name, check in checks.items() if check.status == "failed"
    ]
    if failures:
        remedy = advice or "Try --precision fp32, to tell rounding from a fault."
        raise BuildFailed(
            "\n".join(["The engine failed verification, so it was not published.", *failures]),
            "Run it again with --verbose for TensorRT's log." if precision == "fp32" else remedy,
        )


def _latency(result: BuilderResult) -> Check:
    if not (measured := result.latency_ms):
        return Check.not_run("it was not measured")
    others = result.model_dump(include={"images_per_second", "device_memory_mib", "cuda_graph"})
    return Check.judged(
        None, median_ms=measured.median, p95_ms=measured.p95, runs=measured.runs, **others
    )


def compare_bindings(
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    tensors: Sequence[Tensor],
    *,
    implicit_batch: bool,
) -> Check:
    problems = []
    for direction, specs in (("input", inputs), ("output", outputs)):
        found = {tensor.name: tensor for tensor in tensors if tensor.direction == direction}
        if set(found) != {spec.name for spec in specs}:
            wanted = [spec.name for spec in specs]
            problems.append(f"its {direction}s are {list(found)}, not {wanted}")
            continue
        for spec in specs:
            tensor = found[spec.name]
            if not _shapes_agree(spec, tensor, implicit_batch):
                problems.append(f"{spec.name} has the shape {tensor.shape}, not {spec.shape}")
            if tensor.dtype not in (spec.dtype, _NARROWED.get(spec.dtype)) and not implicit_batch:
                problems.append(f"{spec.name} is {tensor.dtype}, not {spec.dtype}")
    return Check.judged("; ".join(problems) or None, tensors=len(tensors))


def _shapes_agree(spec: TensorSpec, tensor: Tensor, implicit_batch: bool) -> bool:
    if implicit_batch:  # Caffe's and UFF's parsers pad every shape to three dimensions with ones.
        wanted = [size for size in spec.shape[1:] if size != 1]
        return None in wanted or wanted == [size for size in tensor.shape if size != 1]
    if not spec.shape:  # A file need not state an output's rank.
        return True
    return len(spec.shape) == len(tensor.shape) and all(
        size in (None, actual) or (actual == -1 and tensor.direction == "output")
        for size, actual in zip(spec.shape, tensor.shape, strict=True)
    )
