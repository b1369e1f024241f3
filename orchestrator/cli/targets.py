"""`orchestrate targets`: the hosts in orchestrate.toml."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.common import command, subcommands
from orchestrator.cli.console import Console, table

if TYPE_CHECKING:
    from orchestrator.config.hosts import Host
    from orchestrator.config.load import Config
    from orchestrator.remote.targets import Resolved

app = subcommands("List, add, remove and probe the machines that build.")


@app.command("list")
@command
def list_(
    console: Console,
    boards: Annotated[bool, typer.Option("--boards", help="List the board types instead.")] = False,
) -> None:
    """List the hosts in orchestrate.toml, without contacting them.

    \b
    Examples:
      orchestrate targets list
      orchestrate targets list --boards
    """
    if boards:
        _list_boards(console)
        return
    config = console.config
    hosts = [_summary(host, config) for host in config.hosts.values()]
    rows = [
        (
            host.name,
            host.ssh,
            host.board,
            ",".join(config.groups_by_host[host.name]) or None,
            "yes" if host.builder else None,
        )
        for host in config.hosts.values()
    ]
    empty = "No hosts yet. Add one: orchestrate targets add NAME ssh://USER@HOST"
    lines = table(("name", "ssh", "board", "groups", "builder"), rows)
    console.show({"hosts": hosts}, lines if hosts else empty)


@app.command()
@command
def add(
    console: Console,
    name: Annotated[str, typer.Argument(help="What --target will call it.")],
    address: Annotated[str, typer.Argument(help="ssh://USER@HOST[:PORT], or an SSH alias.")],
    board: Annotated[str | None, typer.Option(help="Its board type; it is not probed.")] = None,
    group: Annotated[list[str] | None, typer.Option(help="A group for it to join.")] = None,
    builder: Annotated[
        bool, typer.Option("--builder", help="Prefer it among boards of its fingerprint.")
    ] = False,
    python: Annotated[str | None, typer.Option(help="The native runner's interpreter.")] = None,
    tensorrt: Annotated[
        str | None, typer.Option(help="The TensorRT version that the application runs.")
    ] = None,
    probe: Annotated[bool, typer.Option(help="Connect now, to learn its board.")] = True,
) -> None:
    """Add a host to orchestrate.toml, which is made if there is none.

    \b
    Examples:
      orchestrate targets add gate-1 ssh://nvidia@gate-1.local --group gates
      orchestrate targets add gpu-box gpu-box --tensorrt 8.6.1
    """
    from orchestrator.config.edit import add_host, preview_host
    from orchestrator.errors import Unreachable
    from orchestrator.remote.probe import probe as probe_facts

    path = _config_path(console)
    given = {
        "board": board,
        "groups": group,
        "builder": builder,
        "python": python,
        "tensorrt": tensorrt,
    }
    keys = {"ssh": address} | {key: value for key, value in given.items() if value}
    host = preview_host(path, name, keys).hosts[name]
    _check_new_host(host)
    found = ""
    if probe and not board:
        console.reporter.about(name).stage("probing")
        try:
            facts = probe_facts(console.connections.open(host))
        except Unreachable as error:
            anyway = "Nothing was added; --no-probe or --board adds it without connecting."
            raise Unreachable(error.cause, f"{error.remedy or ''}\n{anyway}".strip()) from error
        keys |= {"board": facts.board} if facts.board else {}
        jetpack = f" with JetPack {facts.jetpack}" if facts.jetpack else ""
        found = f" ({facts.gpu or 'no usable GPU'}{jetpack})"
    config = add_host(path, name, keys)
    console.show(
        {"config": config.path, "host": _summary(config.hosts[name], config)},
        [f"Added {name}{found} to {path}.", f"Next: orchestrate doctor --target {name}"],
    )


@app.command()
@command
def remove(console: Console, name: Annotated[str, typer.Argument(help="The host.")]) -> None:
    """Remove a host from orchestrate.toml. Nothing on the machine changes.

    \b
    Examples:
      orchestrate targets remove gate-1
    """
    from orchestrator.config.edit import remove_host

    path = _config_path(console)
    before = console.config
    config = remove_host(path, name)
    gone = {*before.hosts, *before.groups} - {*config.hosts, *config.groups}
    for orphan in sorted(gone & {deploy.to for deploy in config.deploy}):
        console.reporter.warn(f"A [[deploy]] table still goes to {orphan!r}, which is now gone.")
    console.show({"config": config.path, "removed": name}, f"Removed {name} from {path}.")


@app.command("probe")
@command
def probe_(
    console: Console,
    names: Annotated[
        list[str] | None, typer.Argument(help="Targets; by default every host, else local.")
    ] = None,
) -> int:
    """Show what targets have: board, JetPack, TensorRT, memory, Docker. Changes nothing.

    \b
    Examples:
      orchestrate targets probe
      orchestrate targets probe gate-1 ssh://nvidia@192.168.55.1 --json
    """
    from orchestrator.config.load import LOCAL
    from orchestrator.remote.targets import UnavailableTarget, resolve_targets

    config = console.config
    chosen = names or list(config.hosts) or [LOCAL]
    targets = resolve_targets(chosen, config, console.connections, reporter=console.reporter)
    lines = [line for target in targets for line in ("", *_describe(target))]
    console.show({"targets": [_document(target) for target in targets]}, lines[1:])
    failures = [target.error for target in targets if isinstance(target, UnavailableTarget)]
    return max((error.exit_code for error in failures), default=0)


def _config_path(console: Console) -> Path:
    from orchestrator.config.load import FILE_NAME, find_config

    return console.config_path or find_config() or Path(FILE_NAME)


def _check_new_host(host: Host) -> None:
    """Raise now what a build for it would raise later."""
    from orchestrator.config.load import EVERY_HOST, LOCAL
    from orchestrator.errors import InputError
    from orchestrator.platforms.application import application_of
    from orchestrator.platforms.boards import board_named
    from orchestrator.platforms.facts import Facts, Target
    from orchestrator.remote.targets import RTX
    from orchestrator.remote.transports.address import parse_address

    if host.name in (LOCAL, RTX, EVERY_HOST):
        raise InputError(f"{host.name!r} already has a meaning.", "Choose another name.")
    parse_address(host.ssh or "")
    if host.board:
        board_named(host.board)
    if host.tensorrt:
        application_of(Target(name=host.name, host=host, facts=Facts()))


def _list_boards(console: Console) -> None:
    from orchestrator.platforms.boards import boards

    known = boards().values()
    rows = [
        (
            board.name,
            board.title,
            board.compute_capability,
            board.dla_cores,
            " to ".join(board.jetpacks),
        )
        for board in known
    ]
    console.show(
        {"boards": [board.model_dump(mode="json") for board in known]},
        table(("type", "board", "compute", "dla", "jetpack"), rows),
    )


def _summary(host: Host, config: Config) -> dict[str, object]:
    # Image settings are left out: a proxy's address may hold a password.
    return {
        **host.model_dump(mode="json", exclude={"images"}),
        "groups": config.groups_by_host[host.name],
    }


def _document(target: Resolved) -> dict[str, object]:
    from orchestrator.platforms.facts import Target

    if not isinstance(target, Target):
        return {"name": target.name, "fingerprint": None, "facts": None, "error": str(target.error)}
    fingerprint = target.facts.fingerprint
    return {
        "name": target.name,
        "fingerprint": fingerprint and fingerprint.id,
        "facts": target.facts.model_dump(mode="json"),
        "error": None,
    }


def _describe(target: Resolved) -> Iterator[str]:
    from orchestrator.doctor import describe
    from orchestrator.platforms.facts import Target

    yield target.name
    if isinstance(target, Target):
        yield from (f"  {topic:<9} {text}" for topic, text in describe(target.facts).items())
    else:
        yield from (f"  {line}" for line in str(target.error).splitlines())
