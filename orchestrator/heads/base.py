"""The interface of a head, and its behaviour for outputs that have no declared meaning."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from orchestrator.arrays import Array, Tensors
from orchestrator.heads.detections import GroundTruth
from orchestrator.heads.metrics import Accuracy, OutputPairs, explained_variance, squared
from orchestrator.heads.tensors import compare_rows, compare_values
from orchestrator.options import Layout, Precision, Preprocessing, Preset, Size
from orchestrator.values import Check


@dataclass(frozen=True)
class Comparison:
    """An engine's outputs beside the reference's. Each sequence has an item for each feed."""

    expected: Sequence[Tensors]
    actual: Sequence[Tensors]
    batches: Sequence[int]
    samples: Sequence[int]
    """How many items of the batch are the user's sample images."""
    size: Size
    precision: Precision
    reordered: Collection[str]
    """The outputs that come after a TopK or NMS, whose rows may be in any order."""
    tolerance: float | None = None
    """The user's limit, in place of the precision's."""


class Head:
    """Validates, decodes, compares and scores one layout of a model's first output."""

    layout: ClassVar[Layout | None] = None
    presets: ClassVar[dict[Preset, Preprocessing]] = {}
    """The `--preset` names that select this head, each with its preprocessing."""
    is_classifier: ClassVar[bool] = False
    is_detector: ClassVar[bool] = False
    includes_nms: ClassVar[bool] = False
    has_background_class: ClassVar[bool] = False
    """Whether class 0 is the background, which labels and names files leave out."""
    fp32_postprocessing: ClassVar[bool] = False
    """Whether an ONNX model's nodes after its last trained layers must stay in FP32."""
    deepstream_parser: ClassVar[str | None] = None
    """A function of export/parser/parser.cpp."""
    smallest_scale: ClassVar[float] = 1e-4
    """Errors are relative to a tensor's magnitude, or to this if that is smaller."""

    def validate(self, file: Path, name: str, shape: Sequence[int | None], reordered: bool) -> None:
        """Raise `InputError` if an ONNX file's first output cannot have this layout."""

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether an engine's output can have this layout. `shape` is static, with no batch."""
        return False

    def class_count(self, shape: Sequence[int]) -> int | None:
        """The number of classes, if a shape that `fits` reveals it."""
        return None

    def fields(self, output: Array) -> dict[str, Array]:
        """Split the first output by scale, so that boxes in pixels cannot hide wrong scores.

        A field called `class` holds class ids, which must be equal and not merely close.
        """
        return {}

    def compare(self, run: Comparison) -> Check:
        """The `accuracy` check of an engine."""
        if not run.reordered:
            return self.compare_tensors(run.expected, run.actual, run.precision)
        rows = [{k: v for k, v in each.items() if k in run.reordered} for each in run.expected]
        rest = [{k: v for k, v in each.items() if k not in run.reordered} for each in run.expected]
        # Without the reordered outputs, the first of the rest does not have this head's layout.
        return _combined(
            compare_rows(rows, run.actual, run.batches, run.precision),
            Head().compare_tensors(rest, run.actual, run.precision),
        )

    def compare_tensors(
        self, expected: Sequence[Tensors], actual: Sequence[Tensors], precision: Precision
    ) -> Check:
        return compare_values(expected, actual, precision, self.fields, self.smallest_scale)

    def score(
        self, pairs: OutputPairs, size: Size, truths: Sequence[GroundTruth] | None = None
    ) -> Accuracy | None:
        """The accuracy that quantisation loses, or `None` if there is nothing to measure."""
        return explained_variance(pairs)

    def distortion(self, fp32: Tensors, int8: Tensors, size: Size) -> float:
        """How far one image's outputs moved. Unlike `score` it is smooth, so few images suffice."""
        # 1.0 makes integer and boolean outputs floats, which can be subtracted.
        return sum(squared(fp32[k] - 1.0 * int8[k]) / (squared(fp32[k]) or 1) for k in fp32)


def _combined(first: Check, second: Check) -> Check:
    if "not_run" in (first.status, second.status):
        return first if second.status == "not_run" else second
    reasons = "; ".join(filter(None, (first.reason, second.reason)))
    return Check.judged(reasons or None, **first.figures, **second.figures)
