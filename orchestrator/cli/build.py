"""`orchestrate build`."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import flags
from orchestrator.cli.common import command
from orchestrator.cli.console import Console


@command
def build(
    console: Console,
    model: flags.Models,
    target: flags.Targets = None,
    *,
    options: flags.BuildOptions,
    models_dir: flags.ModelsDir = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Engines go to DIR/TARGET/.")] = Path(
        "engines"
    ),
    force: Annotated[bool, typer.Option("--force", help="Rebuild, and replace any file.")] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Return once the build runs.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and stop.")] = False,
) -> int:
    """Build and verify engines, each with its manifest.

    \b
    Examples:
      orchestrate build --target xavier-nx --model yolov4-416 --dla 0
      orchestrate build --target rtx --model yolov8n.onnx --preset yolov8
      orchestrate build --target gates --model people --precision int8 --calib frames/
    """
    from orchestrator import api
    from orchestrator.building.results import exit_code_of
    from orchestrator.cli.summaries import describe_builds

    console.on_failure = {"builds": []}
    results = api.build(
        model,
        target or (),
        out=out,
        models_dir=models_dir or (),
        config=console.config_path,
        force=force,
        detach=detach,
        dry_run=dry_run,
        listener=console.reporter.listener,
        prompter=console,
        **options,
    )
    console.show({"builds": [result.to_json() for result in results]}, describe_builds(results))
    for result in results:
        if result.error:
            console.complain(result.error, f"{result.model} for {result.target}")
    return exit_code_of(results)
