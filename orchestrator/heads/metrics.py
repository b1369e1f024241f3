"""Measures of the accuracy that quantisation loses: mAP, and explained variance."""

from collections.abc import Iterable, Iterator, Sequence

from orchestrate_runtime.detections import Detections
from orchestrate_runtime.nms import overlaps
from orchestrator.arrays import Array, Tensors, np
from orchestrator.heads.detections import GroundTruth
from orchestrator.values import Record

OutputPairs = Iterable[tuple[Tensors, Tensors]]
"""For each image, the FP32 outputs and the quantised ones."""


class Metric(Record):
    """One measure, in points out of 100, of the FP32 graph and of the quantised network."""

    fp32: float
    int8: float
    drop: float

    @classmethod
    def of(cls, fp32: float, int8: float) -> "Metric":
        return cls(fp32=round(fp32, 3), int8=round(int8, 3), drop=round(fp32 - int8, 3))


class Accuracy(Metric):
    measure: str
    pictures: int
    objects: int | None = None
    """How many there were to find, for a measure that counts objects."""
    figures: dict[str, Metric] = {}
    """Other measures, which the gate does not use."""

    @property
    def summary(self) -> str:
        figures = {self.measure: self, **self.figures}
        return ", ".join(f"{name} {f.fp32:.1f} -> {f.int8:.1f}" for name, f in figures.items())


def accuracy_of(measure: str, images: int, fp32: float, int8: float, **others: Metric) -> Accuracy:
    main = Metric.of(fp32, int8).model_dump()
    return Accuracy(measure=measure, pictures=images, figures=others, **main)


def worst_of(*measured: Accuracy | None) -> Accuracy | None:
    """The one that drops most, or the first of equals. The others become its `figures`."""
    if not (found := [each for each in measured if each]):
        return None
    worst = max(found, key=lambda each: each.drop)
    figures = {e.measure: Metric.of(e.fp32, e.int8) for e in found if e is not worst}
    for each in found:
        figures |= each.figures
    return worst.model_copy(update={"figures": figures})


def finite_like(fp32: Tensors, int8: Tensors) -> Tensors:
    """The quantised outputs in FP32's order and shapes, with NaN and infinities replaced."""
    return {
        name: np.nan_to_num(int8[name], posinf=1e6, neginf=-1e6).reshape(tensor.shape)
        for name, tensor in fp32.items()
    }


def first_outputs(pairs: OutputPairs) -> Iterator[tuple[Array, Array]]:
    for fp32, int8 in pairs:
        name = next(iter(fp32))
        yield fp32[name], finite_like({name: fp32[name]}, int8)[name]


def squared(values: Array) -> float:
    return float(np.square(values, dtype=float).sum())


def explained_variance(pairs: OutputPairs) -> Accuracy | None:
    """That of the worst output. An error of a tenth of its standard deviation costs one point."""
    sums: dict[str, Array] = {}
    images = 0
    for fp32, int8 in pairs:
        images += 1
        for name, tensor in fp32.items():
            exact = tensor.astype(float).ravel()
            row = [exact.size, exact.sum(), squared(exact), squared(int8[name].ravel() - exact)]
            sums[name] = sums.get(name, 0) + np.array(row)
    shares = [
        float(np.nan_to_num(1 - error / variance).clip(min=0))
        for count, total, squares, error in sums.values()
        if (variance := squares - total**2 / count) > 1e-9 * squares
    ]
    return (
        accuracy_of("FP32's variance explained", images, 100, 100 * min(shares)) if shares else None
    )


