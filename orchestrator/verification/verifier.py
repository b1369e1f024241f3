"""The inputs that an engine is run on, the answers that are expected, and the verdicts."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from orchestrator.arrays import Tensors
from orchestrator.checks import Check
from orchestrator.errors import BuildFailed, InputError
from orchestrator.formats.base import Model
from orchestrator.graph.reference import Reference
from orchestrator.graph.topology import reordered_outputs
from orchestrator.heads.base import Comparison
from orchestrator.heads.detector import DetectorHead
from orchestrator.options import Precision
from orchestrator.store.manifest import Tensor
from orchestrator.verification.bindings import compare_bindings
from orchestrator.verification.feeds import make_feeds, write_tensors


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
        return self._compare(self._model.head.compare, actual, precision)

    def check_detections(self, actual: Sequence[Tensors], precision: Precision) -> Check:
        if precision == "int8":
            return Check.not_run("the INT8 gate judges them")
        if not isinstance(head := self._model.head, DetectorHead):
            return Check.not_run("the model declares no detector's output layout")
        if not any(feed.images for feed in self.feeds):
            return Check.not_run("no pictures were given with --samples")
        return self._compare(head.compare_detections, actual, precision)

    def _compare(
        self, check: Callable[[Comparison], Check], actual: Sequence[Tensors], precision: Precision
    ) -> Check:
        if isinstance(self.expected, str):
            return Check.not_run(self.expected)
        reordered = reordered_outputs(self._graph)
        run = Comparison(
            self.expected,
            actual,
            batches=[feed.batch for feed in self.feeds],
            samples=[feed.images for feed in self.feeds],
            size=self.feeds[-1].size(self._model.preprocessing),
            precision=precision,
            reordered=[ours for ours, theirs in self._names.items() if theirs in reordered],
        )
        return check(run)
