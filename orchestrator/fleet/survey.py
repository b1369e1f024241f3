"""Connecting to the fleet and reading its state, which only the devices themselves record."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.building.context import Context
from orchestrator.config.deploy import FleetSettings
from orchestrator.config.hosts import Host
from orchestrator.config.load import load_config
from orchestrator.config.validation import validate
from orchestrator.errors import Blocked, OrchestrateError
from orchestrator.events import Listener, Prompter, Reporter
from orchestrator.fleet.desired import (
    Deployment,
    DesiredState,
    apply_limit,
    declared_deployments,
)
from orchestrator.fleet.snapshot import FORMAT_VERSION, Snapshot
from orchestrator.options import flag_of
from orchestrator.platforms.facts import Target
from orchestrator.remote.fanout import Item, Result, map_by_host
from orchestrator.remote.jobs.scripts import call_script, read_reply
from orchestrator.remote.jobs.transfer import Bandwidth
from orchestrator.remote.targets import UnavailableTarget, check_declared_boards, probe_hosts
from orchestrator.remote.transports.base import reconnecting
from orchestrator.remote.transports.connections import Connections


@dataclass(frozen=True)
class Device:
    """A deployment on a host that answered."""

    deployment: Deployment
    target: Target
    snapshot: Snapshot

    @property
    def host(self) -> Host:
        return self.target.host


@dataclass(frozen=True)
class UnavailableDevice:
    """A deployment that could not be read."""

    deployment: Deployment
    error: OrchestrateError


@dataclass(frozen=True)
class Survey:
    selected: list[Device | UnavailableDevice]
    """The deployments that the command acts on, in the order of their declaration."""
    other_builders: list[Device]
    """The deployments of builders that `--limit` leaves out."""
    targets: list[Target]
    """Every host that answered."""

    @property
    def devices(self) -> list[Device]:
        return [found for found in self.selected if isinstance(found, Device)]


@dataclass(frozen=True)
class FleetSession:
    """What every fleet command starts from: its settings, deployments and connections."""

    context: Context
    deployments: list[Deployment]
    selected: set[str]
    """The names of the hosts that `--limit` leaves in."""

    def desired_state(self) -> DesiredState:
        selected = [d for d in self.deployments if d.host.name in self.selected]
        return DesiredState(selected, self.context)

    def survey(self, *, builders: bool, rehash: bool = False) -> Survey:
        """Probe the selected hosts, and the builders if asked, and read their deployments."""
        context, selected = self.context, self.selected
        by_host: dict[str, list[Deployment]] = {}
        for deployment in self.deployments:
            by_host.setdefault(deployment.host.name, []).append(deployment)
        hosts = [
            host
            for host in context.config.hosts.values()
            if host.name in selected or (builders and host.builder)
        ]
        reporter, finished = context.reporter.about("fleet"), itertools.count(1)
        targets: dict[str, Target] = {}

        def survey_host(host: Host) -> Sequence[Device | UnavailableDevice]:
            own = by_host.get(host.name, [])
            try:
                targets[host.name] = probe_host(host, context)
                return _read_devices(targets[host.name], own, context, rehash) if own else []
            except OrchestrateError as error:
                return [UnavailableDevice(deployment, error) for deployment in own]
            finally:
                reporter.progress(next(finished) / len(hosts))

        reporter.stage(f"looking at {len(hosts)} host{'s' * (len(hosts) != 1)}")
        found = list(itertools.chain(*map_fleet(survey_host, hosts, lambda host: host, context)))
        reporter.done()
        return Survey(
            selected=[one for one in found if one.deployment.host.name in selected],
            other_builders=[
                one for one in found if isinstance(one, Device) and one.host.name not in selected
            ],
            targets=[targets[host.name] for host in hosts if host.name in targets],
        )


@contextmanager
def open_fleet(
    limit: str | Sequence[str],
    path: str | Path | None,
    listener: Listener | None,
    prompter: Prompter | None,
    **overrides: object,
) -> Iterator[FleetSession]:
    config = load_config(None if path is None else Path(path))
    check_declared_boards(config)
    values = dict(config.fleet) | {key: v for key, v in overrides.items() if v is not None}
    settings = validate(FleetSettings, values, flag_of)
    config = replace(config, fleet=settings)
    deployments = declared_deployments(config)
    selected = apply_limit(deployments, [limit] if isinstance(limit, str) else limit, config)
    bandwidth = Bandwidth(settings.bandwidth) if settings.bandwidth else None
    with Connections(prompter) as connections:
        context = Context(config, connections, Reporter(listener), bandwidth=bandwidth)
        yield FleetSession(context, deployments, selected)


def probe_host(host: Host, context: Context) -> Target:
    [target] = probe_hosts([host], context.connections)
    if isinstance(target, UnavailableTarget):
        raise target.error
    return target


def read_again(device: Device, context: Context) -> Device:
    return _read_devices(device.target, [device.deployment], context, rehash=False)[0]


def _read_devices(
    target: Target, deployments: list[Deployment], context: Context, rehash: bool
) -> list[Device]:
    host, paths = target.host, [deployment.path for deployment in deployments]
    transport, request = context.connections.open(host), {"paths": paths, "rehash": rehash}
    reply = reconnecting(lambda: call_script(transport, "release_survey", request))
    for path in paths:
        if isinstance(found := reply.get(path), dict) and found.get("format") != FORMAT_VERSION:
            raise Blocked(
                f"{path} on {host.name} has the format of a later release.", "Upgrade orchestrate."
            )
    return [Device(d, target, read_reply(host, Snapshot, reply.get(d.path))) for d in deployments]


def map_fleet(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    host_of: Callable[[Item], Host],
    context: Context,
) -> list[Result]:
    """`map_by_host` with at most `parallel` connections open, since a fleet may have thousands."""

    def disconnect(item: Item) -> None:
        with suppress(OrchestrateError):  # `work` has met the same bad address.
            context.connections.open(host_of(item)).close()

    parallel = context.config.fleet.parallel
    return map_by_host(
        work, items, lambda item: host_of(item).name, parallel=parallel, finish=disconnect
    )
