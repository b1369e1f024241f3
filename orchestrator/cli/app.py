"""The tree of commands."""

from typing import Annotated

import typer

from orchestrator.cli import engines, fleet, images, jobs, models, run, targets, tuning
from orchestrator.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"orchestrate {__version__}")
        raise typer.Exit


@app.callback()
def orchestrate(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Build, verify and roll out TensorRT engines for Jetson boards and GPU hosts.

    \b
    Examples:
      orchestrate fetch yolov4
      orchestrate targets add gate-1 ssh://nvidia@gate-1.local
      orchestrate build --target xavier-nx --model yolov4-416 --dla 0
      orchestrate fleet refresh
    """


app.command()(models.build)
app.command()(models.convert)
app.command()(models.check)
app.command()(run.run)
app.command()(tuning.compare)
app.command()(tuning.profile)
app.command()(models.fetch)
app.command()(targets.doctor)
app.add_typer(targets.app, name="targets")
app.add_typer(images.app, name="images")
app.add_typer(engines.app, name="engines")
app.add_typer(jobs.app, name="jobs")
app.add_typer(fleet.app, name="fleet")
app.add_typer(engines.timing_app, name="timing")
