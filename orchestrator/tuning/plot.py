"""Laying out a scatter plot of accuracy against latency. The page's template draws it."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.tuning.results import VariantResult

LEFT, TOP, RIGHT, BOTTOM = 50, 14, 14, 46
CHARACTER, LINE = 7.3, 15
"""The size of a label's characters, which are monospaced and 12 pixels high."""
MARKER = 7
LONGEST_LEADER = 16 * (LINE + 1)
CROSSING_COST = 100
"""A label goes this many pixels further, rather than have its line cross something."""
LABEL_ORDERS = 12
TICK_SPACING = 70
SMALLEST_SPAN = 2
"""In points of accuracy, so that noise does not fill the plot."""


class Rectangle(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: "Rectangle") -> bool:
        across = self.left < other.right and other.left < self.right
        return across and self.top < other.bottom and other.top < self.bottom

    def contains(self, other: "Rectangle") -> bool:
        across = self.left <= other.left and other.right <= self.right
        return across and self.top <= other.top and other.bottom <= self.bottom

    def nearest_to(self, x: float, y: float) -> tuple[float, float]:
        return min(max(x, self.left), self.right), min(max(y, self.top), self.bottom)


@dataclass(frozen=True)
class PlotPoint:
    row: VariantResult
    x: float
    y: float
    label: Rectangle | None
    """`None` if there is no room for it."""


@dataclass(frozen=True)
class Plot:
    width: int
    height: int
    frame: Rectangle
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    points: list[PlotPoint]
    front: list[tuple[float, float]]
    """The points that no other is both as fast as and more accurate than, the fastest first."""


def lay_out(rows: Sequence[VariantResult], width: int, height: int) -> Plot | None:
    """`None` if no variant has both figures."""
    measured = [
        (row, row.latency_ms, row.accuracy.value)
        for row in rows
        if row.latency_ms is not None and row.accuracy
    ]
    if not measured:
        return None
    _, latencies, scores = zip(*measured, strict=True)
    frame = Rectangle(LEFT, TOP, width - RIGHT, height - BOTTOM)
    x_axis = _Axis(0, 1.08 * max(latencies) or 1, frame.left, frame.right)
    span = max(SMALLEST_SPAN, max(scores) - min(scores))
    top = min(100, (min(scores) + max(scores) + span) / 2)
    y_axis = _Axis(top - 1.12 * span, top + 0.12 * span, frame.bottom, frame.top)
    places = [(x_axis.place(ms), y_axis.place(score)) for _, ms, score in measured]

    widths = [CHARACTER * len(row.variant.name) + 4 for row, _, _ in measured]
    # An early label can shut a later one out, so several orders are tried.
    shuffler, count = random.Random(0), len(places)
    orders = (shuffler.sample(range(count), count) for _ in range(LABEL_ORDERS))
    _, labels = min((_place_labels(places, widths, o, frame) for o in orders), key=lambda r: r[0])
    points = [PlotPoint(row, *places[n], labels.get(n)) for n, (row, _, _) in enumerate(measured)]
    front: list[tuple[float, float]] = []
    for x, y in sorted(places):
        if not front or y < front[-1][1]:
            front.append((x, y))
    return Plot(width, height, frame, x_axis.ticks(), y_axis.ticks(most=100), points, front)


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float
    end: float

    def place(self, value: float) -> float:
        fraction = (value - self.low) / (self.high - self.low)
        return round(self.start + fraction * (self.end - self.start), 1)

    def ticks(self, most: float = math.inf) -> list[tuple[float, str]]:
        rough = (self.high - self.low) * TICK_SPACING / abs(self.end - self.start)
        power = 10.0 ** math.floor(math.log10(rough))
        step = min((n * power for n in (1, 2, 5, 10)), key=lambda n: abs(math.log(n / rough)))
        first, last = math.ceil(max(self.low, 0) / step), math.floor(min(self.high, most) / step)
        return [(self.place(n * step), f"{n * step:g}") for n in range(first, last + 1)]


def _place_labels(
    places: Sequence[tuple[float, float]],
    widths: Sequence[float],
    order: Sequence[int],
    frame: Rectangle,
) -> tuple[float, dict[int, Rectangle]]:
    """Give each point in turn its best free spot. Return the total cost, and the labels."""
    taken = [_square(x, y, MARKER) for x, y in places]
    total, labels = 0.0, {}
    for number in order:
        x, y = places[number]
        others = [each for each in taken if not each.overlaps(_square(x, y, MARKER))]
        least = 10.0 * CROSSING_COST  # That of having no label.
        for spot in _spots(x, y, widths[number]):
            if (cost := math.dist((x, y), spot.nearest_to(x, y))) >= least - 1:
                break
            if frame.contains(spot) and not any(map(spot.overlaps, taken)):
                crosses = any(dot.overlaps(e) for dot in _leader(x, y, spot) for e in others)
                if (cost := cost + CROSSING_COST * crosses) < least:
                    least, labels[number] = cost, spot
        total += least
        if label := labels.get(number):
            taken += [label, *_leader(x, y, label)]
    return total, labels


def _leader(x: float, y: float, label: Rectangle) -> Iterator[Rectangle]:
    """Dots along the line from a point to its label."""
    end_x, end_y = label.nearest_to(x, y)
    length = math.hypot(end_x - x, end_y - y)
    for step in range(MARKER, round(length), 4):
        yield _square(x + (end_x - x) * step / length, y + (end_y - y) * step / length, 2)


def _square(x: float, y: float, radius: float) -> Rectangle:
    return Rectangle(x - radius, y - radius, x + radius, y + radius)


def _spots(x: float, y: float, width: float) -> list[Rectangle]:
    """Where a point's label could go: beside it, or above or below it. The nearest is first."""
    gaps = range(MARKER + 1, LONGEST_LEADER // 4, LINE)
    lefts = [left for gap in gaps for left in (x + gap, x - gap - width)] + [x - width / 2]
    tops = [y - LINE / 2 + shift for shift in range(-LONGEST_LEADER, LONGEST_LEADER, LINE + 1)]
    spots = [
        Rectangle(*(round(n, 1) for n in (left, top, left + width, top + LINE)))
        for left in lefts
        for top in tops
    ]
    return sorted(spots, key=lambda spot: round(math.dist((x, y), spot.nearest_to(x, y))))
