"""The inputs that an engine is run on, the answers that are expected, and the verdicts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from orchestrator.errors import BuildFailed, InputError
from orchestrator.formats.base import Model
from orchestrator.graph.graph import Array
from orchestrator.graph.reference import Reference, Tensors
from orchestrator.graph.topology import reordered_outputs
from orchestrator.heads.detections import DETECTOR_LAYOUTS
from orchestrator.heads.tensors import compare_tensors, mismatch
from orchestrator.options import Precision, Size
from orchestrator.store.manifest import Check, Tensor
from orchestrator.verification.bindings import compare_bindings
from orchestrator.verification.detections import compare_detections
from orchestrator.verification.feeds import make_feeds, write_tensors
from orchestrator.verification.rows import compare_rows


class Verifier:
    """`outputs` maps the engine's outputs to the reference's, if a parser renames them."""

    def __init__(
        self, model: Model, samples: Path | None, outputs: Mapping[str, str] | None = None
    ) -> None:
        self._model = model
        self._graph = model.reference()
        self._names = dict(outputs or {spec.name: spec.name for spec in self._graph.outputs})
        specs = {spec.name: spec for spec in self._graph.outputs}
        self._outputs = [replace(specs[theirs], name=ours) for ours, theirs in self._names.items()]
        self.feeds = make_feeds(model, self._graph.inputs, samples)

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

    def check_accuracy(self, actual: Sequence[Tensors], precision: Precision) -> Check:
        if isinstance(self.expected, str):
            return Check.not_run(self.expected)
        if self._model.layout == "ssd":  # After NMS, rows swap places on the least change.
            if problem := next(filter(None, map(mismatch, self.expected, actual)), None):
                return Check.judged(problem)
            if precision == "int8":
                return Check.not_run("the INT8 gate judges its detections")
            return self._compare_detections(actual, precision, samples_only=False)
        return self._compare_outputs(self.expected, actual, precision)

    def check_detections(self, actual: Sequence[Tensors], precision: Precision) -> Check:
        if precision == "int8":
            return Check.not_run("the INT8 gate judges them")
        if self._model.layout not in DETECTOR_LAYOUTS:
            return Check.not_run("the model declares no detector's output layout")
        if not any(feed.images for feed in self.feeds):
            return Check.not_run("no pictures were given with --samples")
        return self._compare_detections(actual, precision, samples_only=True)

    def _compare_outputs(
        self, expected: Sequence[Tensors], actual: Sequence[Tensors], precision: Precision
    ) -> Check:
        picked = reordered_outputs(self._graph)
        names = [ours for ours, theirs in self._names.items() if theirs in picked]
        if not names:
            return compare_tensors(expected, actual, self._model.layout, precision)
        steady = [{k: v for k, v in tensors.items() if k not in names} for tensors in expected]
        rows = [{name: tensors[name] for name in names} for tensors in expected]
        batches = [feed.batch for feed in self.feeds]
        return _both(
            compare_rows(rows, actual, batches, precision),
            compare_tensors(steady, actual, None, precision),
        )

    def _compare_detections(
        self, actual: Sequence[Tensors], precision: Precision, *, samples_only: bool
    ) -> Check:
        if isinstance(self.expected, str):
            return Check.not_run(self.expected)
        assert self._model.layout
        name = next(iter(self._names))
        wanted: list[Array] = []
        got: list[Array] = []
        for feed, want, have in zip(self.feeds, self.expected, actual, strict=True):
            if name not in have or have[name].size != want[name].size:
                return Check.judged(f"{name} does not have the reference's size")
            count = feed.images or (0 if samples_only else len(want[name]))
            wanted += list(want[name][:count])
            got += list(have[name].reshape(want[name].shape)[:count])
        return compare_detections(wanted, got, self._model.layout, self._size, precision)

    @property
    def _size(self) -> Size:
        shape = next(iter(self.feeds[-1].tensors.values())).shape
        is_planar = not self._model.preprocessing or self._model.preprocessing.axes == "nchw"
        height, width = shape[-2:] if is_planar else shape[-3:-1]
        return Size(width, height)


def _both(first: Check, second: Check) -> Check:
    if "not_run" in (first.status, second.status):
        return first if second.status == "not_run" else second
    reasons = "; ".join(filter(None, (first.reason, second.reason)))
    return Check.judged(reasons or None, **first.figures, **second.figures)
