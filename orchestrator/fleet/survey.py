"""Looking at the fleet. The truth is what the devices say, never a record on this machine."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from orchestrator.building.context import Context
from orchestrator.config.hosts import Host
from orchestrator.errors import Blocked, OrchestrateError
from orchestrator.fleet.desired import Deployment
from orchestrator.fleet.snapshot import FORMAT_VERSION, Snapshot
from orchestrator.platforms.facts import Target
from orchestrator.remote.fanout import Item, Result, map_by_host
from orchestrator.remote.jobs.scripts import call_script, read_reply
from orchestrator.remote.targets import UnavailableTarget, probe_hosts
from orchestrator.remote.transports.base import reconnecting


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
    """A deployment that could not be looked at."""

    deployment: Deployment
    error: OrchestrateError


@dataclass(frozen=True)
class Survey:
    chosen: list[Device | UnavailableDevice]
    """The deployments that the command is about, in the order of their declaration."""
    other_builders: list[Device]
    """Those of builders that `--limit` leaves out."""
    targets: list[Target]
    """Every host that answered."""

    @property
    def devices(self) -> list[Device]:
        return [found for found in self.chosen if isinstance(found, Device)]


def survey(
    deployments: Sequence[Deployment],
    chosen: set[str],
    context: Context,
    *,
    builders: bool,
    rehash: bool = False,
) -> Survey:
    """Probe the chosen hosts, and the builders if asked, and read their deployments."""
    by_host: dict[str, list[Deployment]] = {}
    for deployment in deployments:
        by_host.setdefault(deployment.host.name, []).append(deployment)
    hosts = [
        host
        for host in context.config.hosts.values()
        if host.name in chosen or (builders and host.builder)
    ]
    reporter, finished = context.reporter.about("fleet"), itertools.count(1)
    targets: dict[str, Target] = {}

    def look_at(host: Host) -> list[Device | UnavailableDevice]:
        own = by_host.get(host.name, [])
        try:
            targets[host.name] = target = probe_again(host, context)
            snapshots = _read(target.host, [d.path for d in own], context, rehash) if own else []
            return [Device(d, target, found) for d, found in zip(own, snapshots, strict=True)]
        except OrchestrateError as error:
            return [UnavailableDevice(deployment, error) for deployment in own]
        finally:
            reporter.progress(next(finished) / len(hosts))

    reporter.stage(f"looking at {len(hosts)} host{'s' * (len(hosts) != 1)}")
    found = list(itertools.chain(*map_fleet(look_at, hosts, lambda host: host, context)))
    reporter.done()
    return Survey(
        chosen=[one for one in found if one.deployment.host.name in chosen],
        other_builders=[
            one for one in found if isinstance(one, Device) and one.host.name not in chosen
        ],
        targets=[targets[host.name] for host in hosts if host.name in targets],
    )


def probe_again(host: Host, context: Context) -> Target:
    [target] = probe_hosts([host], context.connections)
    if isinstance(target, UnavailableTarget):
        raise target.error
    return target


def read_again(device: Device, context: Context) -> Device:
    [snapshot] = _read(device.host, [device.deployment.path], context, rehash=False)
    return replace(device, snapshot=snapshot)


def _read(host: Host, paths: list[str], context: Context, rehash: bool) -> list[Snapshot]:
    transport, request = context.connections.open(host), {"paths": paths, "rehash": rehash}
    reply = reconnecting(lambda: call_script(transport, "release_survey", request))
    for path in paths:
        if isinstance(said := reply.get(path), dict) and said.get("format") != FORMAT_VERSION:
            raise Blocked(
                f"{path} on {host.name} has the format of a later release.", "Upgrade orchestrate."
            )
    return [read_reply(host, Snapshot, reply.get(path)) for path in paths]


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
