"""`orchestrate fleet`: what devices have, and bringing them up to date."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import flags
from orchestrator.cli.common import command, subcommands
from orchestrator.cli.console import Console

app = subcommands("Keep the engines on many devices up to date.")

Limit = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Only this host or group; repeatable.")
]
Parallel = Annotated[int | None, typer.Option(metavar="N", help="Hosts to contact at once.")]
Rehash = Annotated[
    bool, typer.Option("--rehash", help="Hash every live file, even those that look unchanged.")
]


@app.command()
@command
def status(
    console: Console,
    limit: Limit = None,
    check: Annotated[bool, typer.Option("--check", help="Exit 0 only if all is current.")] = False,
    rehash: Rehash = False,
    parallel: Parallel = None,
) -> int:
    """Show which engines are current, and why the others are not. This changes nothing.

    \b
    Example:
      orchestrate fleet status --limit gates --check
    """
    from orchestrator import fleet
    from orchestrator.cli.fleet_summaries import describe_status

    found = fleet.status(limit or (), rehash=rehash, parallel=parallel, **console.api_arguments)
    console.show(found.to_json(), describe_status(found))
    return found.exit_code if check else 0


@app.command()
@command
def refresh(
    console: Console,
    limit: Limit = None,
    dry_run: flags.DryRun = False,
    allow_tensor_changes: Annotated[
        bool, typer.Option("--allow-tensor-changes", help="Deploy engines whose tensors differ.")
    ] = False,
    retry_held: Annotated[
        bool, typer.Option("--retry-held", help="Deploy a release that failed or was rolled back.")
    ] = False,
    rehash: Rehash = False,
    parallel: Parallel = None,
    wave: Annotated[int | None, typer.Option(metavar="N", help="Devices in a wave.")] = None,
    max_failures: Annotated[
        int | None, typer.Option(metavar="N", help="Halt once this many devices have failed.")
    ] = None,
    bandwidth: Annotated[
        str | None, typer.Option(metavar="RATE", help="Cap all transfers together: 5MB/s.")
    ] = None,
    build_on_devices: Annotated[
        bool | None, typer.Option(help="Whether devices build where no builder answers.")
    ] = None,
) -> int:
    """Build each needed engine once, and roll it out: canaries first, then waves.

    \b
    Examples:
      orchestrate fleet refresh --dry-run
      orchestrate fleet refresh --limit gates --wave 5 --bandwidth 20Mbit/s
    """
    from orchestrator import fleet
    from orchestrator.cli.fleet_summaries import describe_result

    result = fleet.refresh(
        limit or (),
        dry_run=dry_run,
        allow_tensor_changes=allow_tensor_changes,
        retry_held=retry_held,
        rehash=rehash,
        parallel=parallel,
        wave=wave,
        max_failures=max_failures,
        bandwidth=bandwidth,
        build_on_devices=build_on_devices,
        **console.api_arguments,
    )
    console.show(result.to_json(), describe_result(result))
    return result.exit_code


@app.command()
@command
def rollback(
    console: Console,
    limit: Limit = None,
    dry_run: flags.DryRun = False,
    further: Annotated[
        bool, typer.Option("--further", help="Include devices that were already rolled back.")
    ] = False,
    parallel: Parallel = None,
) -> int:
    """Return to the previous release, with no build or transfer, and hold the one that was live.

    \b
    Example:
      orchestrate fleet rollback --limit gate-1
    """
    from orchestrator import fleet
    from orchestrator.cli.fleet_summaries import describe_result

    result = fleet.rollback(
        limit or (), dry_run=dry_run, further=further, parallel=parallel, **console.api_arguments
    )
    console.show(result.to_json(), describe_result(result))
    return result.exit_code


@app.command()
@command
def report(
    console: Console,
    out: Annotated[Path, typer.Option(dir_okay=False, help="The page.")] = Path("fleet.html"),
    limit: Limit = None,
    parallel: Parallel = None,
) -> None:
    """Write one HTML page: devices by models, with staleness, latency, accuracy and DLA share.

    \b
    Example:
      orchestrate fleet report --out fleet.html
    """
    from orchestrator import fleet

    found = fleet.status(limit or (), parallel=parallel, **console.api_arguments)
    page = fleet.report(found, out)
    console.show({"report": str(page), "counts": found.counts}, str(page))
