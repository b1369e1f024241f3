"""Measures of the accuracy that quantisation loses: mAP, and explained variance."""

from collections.abc import Iterable, Iterator, Sequence

from orchestrator.arrays import Array, Tensors, np
from orchestrator.heads.detections import Detections, GroundTruth, overlaps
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
    figures: dict[str, Metric] = {}
    """Other measures, which the gate does not use."""

    @property
    def summary(self) -> str:
        figures = {self.measure: self, **self.figures}
        return ", ".join(f"{name} {f.fp32:.1f} -> {f.int8:.1f}" for name, f in figures.items())


def accuracy_of(measure: str, images: int, fp32: float, int8: float, **others: Metric) -> Accuracy:
    main = Metric.of(fp32, int8).model_dump()
    return Accuracy(measure=measure, pictures=images, figures=others, **main)


def first_outputs(pairs: OutputPairs) -> Iterator[tuple[Array, Array]]:
    for fp32, int8 in pairs:
        name = next(iter(fp32))
        yield (
            fp32[name],
            np.nan_to_num(int8[name], posinf=1e6, neginf=-1e6).reshape(fp32[name].shape),
        )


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


def average_precision(
    found: Sequence[Detections], truths: Sequence[GroundTruth], *, by_frequency: bool = False
) -> Array | None:
    """COCO's mAP at each IoU from 0.5 to 0.95, in points. `None` if there is nothing to find.

    `by_frequency` weights each class by its count, so that one rare box cannot swing the result.
    """
    wanted = np.concatenate([truth.classes[~(truth.ignored | truth.crowd)] for truth in truths])
    classes, counts = np.unique(wanted, return_counts=True)
    if not classes.size:
        return None
    order = np.argsort(-np.concatenate([each.scores for each in found]), kind="stable")
    found_classes = np.concatenate([each.classes for each in found])[order]
    outcomes = np.hstack([_match(*pair) for pair in zip(found, truths, strict=True)])[:, order]
    areas = [
        [_area_under_curve(row, count) for row in outcomes[:, found_classes == kind]]
        for kind, count in zip(classes, counts, strict=True)
    ]
    return np.asarray(100 * np.average(areas, axis=0, weights=counts if by_frequency else None))


def _match(found: Detections, truth: GroundTruth) -> Array:
    """For each threshold and detection, best first: 1 if right, -1 if wrong, 0 if ignored."""
    thresholds = np.linspace(0.5, 0.95, 10)
    outcomes = np.full((len(thresholds), len(found)), -1, np.int8)
    ious = overlaps(found.boxes, truth.boxes)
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
