"""The commands that work on hosts: `orchestrate targets` and `orchestrate doctor`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli import flags
from orchestrator.cli.common import command, subcommands
from orchestrator.cli.console import Console, table
from orchestrator.errors import Blocked, InputError, Unreachable

if TYPE_CHECKING:
    from orchestrator.config.hosts import Host
    from orchestrator.config.load import Config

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
    groups = {name: ",".join(names) or None for name, names in config.groups_by_host.items()}
    rows = [
        (
            name,
            "(kubernetes)" if host.kubernetes else host.ssh,
            host.board,
            groups[name],
            "yes" if host.builder else None,
        )
        for name, host in config.hosts.items()
    ]
    empty = "No hosts yet. Add one: orchestrate targets add NAME ssh://USER@HOST"
    lines = table(("name", "ssh", "board", "groups", "builder"), rows)
    for name, host in config.hosts.items():
        if obstacle := host.obstacle:
            lines += ["", f"{name} is blocked. {obstacle.cause}", f"  {obstacle.remedy}"]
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
    """Add a host to orchestrate.toml, creating the file if needed.

    \b
    Examples:
      orchestrate targets add gate-1 ssh://nvidia@gate-1.local --group gates
      orchestrate targets add gpu-box gpu-box --tensorrt 8.6.1
    """
    from orchestrator.config.edit import add_host, preview_host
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
    from orchestrator.text import read_toml

    path = _config_path(console)
    before = console.config
    if name in before.in_inventory and name not in read_toml(path).get("hosts", {}):
        raise InputError(f"{name} comes from {before.fleet.inventory}.", "Remove it there.")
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
    from orchestrator.doctor import describe
    from orchestrator.remote.targets import UnavailableTarget

    documents, lines, code = [], [], 0
    for target in console.resolve_targets(names or list(console.config.hosts) or [LOCAL]):
        row: dict[str, object] = dict.fromkeys(("fingerprint", "facts", "error"))
        if isinstance(target, UnavailableTarget):
            row["error"] = str(target.error)
            details = str(target.error).splitlines()
            code = max(code, target.error.exit_code)
        else:
            row["fingerprint"] = target.facts.fingerprint and target.facts.fingerprint.id
            row["facts"] = target.facts.model_dump(mode="json")
            details = [f"{topic:<9} {text}" for topic, text in describe(target.facts).items()]
        documents.append({"name": target.name, **row})
        lines += ["", target.name, *(f"  {line}" for line in details)]
    console.show({"targets": documents}, lines[1:])
    return code


@command
def doctor(console: Console, target: flags.Targets = None) -> int:
    """Say whether a target can build, and how to fix each problem. Changes nothing.

    \b
    Examples:
      orchestrate doctor
      orchestrate doctor --target gate-1
    """
    from orchestrator.doctor import can_build, examine, failure
    from orchestrator.remote.targets import UnavailableTarget

    documents, lines, code = [], [], 0
    for each in console.resolve_targets(target or []):
        if isinstance(each, UnavailableTarget):
            findings, notes = [failure("target", each.error)], []
            code = max(code, each.error.exit_code)
        else:
            findings, notes = examine(each, console.connections), list(each.notes)
        able = can_build(findings)
        code = max(code, 0 if able else Blocked.exit_code)
        rows = [asdict(finding) for finding in findings]
        documents.append({"name": each.name, "can_build": able, "notes": notes, "findings": rows})
        lines += ["", *notes, f"{each.name} {'can' if able else 'cannot'} build."]
        for finding in findings:
            lines.append(f"  {finding.level:<8} {finding.topic:<9} {finding.text}")
            for number, line in enumerate((finding.fix or "").splitlines()):
                lines.append(f"  {'':<8} {'' if number else 'fix':<9} {line}")
    console.show({"targets": documents}, lines[1:])
    return code


def _config_path(console: Console) -> Path:
    from orchestrator.config.load import FILE_NAME, find_config

    return console.config_path or find_config() or Path(FILE_NAME)


def _check_new_host(host: Host) -> None:
    """Reject now any setting that a build on this host would reject later."""
    from orchestrator.config.load import EVERY_HOST, LOCAL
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
        (each.name, each.title, each.compute_capability, each.dla_cores, " to ".join(each.jetpacks))
        for each in known
    ]
    console.show(
        {"boards": [board.model_dump(mode="json") for board in known]},
        table(("type", "board", "compute", "dla", "jetpack"), rows),
    )


def _summary(host: Host, config: Config) -> dict[str, object]:
    # Image settings are left out: a proxy's address may contain a password.
    return {
        **host.model_dump(mode="json", exclude={"images", "cause", "remedy"}),
        "blocked": host.obstacle and host.obstacle.to_json(),
        "groups": config.groups_by_host[host.name],
    }
