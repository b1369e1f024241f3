"""The commands that work on the store: `orchestrate engines` and `orchestrate timing`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli import flags
from orchestrator.cli.common import command, subcommands
from orchestrator.cli.console import Console, table
from orchestrator.errors import InputError
from orchestrator.options import OPTIONS
from orchestrator.text import format_bytes
from orchestrator.values import number_in

if TYPE_CHECKING:
    from orchestrator.store.manifest import Manifest
    from orchestrator.store.transfers import TransferResult

app = subcommands("List, verify, share, export and remove stored engines.")
timing_app = subcommands("Export and import the timing caches that make rebuilds quick.")

Engine = Annotated[
    str, typer.Argument(help="An engine's file, the start of its key, or its model.")
]
Archive = Annotated[Path, typer.Argument(help="A zip file.")]
_Found = tuple[list[dict[str, Any]], dict[str, str]]
"""Engines as JSON, and what is wrong with each damaged key."""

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
def list_(
    console: Console,
    remote: Annotated[bool, typer.Option("--remote", help="List the registry's instead.")] = False,
) -> None:
    """List the stored engines, newest first, and report damaged ones."""
    engines, damaged = _in_registry(console) if remote else _in_store(console)
    rows = [_row(engine) for engine in engines]
    place = f" in {console.config.store.registry}" if remote else ""
    console.show(
        {
            "engines": engines,
            "damaged": [{"key": key, "problem": problem} for key, problem in damaged.items()],
        },
        table(_COLUMNS, rows) if rows else f"No engines are stored{place}.",
    )


def _in_store(console: Console) -> _Found:
    from orchestrator.store.engines import Entry
    from orchestrator.store.search import SHORT_KEY

    found = [console.store.verified(entry) for entry in console.store.entries()]
    damaged = {e.folder.name: e.problem for e in found if not isinstance(e, Entry)}
    for key, problem in damaged.items():
        console.reporter.warn(
            f"{key[:SHORT_KEY]} is damaged: {problem}. `orchestrate engines prune` removes it."
        )
    return [_listed(e.manifest, e.engine) for e in found if isinstance(e, Entry)], damaged


def _in_registry(console: Console) -> _Found:
    from orchestrator.store.transfers import registry_of

    registry = registry_of(console.config.store)
    listing = registry.listing()
    for problem in listing.damaged.values():
        console.reporter.warn(problem)
    return [_listed(m, registry.reference(m.key)) for m in listing.manifests], listing.damaged


def _listed(manifest: "Manifest", place: Path | str) -> dict[str, Any]:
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
        "engine": str(place),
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
def push(
    console: Console,
    engines: Annotated[
        list[str] | None, typer.Argument(metavar="ENGINE...", help="Files, keys or models.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Push the whole store.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the registry's copy.")] = False,
) -> None:
    """Push engines to the registry. A build pushes its own.

    \b
    Examples:
      orchestrate engines push yolov4-416
      orchestrate engines push --all
    """
    from orchestrator import api

    if everything == bool(engines):
        raise InputError("It is not clear what to push.", "Name engines, or else give --all.")
    config, listener = console.config_path, console.reporter.listener
    results = api.push_engines(engines or None, force=force, config=config, listener=listener)
    _show_transfers(console, results)


@app.command()
@command
def pull(
    console: Console,
    engines: Annotated[list[str], typer.Argument(metavar="ENGINE...", help="Keys or models.")],
    force: Annotated[bool, typer.Option("--force", help="Replace the store's copy.")] = False,
) -> None:
    """Pull engines from the registry into the store. A build pulls what it needs.

    \b
    Example:
      orchestrate engines pull 3fa9c1d2e4b5
    """
    from orchestrator import api

    config, listener = console.config_path, console.reporter.listener
    results = api.pull_engines(engines, force=force, config=config, listener=listener)
    _show_transfers(console, results)


def _show_transfers(console: Console, results: "list[TransferResult]") -> None:
    from orchestrator.store.search import SHORT_KEY

    rows = [(result.key[:SHORT_KEY], result.model, result.status) for result in results]
    lines = table(("key", "model", "status"), rows) if rows else ["No engines are stored."]
    console.show({"engines": [asdict(result) for result in results]}, lines)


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
