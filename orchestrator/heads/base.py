"""The interface of a head, and its behaviour for outputs that have no declared meaning."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from orchestrate_runtime.decoding import Shapes as Shapes
from orchestrate_runtime.layouts import with_background
from orchestrator.arrays import Array, Tensors
from orchestrator.heads.detections import GroundTruth
from orchestrator.heads.metrics import Accuracy, OutputPairs, explained_variance, squared
from orchestrator.heads.rows import compare_rows
from orchestrator.heads.tensors import compare_values
from orchestrator.options import KeypointShape, Precision, Preprocessing, Preset, Size
from orchestrator.values import Check


@dataclass(frozen=True)
class DeclaredOutputs:
    """What is known of an ONNX model's outputs without running it."""

    shapes: Shapes
    is_reordered: bool = False
    """Whether the first output comes after a TopK or NMS."""
    parts: int = 1
    """How many tensors are concatenated into the first output."""
    operators: Collection[str] = ()
    size: Size | None = None
    classes: int | None = None
    """The number of class names, from the file or from the user."""
    keypoints: KeypointShape | None = None

    @property
    def first(self) -> Sequence[int]:
        return next(iter(self.shapes.values()))


@dataclass(frozen=True)
class Comparison:
    """An engine's outputs beside the reference's. Each sequence has an item for each feed."""

    expected: Sequence[Tensors]
    actual: Sequence[Tensors]
    batches: Sequence[int]
    samples: Sequence[int]
    """How many items of the batch are the user's sample images."""
    sizes: Sequence[Size]
    precision: Precision
    reordered: Collection[str]
    """The outputs that come after a TopK or NMS, whose rows may be in any order."""
    row_groups: Sequence[Sequence[str]] = ()
    """Outputs whose rows the same TopK or NMS selects, such as boxes, scores and labels."""
    tolerance: float | None = None
    """The user's limit, in place of the precision's."""
    is_prequantised: bool = False
    """Whether the reference has Q/DQ nodes of its own. No INT8 gate then follows."""

    def without(self, outputs: Iterable[str]) -> "Comparison":
        gone = set(outputs)
        return replace(
            self,
            expected=[{k: v for k, v in each.items() if k not in gone} for each in self.expected],
            reordered=[name for name in self.reordered if name not in gone],
            row_groups=[[name for name in group if name not in gone] for group in self.row_groups],
        )


class Head:
    """Validates, compares and scores one layout of a model's outputs. The runtime decodes it."""

    layout: ClassVar[str | None] = None
    """One of `options.Layout`."""
    presets: ClassVar[dict[Preset, Preprocessing]] = {}
    """The `--preset` names that select this head, each with its preprocessing."""
    is_classifier: ClassVar[bool] = False
    is_detector: ClassVar[bool] = False
    scales_by_input: ClassVar[bool] = False
    """Whether the model multiplies its boxes by a size that it is fed."""
    label_form: ClassVar[Literal["box", "polygon", "keypoints"]] = "box"
    """What follows the class on a line of a label file."""
    fp32_postprocessing: ClassVar[bool] = False
    """Whether an ONNX model's nodes after its last trained layers must stay in FP32."""
    deepstream_parser: ClassVar[str] = ""
    """A function of export/parser/parser.cpp, if it has one."""
    smallest_scale: ClassVar[float] = 1e-4
    """Errors are relative to a tensor's magnitude, or to this if that is smaller."""
    keypoints: KeypointShape | None = None

    @property
    def includes_nms(self) -> bool:
        """Whether the rows are final: the model has done its own NMS, or needs none."""
        return False

    @property
    def has_background_class(self) -> bool:
        return False

    def agrees_with(self, recorded: str | None) -> bool:
        """Whether a manifest has this layout, or has none since no metadata was read."""
        return recorded in (None, self.layout)

    def adapt(self, declared: DeclaredOutputs) -> "Head":
        """The head for this file, where a family of models is exported in several forms."""
        return self

    def configured(self, declared: DeclaredOutputs) -> "Head":
        """As `adapt`, but it takes only the file's settings, and never another layout."""
        adapted = self.adapt(declared)
        return adapted if type(adapted) is type(self) else self

    def misfit(self, declared: DeclaredOutputs) -> str | None:
        """Why an ONNX file's outputs cannot have this layout, as a clause."""
        found = self.class_count(declared.shapes)
        if found and declared.classes and found != declared.classes:
            return f"it would have {found} classes for {declared.classes} names"
        return None

    def select(self, shapes: Shapes) -> list[str]:
        """The outputs that it reads, the main one first, or none if they do not fit."""
        return []

    def class_count(self, shapes: Shapes) -> int | None:
        """The number of classes, if the shapes reveal it."""
        return None

    def with_background(self, names: Sequence[str], classes: int | None) -> list[str]:
        """A name for each class, from a list that may leave out the background."""
        return with_background(names, classes, self.has_background_class)

    def fields(self, output: Array) -> dict[str, Array]:
        """Split the first output by scale, so that boxes in pixels cannot hide wrong scores.

        A field called `class` holds class ids, which must be equal and not merely close.
        """
        return {}

    def compare(self, run: Comparison) -> Check:
        """The `accuracy` check of an engine."""
        if not run.reordered:
            return self.compare_tensors(run.expected, run.actual, run.precision, run.tolerance)
        rest = run.without(run.reordered).expected
        # INT8's allowance of unmatched rows relies on the gate.
        is_ungated = run.is_prequantised and run.precision == "int8"
        precision: Precision = "fp16" if is_ungated else run.precision
        rows = compare_rows(
            run.expected, run.actual, run.batches, precision, run.row_groups, run.tolerance
        )
        # Without the reordered outputs, the first of the rest does not have this head's layout.
        return combined(
            rows, Head().compare_tensors(rest, run.actual, run.precision, run.tolerance)
        )

    def compare_tensors(
        self,
        expected: Sequence[Tensors],
        actual: Sequence[Tensors],
        precision: Precision,
        tolerance: float | None = None,
    ) -> Check:
        return compare_values(
            expected, actual, precision, self.fields, self.smallest_scale, tolerance
        )

    def score(
        self, pairs: OutputPairs, size: Size, truths: Sequence[GroundTruth] | None = None
    ) -> Accuracy | None:
        """The accuracy that quantisation loses, or `None` if there is nothing to measure."""
        return explained_variance(pairs)

    def distortion(self, fp32: Tensors, int8: Tensors, size: Size) -> float:
        """How far one image's outputs moved. Unlike `score` it is smooth, so few images suffice."""
        # 1.0 makes integer and boolean outputs floats, which can be subtracted.
        return sum(squared(fp32[k] - 1.0 * int8[k]) / (squared(fp32[k]) or 1) for k in fp32)


def combined(first: Check, second: Check) -> Check:
    """Both must pass. Where their figures share a name, the first's is kept."""
    if "not_run" in (first.status, second.status):
        return first if second.status == "not_run" else second
    reasons = "; ".join(filter(None, (first.reason, second.reason)))
    return Check.judged(reasons or None, **(second.figures | first.figures))


def format_shapes(shapes: Shapes) -> str:
    """Such as `'output0' (7x756)`."""
    return ", ".join(
        f"{name!r} ({'x'.join(str(n) if n > 0 else '?' for n in shape) or 'one value'})"
        for name, shape in shapes.items()
    )
