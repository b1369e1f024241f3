"""`orchestrate compare` and `orchestrate profile`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli import flags
from orchestrator.cli.common import command
from orchestrator.cli.console import Console, table
from orchestrator.cli.engines import Engine

if TYPE_CHECKING:
    from orchestrator.tuning.results import CompareResult, ProfileResult

SHOWN_LAYERS = 20


@command
def compare(
    console: Console,
    model: flags.Model,
    target: flags.RequiredTarget,
    *,
    precision: flags.Precisions = None,
    size: flags.Sizes = None,
    dla: flags.DlaCores = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a page, with a plot.")
    ] = None,
    options: flags.SharedOptions,
    models_dir: flags.ModelsDir = None,
    force: Annotated[bool, typer.Option("--force", help="Rebuild every variant.")] = False,
) -> int:
    """Build variants of a model, and compare their speed, memory and accuracy.

    Every combination of --precision, --size and --dla is built into the store. Accuracy needs
    --samples, and is mAP against --labels if those are given.

    \b
    Examples:
      orchestrate compare --model yolov4 --target gate-1 --size 416 --size 608 --samples frames/
      orchestrate compare --model people --target gate-1 --dla none --dla 0 --html people.html
    """
    from orchestrator import api

    result = api.compare(
        model,
        target,
        precision=precision,
        size=size,
        dla=dla,
        html=html,
        models_dir=models_dir or (),
        force=force,
        **console.api_arguments,
        **options,
    )
    page = str(html.absolute()) if html else None
    lines = [*_describe_comparison(result), *([f"Wrote {page}."] if page else [])]
    console.show(result.to_json() | {"html": page}, lines)
    for row in result.variants:
        if row.error and row.error.exit_code == result.exit_code:
            console.print_error(row.error, row.variant.name)
    return result.exit_code


@command
def profile(
    console: Console,
    engine: Engine,
    target: flags.OneTarget = None,
    every: Annotated[
        bool, typer.Option("--all", help=f"List every layer, not the slowest {SHOWN_LAYERS}.")
    ] = False,
) -> None:
    """Show an engine's time by layer, and the share that is lost to reformatting.

    It runs where it was built, unless --target names another host.

    \b
    Example:
      orchestrate profile engines/gate-1/yolov4-416.trt
    """
    from orchestrator import api

    result = api.profile(engine, target, **console.api_arguments)
    console.show(result.to_json(), _describe_profile(result, None if every else SHOWN_LAYERS))


def _title(result: "CompareResult | ProfileResult") -> str:
    return f"{result.model} on {result.target}" + (f" ({result.gpu})" if result.gpu else "")


def _describe_comparison(result: "CompareResult") -> Iterator[str]:
    from orchestrator.tuning.table import cells, footnotes, headings

    rows = result.variants
    heading, *lines = table(
        ["variant", "status", *headings(result)],
        [[row.variant.name, row.status, *cells(result, row)] for row in rows],
    )
    yield from (_title(result), heading)
    # A reason takes the place of the figures, and its further lines go under it.
    start = heading.index("LATENCY")
    for row, line in zip(rows, lines, strict=True):
        first, *rest = str(row.error).splitlines() if row.error else [line[start:], *row.notes]
        yield line[:start] + first
        yield from (" " * start + text for text in rest)
    yield from footnotes(result)


def _describe_profile(result: "ProfileResult", limit: int | None) -> Iterator[str]:
    def figures(ms: float) -> tuple[str, str]:
        return f"{ms:.4f} ms", f"{result.share_of(ms):.1%}"

    slowest = sorted(result.layers, key=lambda layer: -layer.ms)
    shown = slowest[:limit]
    rows: list[tuple[str, ...]] = [
        (*figures(x.ms), x.precision or "unknown", x.device or "unknown", x.name) for x in shown
    ]
    if rest := slowest[len(shown) :]:
        others = f"{len(rest)} more, which --all lists"
        rows.append((*figures(sum(layer.ms for layer in rest)), "", "", others))
    yield _title(result)
    yield from table(("time", "share", "precision", "device", "layer"), rows)
    whole = "" if result.latency_ms is None else f" A whole run takes {result.latency_ms:.3f} ms."
    yield f"The layers take {result.total_ms:.3f} ms under the profiler.{whole}"
    yield "Reformatting takes {}, or {} of the layers' time.".format(*figures(result.reformat_ms))
    if result.power:
        yield result.power.summary
    yield from result.notes
