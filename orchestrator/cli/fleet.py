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
Health = Annotated[bool, typer.Option("--health", help="Run each `health` command now.")]
DeployPath = Annotated[
    str | None, typer.Option("--path", metavar="PATH", help="Only the deployments of this path.")
]


@app.command()
@command
def status(
    console: Console,
    limit: Limit = None,
    check: Annotated[bool, typer.Option("--check", help="Exit 0 only if all is current.")] = False,
    health: Health = False,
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

    found = fleet.status(
        limit or (), rehash=rehash, health=health, parallel=parallel, **console.api_arguments
    )
    console.show(found.to_json(), describe_status(found))
    return found.exit_code if check else 0


@app.command()
@command
def refresh(
    console: Console,
    limit: Limit = None,
    label: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A name for the release.")
    ] = None,
    canary: Annotated[
        list[str] | None, typer.Option(metavar="HOST", help="Try it here first; repeatable.")
    ] = None,
    dry_run: flags.DryRun = False,
    allow_tensor_changes: Annotated[
        bool, typer.Option("--allow-tensor-changes", help="Deploy engines whose tensors differ.")
    ] = False,
    allow_removals: Annotated[
        bool, typer.Option("--allow-removals", help="Do not ask before removing a live engine.")
    ] = False,
    take_over: Annotated[
        bool, typer.Option("--take-over", help="Replace what another project or host deployed.")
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
      orchestrate fleet refresh --label v2 --canary gate-1
      orchestrate fleet refresh --limit gates --wave 5 --bandwidth 20Mbit/s
    """
    from orchestrator import fleet
    from orchestrator.cli.fleet_summaries import describe_result

    result = fleet.refresh(
        limit or (),
        label=label,
        canary=canary or (),
        dry_run=dry_run,
        allow_tensor_changes=allow_tensor_changes,
        allow_removals=allow_removals or not console.can_ask,
        take_over=take_over,
        retry_held=retry_held,
        rehash=rehash,
        parallel=parallel,
        wave=wave,
        max_failures=max_failures,
        bandwidth=bandwidth,
        build_on_devices=build_on_devices,
        **console.api_arguments,
    )
    console.show(result.to_json(), describe_result(result, "Release"))
    return result.exit_code


@app.command()
@command
def rollback(
    console: Console,
    limit: Limit = None,
    to: Annotated[
        str | None, typer.Option(metavar="RELEASE", help="Go to this label or id instead.")
    ] = None,
    path: DeployPath = None,
    dry_run: flags.DryRun = False,
    further: Annotated[
        bool, typer.Option("--further", help="Withdraw the newest release that still runs.")
    ] = False,
    parallel: Parallel = None,
) -> int:
    """Withdraw the last release, and take the devices that run it back. Nothing is built or sent.

    \b
    Examples:
      orchestrate fleet rollback
      orchestrate fleet rollback --to v1 --path /opt/engines
    """
    from orchestrator import fleet
    from orchestrator.cli.fleet_summaries import describe_result

    result = fleet.rollback(
        limit or (),
        to=to,
        path=path,
        dry_run=dry_run,
        further=further,
        parallel=parallel,
        **console.api_arguments,
    )
    console.show(
        result.to_json(), describe_result(result, "To be withdrawn" if dry_run else "Withdrawn")
    )
    return result.exit_code


@app.command()
@command
def releases(
    console: Console, limit: Limit = None, path: DeployPath = None, parallel: Parallel = None
) -> None:
    """List the releases, each with its label, author, commit and devices.

    \b
    Example:
      orchestrate fleet releases
    """
    from orchestrator import fleet
    from orchestrator.cli.fleet_summaries import describe_releases

    found = fleet.releases(limit or (), path=path, parallel=parallel, **console.api_arguments)
    console.show(found.to_json(), describe_releases(found))


@app.command()
@command
def report(
    console: Console,
    out: Annotated[Path, typer.Option(dir_okay=False, help="The page.")] = Path("fleet.html"),
    limit: Limit = None,
    health: Health = False,
    parallel: Parallel = None,
) -> None:
    """Write one HTML page: devices by models, with staleness, latency, accuracy and DLA share.

    \b
    Example:
      orchestrate fleet report --out fleet.html
    """
    from orchestrator import fleet

    found = fleet.status(limit or (), health=health, parallel=parallel, **console.api_arguments)
    page = fleet.report(found, out)
    console.show({"report": str(page), "counts": found.counts}, str(page))
