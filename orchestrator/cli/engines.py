"""The commands that work on the store: `orchestrate engines` and `orchestrate timing`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli import flags
from orchestrator.cli.common import command, subcommands
from orchestrator.cli.console import Console, table
from orchestrator.options import OPTIONS
from orchestrator.text import format_bytes
from orchestrator.values import number_in

if TYPE_CHECKING:
    from orchestrator.store.engines import Entry

app = subcommands("List, verify, export and remove stored engines.")
timing_app = subcommands("Export and import the timing caches that make rebuilds quick.")

Engine = Annotated[
    str, typer.Argument(help="An engine's file, the start of its key, or its model.")
]
Archive = Annotated[Path, typer.Argument(help="A zip file.")]

_COLUMNS = (
    "key",
    "model",
    "target",
    "precision",
    "tensorrt",
    "accuracy",
    "size",
    "input",
    "latency",
    "created",
)


@app.command("list")
@command
def list_(console: Console) -> None:
    """List the stored engines, newest first, and report damaged ones."""
    from orchestrator.store.engines import Entry
    from orchestrator.store.search import SHORT_KEY

    found = [console.store.verified(entry) for entry in console.store.entries()]
    engines = [_listed(entry) for entry in found if isinstance(entry, Entry)]
    damaged = [
        {"key": e.folder.name, "problem": e.problem} for e in found if not isinstance(e, Entry)
    ]
    for entry in damaged:
        console.reporter.warn(
            f"{entry['key'][:SHORT_KEY]} is damaged: {entry['problem']}. "
            "`orchestrate engines prune` removes it."
        )
    rows = [_row(engine) for engine in engines]
    console.show(
        {"engines": engines, "damaged": damaged},
        table(_COLUMNS, rows) if rows else "No engines are stored.",
    )


def _listed(entry: "Entry") -> dict[str, Any]:
    manifest = entry.manifest
    return {
        "key": manifest.key,
        "model": manifest.model.name,
        "target": manifest.target.name,
        "precision": manifest.build.precision,
        "dla_core": manifest.build.dla_core,
        "tensorrt": manifest.fingerprint.tensorrt,
        "accuracy": manifest.check("accuracy").status,
        "size": manifest.engine.size,
        "input_shapes": [t.shape for t in manifest.engine.tensors if t.direction == "input"],
        "latency_ms": number_in(manifest.check("latency").figures, "median_ms"),
        "created": manifest.created.isoformat(timespec="seconds"),
        "engine": str(entry.engine),
    }


def _row(engine: dict[str, Any]) -> list[object]:
    from orchestrator.store.search import SHORT_KEY

    latency, core = engine["latency_ms"], engine["dla_core"]
    cells = engine | {
        "key": engine["key"][:SHORT_KEY],
        "precision": engine["precision"] + ("" if core is None else f"-dla{core}"),
        "size": format_bytes(engine["size"]),
        "input": ",".join("x".join(map(str, shape)) for shape in engine["input_shapes"]),
        "latency": None if latency is None else f"{latency:.4g} ms",
    }
    return [cells[name] for name in _COLUMNS]


@app.command()
@command
def show(console: Console, engine: Engine) -> None:
    """Show an engine's manifest.

    \b
    Example:
      orchestrate engines show engines/rtx/shapes.trt --json
    """
    from orchestrator.cli.summaries import describe_manifest
    from orchestrator.store.search import find_engine

    manifest, path = find_engine(engine, console.store)
    console.show(manifest.model_dump(mode="json"), describe_manifest(manifest, path))


@app.command()
@command
def verify(
    console: Console,
    engine: Engine,
    target: flags.OneTarget = None,
    samples: Annotated[
        Path | None, typer.Option(metavar="DIR", help=OPTIONS["samples"].help)
    ] = None,
) -> int:
    """Hash an engine again, then load it and compare it with its model, where there is a GPU.

    It runs where it was built, unless --target names another host.

    \b
    Example:
      orchestrate engines verify yolov4-416 --target gate-2 --samples frames/
    """
    from orchestrator import api
    from orchestrator.cli.summaries import describe_checks

    checks = api.verify(engine, target, samples=samples, **console.api_arguments)
    document = {"checks": {name: check.model_dump() for name, check in checks.items()}}
    console.show(document, [engine, *describe_checks(checks)])
    return int(any(check.status == "failed" for check in checks.values()))


@app.command()
@command
def prune(
    console: Console,
    keep: Annotated[int, typer.Option(min=0, help="Builds to keep of each variant.")] = 1,
    older_than: Annotated[
        float, typer.Option(min=0, max=36500, metavar="DAYS", help="Keep any that are newer.")
    ] = 0,
    dry_run: flags.DryRun = False,
) -> None:
    """Remove damaged and superseded engines from the store. Published files stay.

    \b
    Example:
      orchestrate engines prune --keep 2 --older-than 30
    """
    from orchestrator.store.search import SHORT_KEY, prunable

    folders = [entry.folder for entry in prunable(console.store, keep, older_than)]
    freed = sum(path.stat().st_size for folder in folders for path in folder.glob("*"))
    for folder in () if dry_run else folders:
        console.store.remove(folder)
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
        list[str], typer.Argument(metavar="ENGINE...", help="Files, keys or models.")
    ],
    kind: Annotated[
        str,
        typer.Option("--format", metavar="python|triton|deepstream", help="What will load them."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets a folder for each model.")],
    names: Annotated[Path | None, typer.Option(metavar="FILE", help=OPTIONS["names"].help)] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace files that you wrote or changed.")
    ] = False,
) -> None:
    """Write an engine with the Python runtime, or for Triton, or for DeepStream's nvinfer.

    \b
    Examples:
      orchestrate engines export yolov4-416 --format python --out app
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


@timing_app.command("export")
@command
def export_timing(console: Console, archive: Archive) -> None:
    """Write the timing caches of every fingerprint to one file.

    \b
    Example:
      orchestrate timing export timing.zip
    """
    count = console.store.timing_caches.export_to(archive)
    console.show({"caches": count, "archive": str(archive)}, f"Wrote {count} to {archive}.")


@timing_app.command("import")
@command
def import_timing(console: Console, archive: Archive) -> None:
    """Add exported timing caches. The next build merges them with its own.

    \b
    Example:
      orchestrate timing import timing.zip
    """
    count = console.store.timing_caches.import_from(archive)
    console.show({"caches": count, "archive": str(archive)}, f"Added {count} from {archive}.")
