import random
import re
from itertools import combinations, product

import pytest

from orchestrator.errors import Blocked
from orchestrator.options import Size
from orchestrator.tuning.page import PLOT_SIZES, write_page
from orchestrator.tuning.plot import lay_out
from orchestrator.tuning.power import PowerState
from orchestrator.tuning.results import CompareResult, Score, VariantResult
from orchestrator.tuning.variants import Variant

VARIANTS = [
    Variant(precision, Size(side, side), core)
    for precision, side, core in product(("fp16", "int8"), (320, 416, 608), (None, 0))
]


def measured(variant, ms, value):
    score = Score("mAP@0.5", value, {}, "labels", None, 10, False)
    return VariantResult(variant, "built", latency_ms=ms, accuracy=score)


@pytest.mark.parametrize("size", PLOT_SIZES.values())
@pytest.mark.parametrize("spread", [0, 0.1, 1])
def test_every_point_has_a_label_of_its_own_inside_the_plot(size, spread):
    draw = random.Random(0).random
    rows = [measured(v, 5 + 50 * spread * draw(), 100 - 60 * spread * draw()) for v in VARIANTS]
    plot = lay_out(rows, *size)
    labels = [point.label for point in plot.points]
    assert all(label and plot.frame.contains(label) for label in labels)
    assert not any(a.overlaps(b) for a, b in combinations(labels, 2))
    assert min(len(plot.x_ticks), len(plot.y_ticks)) >= 2


def test_the_front_skips_a_variant_that_is_slower_and_no_better():
    figures = [(1, 50), (2, 70), (3, 70), (4, 60), (5, 80)]
    plot = lay_out([measured(v, *f) for v, f in zip(VARIANTS, figures, strict=False)], 900, 400)
    assert plot.front == [(plot.points[n].x, plot.points[n].y) for n in (0, 1, 4)]


def test_the_page_escapes_text_fetches_nothing_and_plots_only_what_was_measured(tmp_path):
    text = "<script>alert(1)</script>"
    rows = (
        VariantResult(VARIANTS[0], "blocked", Blocked(text, f"`{text}`")),
        VariantResult(VARIANTS[1], "cached", latency_ms=1.5, notes=(text,)),
    )
    result = CompareResult(text, text, text, PowerState(text, None), rows, (text,))
    write_page(result, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;" in page
    assert not re.search(r"<script|<svg|src=|href=|url\(", page)
    assert "1.500 ms" in page
    assert "not measured" in page
