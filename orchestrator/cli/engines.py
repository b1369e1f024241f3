"""`orchestrate engines`: the store."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.common import command, subcommands
from orchestrator.cli.console import Console, table
from orchestrator.options import OPTIONS
from orchestrator.text import format_bytes

app = subcommands("Look at, check, export and remove stored engines.")

Engine = Annotated[
    str, typer.Argument(help="An engine's file, the start of its key, or its model.")
]


@app.command("list")
@command
def list_(console: Console) -> None:
    """List the stored engines, newest first, and report damaged ones."""
    from orchestrator.store.engines import Entry, Store
    from orchestrator.store.search import SHORT_KEY

    store = Store()
    found = [(isinstance(e, Entry) and store.damage(e)) or e for e in store.entries()]
    engines = [
        {
            "key": entry.manifest.key,
            "model": entry.manifest.model.name,
            "target": entry.manifest.target.name,
            "precision": entry.manifest.build.precision,
            "tensorrt": entry.manifest.fingerprint.tensorrt,
            "accuracy": entry.manifest.check("accuracy").status,
            "size": entry.manifest.engine.size,
            "created": entry.manifest.created.isoformat(timespec="seconds"),
            "engine": str(entry.engine),
        }
        for entry in found
        if isinstance(entry, Entry)
    ]
    damaged = [
        {"key": e.folder.name, "problem": e.problem} for e in found if not isinstance(e, Entry)
    ]
    for entry in damaged:
        console.reporter.warn(
            f"{entry['key'][:SHORT_KEY]} is damaged: {entry['problem']}. "
            "`orchestrate engines prune` removes it."
        )
    columns = ("key", "model", "target", "precision", "tensorrt", "accuracy", "size", "created")
    shown = {"key": lambda key: key[:SHORT_KEY], "size": format_bytes}
    rows = [[shown.get(name, str)(engine[name]) for name in columns] for engine in engines]
    console.show(
        {"engines": engines, "damaged": damaged},
        table(columns, rows) if rows else "No engines are stored.",
    )


@app.command()
@command
def show(console: Console, engine: Engine) -> None:
    """Show an engine's manifest.

    \b
    Example:
      orchestrate engines show engines/rtx/shapes.trt --json
    """
    from orchestrator.cli.summaries import describe_manifest
    from orchestrator.store.engines import Store
    from orchestrator.store.search import find_engine

    manifest, path = find_engine(engine, Store())
    console.show(manifest.model_dump(mode="json"), describe_manifest(manifest, path))


@app.command()
@command
def verify(
    console: Console,
    engine: Engine,
    target: Annotated[
        str | None,
        typer.Option("--target", "-t", help="Where to run it; by default, where it was built."),
    ] = None,
    samples: Annotated[
        Path | None, typer.Option(metavar="DIR", help=OPTIONS["samples"].help)
    ] = None,
) -> int:
    """Hash an engine again, then load it and compare it with its model, where there is a GPU.

    \b
    Example:
      orchestrate engines verify yolov4-416 --target gate-2 --samples frames/
    """
    from orchestrator import api
    from orchestrator.cli.summaries import describe_checks

    checks = api.verify(
        engine,
        target,
        samples=samples,
        config=console.config_path,
        listener=console.reporter.listener,
        prompter=console,
    )
    document = {"checks": {name: check.model_dump() for name, check in checks.items()}}
    console.show(document, [engine, *describe_checks(checks)])
    return int(any(check.status == "failed" for check in checks.values()))


@app.command()
@command
def prune(
    console: Console,
    keep: Annotated[int, typer.Option(min=0, help="How many builds of each variant stay.")] = 1,
    older_than: Annotated[
        float, typer.Option(min=0, max=36500, metavar="DAYS", help="Spare younger ones.")
    ] = 0,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list them.")] = False,
) -> None:
    """Remove damaged and superseded engines from the store. Published files stay.

    \b
    Example:
      orchestrate engines prune --keep 2 --older-than 30
    """
    from orchestrator.store.engines import Store
    from orchestrator.store.search import SHORT_KEY, prunable

    store = Store()
    folders = [entry.folder for entry in prunable(store, keep, older_than)]
    freed = sum(path.stat().st_size for folder in folders for path in folder.glob("*"))
    for folder in () if dry_run else folders:
        store.remove(folder)
    verb = "Would remove" if dry_run else "Removed"
    console.show(
        {"removed": [folder.name for folder in folders], "bytes": freed, "dry_run": dry_run},
        [*(f.name[:SHORT_KEY] for f in folders), f"{verb} {len(folders)}, {format_bytes(freed)}."],
    )


@app.command()
@command
def export(
    console: Console,
    engines: Annotated[
        list[str],
        typer.Argument(metavar="ENGINE...", help="Engines' files, keys or models."),
    ],
    kind: Annotated[
        str, typer.Option("--format", metavar="triton|deepstream", help="What will load them.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets a folder for each model.")],
    names: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Class names, one a line.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace files that you wrote or changed.")
    ] = False,
) -> None:
    """Write a Triton model repository, or configs for DeepStream's nvinfer.

    \b
    Examples:
      orchestrate engines export yolov4-416 googlenet --format triton --out repository
      orchestrate engines export yolov4-416 --format deepstream --out nvinfer --names coco.names
    """
    from orchestrator import api

    results = api.export_engines(engines, kind, out, names=names, force=force)
    lines = []
    for result in results:
        for warning in result.warnings:
            console.reporter.about(result.name).warn(warning)
        lines += [f"Exported {result.folder}", *(f"  {step}" for step in result.next_steps)]
    console.show({"exports": [asdict(result) for result in results]}, lines)