class MeanAveragePrecision:
    """mAP before and after quantisation. It takes an image at a time, and keeps no masks."""

    def __init__(self, prefix: str, *, labelled: bool) -> None:
        self._prefix, self._labelled = prefix, labelled
        self._truths: list[GroundTruth] = []
        self._found: tuple[list[Detections], ...] = ([], [])
        self._ious: tuple[list[Array], ...] = ([], [])

    def add(self, truth: GroundTruth, *sides: tuple[Detections, Array]) -> None:
        """FP32's and then INT8's detections, each with their overlaps with `truth`."""
        self._truths.append(truth)
        for side, (found, ious) in enumerate(sides):
            self._found[side].append(Detections(found.boxes, found.scores, found.classes))
            self._ious[side].append(ious)

    def accuracy(self) -> Accuracy | None:
        if not self._truths:
            return None
        before, after = (
            average_precision(found, self._truths, ious, by_frequency=not self._labelled)
            for found, ious in zip(self._found, self._ious, strict=True)
        )
        if before is None or after is None or not (self._labelled or before[0]):
            return None
        others = {f"{self._prefix}mAP@0.5:0.95": Metric.of(before.mean(), after.mean())}
        against = "" if self._labelled else " against FP32's detections"
        measure = f"{self._prefix}mAP@0.5{against}"
        objects = sum(int((~(each.ignored | each.crowd)).sum()) for each in self._truths)
        accuracy = accuracy_of(measure, len(self._truths), before[0], after[0], **others)
        return accuracy.model_copy(update={"objects": objects})


def average_precision(
    found: Sequence[Detections],
    truths: Sequence[GroundTruth],
    ious: Sequence[Array] | None = None,
    *,
    by_frequency: bool = False,
) -> Array | None:
    """COCO's mAP at each IoU from 0.5 to 0.95, in points. `None` if there is nothing to find.

    `ious` has each image's overlaps, if they are not those of the boxes.
    `by_frequency` weights each class by its count, so that one rare box cannot swing the result.
    """
    wanted = np.concatenate([truth.classes[~(truth.ignored | truth.crowd)] for truth in truths])
    classes, counts = np.unique(wanted, return_counts=True)
    if not classes.size:
        return None
    order = np.argsort(-np.concatenate([each.scores for each in found]), kind="stable")
    found_classes = np.concatenate([each.classes for each in found])[order]
    ious = ious or [overlaps(d.boxes, t.boxes) for d, t in zip(found, truths, strict=True)]
    outcomes = np.hstack([_match(*each) for each in zip(found, truths, ious, strict=True)])[
        :, order
    ]
    areas = [
        [_area_under_curve(row, count) for row in outcomes[:, found_classes == kind]]
        for kind, count in zip(classes, counts, strict=True)
    ]
    return np.asarray(100 * np.average(areas, axis=0, weights=counts if by_frequency else None))


def _match(found: Detections, truth: GroundTruth, ious: Array) -> Array:
    """For each threshold and detection, best first: 1 if right, -1 if wrong, 0 if ignored."""
    thresholds = np.linspace(0.5, 0.95, 10)
    outcomes = np.full((len(thresholds), len(found)), -1, np.int8)
    ious = ious.copy()
    if truth.crowd.any():
        ious[:, truth.crowd] = _shares_inside(found.boxes, truth.boxes[truth.crowd])
    ious[found.classes[:, None] != truth.classes] = 0
    scored = ~(truth.ignored | truth.crowd)
    taken = np.zeros((len(thresholds), len(truth.classes)), bool)
    for index in np.flatnonzero((ious >= thresholds[0]).any(axis=1)):
        free = (ious[index] >= thresholds[:, None]) & (~taken | truth.crowd)
        levels = np.flatnonzero(free.any(axis=1))
        best = ((ious[index] + scored) * free[levels]).argmax(axis=1)
        taken[levels, best] = True
        outcomes[levels, index] = scored[best]
    return outcomes


def _shares_inside(boxes: Array, regions: Array) -> Array:
    low, high = boxes[:, None, :2], boxes[:, None, 2:]
    shared = (np.minimum(high, regions[:, 2:]) - np.maximum(low, regions[:, :2])).clip(min=0)
    return np.asarray(shared.prod(axis=-1) / (high - low).prod(axis=-1).clip(min=1e-12))


def _area_under_curve(outcomes: Array, wanted: int) -> float:
    right = np.cumsum(outcomes[outcomes != 0] > 0)
    precision = right / np.arange(1, len(right) + 1)
    best_from_here = np.maximum.accumulate(np.append(precision, 0)[::-1])[::-1]
    return float(best_from_here[np.searchsorted(right / wanted, np.linspace(0, 1, 101))].mean())
