"""`compare --html`: one page, with no script and nothing to fetch."""

from datetime import datetime, timezone
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from orchestrator.files import write_atomically
from orchestrator.tuning import table
from orchestrator.tuning.plot import lay_out
from orchestrator.tuning.results import CompareResult

# A plot that was only scaled down would be unreadable on a phone, so there are two.
PLOT_SIZES = {"wide": (900, 400), "narrow": (350, 440)}

_TEMPLATE = Path(__file__).with_name("page.html.j2")


def write_page(result: CompareResult, out: Path) -> None:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    plots = {name: lay_out(result.variants, *size) for name, size in PLOT_SIZES.items()}
    page = environment.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(
        result=result,
        made=datetime.now(timezone.utc),
        headings=table.headings(result),
        rows=[(row, table.cells(result, row)) for row in result.variants],
        footnotes=table.footnotes(result),
        plots={name: plot for name, plot in plots.items() if plot},
    )
    write_atomically(out, page.encode(errors="replace"))
