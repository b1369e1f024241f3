"""Resolving the names given to `--target` into probed machines."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from orchestrator.config.hosts import Host
from orchestrator.config.load import FILE_NAME, LOCAL, Config
from orchestrator.errors import Blocked, InputError, OrchestrateError, Unreachable, suggest
from orchestrator.events import SILENT, Reporter
from orchestrator.platforms.board_types import BoardType
from orchestrator.platforms.boards import board_named, boards
from orchestrator.platforms.facts import Facts, Target
from orchestrator.remote.fanout import map_by_host
from orchestrator.remote.probe import SYSTEM_PYTHON, probe
from orchestrator.remote.transports.address import parse_address
from orchestrator.remote.transports.connections import Connections

RTX = "rtx"


@dataclass(frozen=True)
class UnavailableTarget:
    """A target that was named correctly, but cannot be used now."""

    name: str
    error: OrchestrateError


Resolved = Target | UnavailableTarget


@dataclass(frozen=True)
class _TargetName:
    """What one name asks for."""

    hosts: list[Host]
    board_type: BoardType | None = None
    portable: bool = False


def resolve_targets(
    names: Sequence[str],
    config: Config,
    connections: Connections,
    *,
    dry_run: bool = False,
    fresh: bool = False,
    reporter: Reporter = SILENT,
) -> list[Resolved]:
    """The targets that `names` stand for, each once. No names means the default target."""
    check_declared_boards(config)
    # Every name is understood before any machine is contacted.
    requests = [_parse_name(name, config) for name in names or [LOCAL]]
    hosts = _distinct(host for request in requests for host in request.hosts)
    results = probe_hosts(hosts, connections, reporter, fresh=fresh)
    probed = {host.name: result for host, result in zip(hosts, results, strict=True)}
    if not names:
        return [_default(probed[LOCAL])]

    found: list[Resolved] = []
    for request in requests:
        members = [probed[host.name] for host in request.hosts]
        if request.board_type:
            found += _resolve_board_type(
                request.board_type, members, config, connections, dry_run, reporter
            )
        else:
            found += map(_portable, members) if request.portable else members
    return list({target.name: target for target in found}.values())


def check_declared_boards(config: Config) -> None:
    """Refuse a mistyped board in orchestrate.toml. One in an inventory blocks only its hosts."""
    for host in config.hosts.values():
        if host.name not in config.in_inventory:
            _check_board(host, InputError, f"{config.path}: hosts.{host.name}.board")


def _check_board(host: Host, kind: type[OrchestrateError], place: str) -> None:
    if host.board and host.board not in boards():
        raise kind(f"{place} cannot be {host.board!r}.", suggest(host.board, boards()))


def hosts_named(names: Sequence[str], config: Config) -> list[Host]:
    """The machines that `names` could stand for, found without contacting any."""
    chosen = (_parse_name(name, config).hosts or [config.local_host] for name in names)
    return _distinct(host for hosts in chosen for host in hosts)


def probe_hosts(
    hosts: Sequence[Host],
    connections: Connections,
    reporter: Reporter = SILENT,
    *,
    fresh: bool = False,
) -> list[Resolved]:
    """Probe in parallel. One host's failure does not hide the others.

    A pool's facts are kept for a while, unless `fresh` is set.
    """

    def attempt(host: Host) -> Resolved:
        about = reporter.about(host.name)
        if not host.is_local:
            about.stage("probing")
        try:
            if host.kubernetes:
                from orchestrator.remote.kubernetes.probe import probe_pool

                return _target_of(host, probe_pool(connections.cluster(host), about, fresh=fresh))
            _check_board(host, Blocked, f"The board of {host.name}")
            return _target_of(host, probe(connections.open(host)))
        except OrchestrateError as error:
            return UnavailableTarget(host.name, error)
        finally:
            about.done()

    return map_by_host(attempt, hosts, lambda host: host.name)


def _target_of(host: Host, facts: Facts) -> Target:
    if host.board and facts.board != host.board:
        found = f"a {facts.gpu}" if facts.is_jetson else "not a Jetson"
        setting = f'set board = "{facts.board}"' if facts.board else "remove `board`"
        raise Blocked(
            f"{host.name} is declared to be a {board_named(host.board).title}, but it is {found}.",
            f"Check its address, or {setting} under [hosts.{host.name}] in {FILE_NAME}.",
        )
    if facts.interpreter == SYSTEM_PYTHON:
        host = host.model_copy(update={"python": SYSTEM_PYTHON})
    return Target(name=host.name, host=host, facts=facts)


def _parse_name(name: str, config: Config) -> _TargetName:
    if config.can_select(name):
        if not (hosts := config.select_hosts(name)):
            raise InputError(f"{name!r} has no hosts.", "Add one with `orchestrate targets add`.")
        return _TargetName(_builders_first(hosts))
    if name in (LOCAL, RTX):
        return _TargetName([config.local_host], portable=name == RTX)
    if "://" in name:
        return _TargetName([Host(name=_name_for(name), ssh=name, images=config.images)])
    if board_type := BoardType.parse(name):
        hosts = [host for host in config.hosts.values() if host.board == board_type.board.name]
        return _TargetName(_builders_first(hosts), board_type)
    remedy = suggest(name.partition("@")[0], [*config.hosts, *config.groups, *boards(), LOCAL, RTX])
    if "@" in name or "." in name:
        parse_address(name)  # It refuses a password without repeating it.
        remedy += " An address is written ssh://USER@HOST."
    raise InputError(f"{name!r} is not a host, a group or a board type.", remedy)


def _name_for(text: str) -> str:
    """A name for an address that is safe for a folder: `gate-1.local`, or `gate-1.local-2222`."""
    address = parse_address(text)
    name = re.sub(r"\A\W|[^\w.+-]", "_", address.host)[:80]
    return f"{name}-{address.port}" if address.port else name


def _builders_first(hosts: Iterable[Host]) -> list[Host]:
    return sorted(hosts, key=lambda host: not host.builder)


def _distinct(hosts: Iterable[Host]) -> list[Host]:
    named: dict[str, Host] = {}
    for host in hosts:
        if named.setdefault(host.name, host) != host:
            raise InputError(
                f"Two different targets would both be called {host.name!r}.",
                "Give each a name with `orchestrate targets add`.",
            )
    return list(named.values())


def _default(local: Resolved) -> Resolved:
    """The default target: this machine if it has an NVIDIA GPU, even a broken one, else `rtx`."""
    if isinstance(local, UnavailableTarget) or local.facts.gpu or local.facts.gpu_problem:
        return local
    return _portable(
        local,
        "This machine has no NVIDIA GPU, so the target is rtx: an engine for TensorRT-RTX on "
        "RTX GPUs, not for a Jetson. Name a device with --target.",
    )


def _portable(local: Resolved, *notes: str) -> Resolved:
    if isinstance(local, UnavailableTarget):
        return UnavailableTarget(RTX, local.error)
    return local.model_copy(update={"name": RTX, "portable": True, "notes": notes})


def _resolve_board_type(
    board_type: BoardType,
    members: Sequence[Resolved],
    config: Config,
    connections: Connections,
    dry_run: bool,
    reporter: Reporter,
) -> list[Resolved]:
    """One target for each fingerprint of the hosts, else this machine, else an assumed board."""
    answered = [member for member in members if isinstance(member, Target)]
    failed = [member for member in members if isinstance(member, UnavailableTarget)]
    matching = [target for target in answered if board_type.covers(target.facts)]
    if not matching:
        [local] = probe_hosts([config.local_host], connections)
        matching = [local] if isinstance(local, Target) and board_type.covers(local.facts) else []
    if not (matching or dry_run):
        return [*failed] or [UnavailableTarget(board_type.text, board_type.no_host(answered))]

    targets = board_type.one_per_fingerprint(matching) or [board_type.assume(config.local_host)]
    # Some boards of a fleet are always off, but a wrong declaration needs mending.
    refused = [member for member in failed if not isinstance(member.error, Unreachable)]
    for member in failed:
        if member not in refused:
            reporter.about(member.name).warn(f"Left out of {board_type.text}: {member.error.cause}")
    return [*targets, *refused]
