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
    precision: flags.Precision = None,
    dla: flags.Dla = None,
    dla_strict: flags.DlaStrict = None,
    weights: flags.Weights = None,
    size: flags.Size = None,
    batch: flags.Batch = None,
    shape: flags.Shapes = None,
    preset: flags.Preset = None,
    names: flags.Names = None,
    pipeline_config: flags.PipelineConfig = None,
    raw_outputs: flags.RawOutputs = None,
    calib: flags.Calib = None,
    samples: flags.Samples = None,
    labels: flags.Labels = None,
    max_drop: flags.MaxDrop = None,
    route: flags.Route = None,
    decode: flags.Decode = None,
    generation: flags.Generation = None,
    image: flags.Image = None,
    runner: flags.Runner = None,
    via: flags.Via = None,
    workspace: flags.Workspace = None,
    optimization_level: flags.OptimizationLevel = None,
    tactic_sources: flags.TacticSources = None,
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
    given = flags.build_options(locals())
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
        **given,
    )
    console.show({"builds": [result.to_json() for result in results]}, describe_builds(results))
    for result in results:
        if result.error:
            console.complain(result.error, f"{result.model} for {result.target}")
    return exit_code_of(results)
