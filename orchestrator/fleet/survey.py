"""Connecting to the fleet and reading its state, which only the devices themselves record."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.building.context import Context
from orchestrator.config.deploy import FleetSettings
from orchestrator.config.hosts import Host
from orchestrator.config.load import load_config
from orchestrator.config.validation import validate
from orchestrator.errors import Blocked, OrchestrateError
from orchestrator.events import SILENT, Listener, Prompter, Reporter
from orchestrator.fleet import ownership
from orchestrator.fleet.desired import (
    Deployment,
    DesiredState,
    apply_limit,
    declared_deployments,
    on_path,
)
from orchestrator.fleet.project import Project
from orchestrator.fleet.snapshot import FORMAT_VERSION, ObservedDeployment, Snapshot
from orchestrator.options import flag_of
from orchestrator.platforms.facts import Target
from orchestrator.remote.fanout import Item, Result, map_by_host
from orchestrator.remote.jobs.scripts import call_script, read_reply
from orchestrator.remote.jobs.transfer import Bandwidth
from orchestrator.remote.jobs.workdir import workdir_of
from orchestrator.remote.targets import UnavailableTarget, check_declared_boards, probe_hosts
from orchestrator.remote.transports.base import reconnecting
from orchestrator.remote.transports.connections import Connections

MAX_WITNESSES = 32
"""The most hosts outside `--limit` that a refresh asks for their ledgers."""

Observed = TypeVar("Observed", bound=ObservedDeployment)


@dataclass(frozen=True)
class Device(ObservedDeployment):
    """A deployment on a host that answered, and was probed."""

    target: Target
    conflict: Blocked | None = None
    """Why it is not this declaration's to change."""
    is_taken_over: bool = False


@dataclass(frozen=True)
class UnavailableDevice:
    """A deployment that could not be read."""

    deployment: Deployment
    error: OrchestrateError

    @property
    def paths(self) -> set[str]:
        return {self.deployment.path}


@dataclass(frozen=True)
class Survey:
    selected: list[Device | UnavailableDevice]
    """The deployments that the command acts on, in the order of their declaration."""
    other_builders: list[Device]
    """The deployments of builders that `--limit` leaves out."""
    witnesses: list[ObservedDeployment]
    """More that `--limit` leaves out, which are read only for what they know."""
    targets: list[Target]
    """Every host that was probed."""

    @property
    def devices(self) -> list[Device]:
        return [found for found in self.selected if isinstance(found, Device)]

    @property
    def own_devices(self) -> list[Device]:
        return [device for device in self.devices if not device.conflict]

    @property
    def known(self) -> list[ObservedDeployment]:
        """All that answered and are this project's."""
        devices = (*self.devices, *self.other_builders)
        own = [d for d in devices if not d.conflict or isinstance(d.conflict, ownership.OtherHost)]
        return [*own, *self.witnesses]

    def updated(self, again: Iterable[ObservedDeployment | UnavailableDevice]) -> "Survey":
        new: dict[Deployment, Any] = {found.deployment: found for found in again}
        parts = (self.selected, self.other_builders, self.witnesses)
        selected, builders, witnesses = ([new.get(f.deployment, f) for f in p] for p in parts)
        return Survey(selected, builders, witnesses, self.targets)


@dataclass(frozen=True)
class FleetSession:
    """What every fleet command starts from: its settings, deployments and connections."""

    context: Context
    project: Project
    deployments: list[Deployment]
    selected: set[str]
    """The names of the hosts that `--limit` leaves in."""
    unattended: Connections
    """For witnesses, which are not worth a question to the operator."""

    def desired_state(self) -> DesiredState:
        return DesiredState(self.deployments, self.selected, self.context)

    def other_owner(self, found: ObservedDeployment) -> Blocked | None:
        return self.other_project(found) or ownership.other_host(found)

    def other_project(self, found: ObservedDeployment) -> Blocked | None:
        return ownership.other_project(found, self.project, self.context.config)

    def survey(
        self,
        conflict: Callable[[ObservedDeployment], Blocked | None],
        *,
        builders: bool = False,
        witnesses: bool = False,
        rehash: bool = False,
    ) -> Survey:
        """Probe the selected hosts, and the builders if asked, and read their deployments."""
        context, selected = self.context, self.selected
        by_host: dict[str, list[Deployment]] = {}
        for deployment in self.deployments:
            by_host.setdefault(deployment.host.name, []).append(deployment)
        probed = {
            name: host
            for name, host in context.config.hosts.items()
            if name in selected or (builders and host.builder)
        }
        hosts = [*probed.values(), *(self._witnesses(probed) if witnesses else ())]
        reporter, finished = context.reporter.about("fleet"), itertools.count(1)
        targets: dict[str, Target] = {}

        def survey_host(host: Host) -> Sequence[ObservedDeployment | UnavailableDevice]:
            own = by_host.get(host.name, [])
            try:
                if host.name not in probed:
                    return _read(own, self.unattended, rehash=False)
                targets[host.name] = target = probe_host(host, context)
                found = _read(own, context.connections, rehash) if own else []
                return [Device(one.deployment, one.snapshot, target) for one in found]
            except OrchestrateError as error:
                return [UnavailableDevice(deployment, error) for deployment in own]
            finally:
                reporter.progress(next(finished) / len(hosts))

        reporter.stage(f"looking at {len(hosts)} host{'s' * (len(hosts) != 1)}")
        found = list(itertools.chain(*map_fleet(survey_host, hosts, lambda host: host, context)))
        reporter.done()
        twice = dict(ownership.duplicates(f for f in found if isinstance(f, ObservedDeployment)))
        survey = Survey([], [], [], [targets[name] for name in probed if name in targets])
        for one in found:
            is_selected = one.deployment.host.name in selected
            if isinstance(one, UnavailableDevice):
                survey.selected.extend([one] * is_selected)
            elif isinstance(one, Device):
                check = conflict if is_selected else self.other_project
                device = replace(one, conflict=twice.get(one.deployment) or check(one))
                (survey.selected if is_selected else survey.other_builders).append(device)
            elif not (one.deployment in twice or self.other_project(one)):
                survey.witnesses.append(one)
        return survey

    def add_to_ledger(
        self, found: Observed, add: list[Any], drop: list[str], *, claim: bool
    ) -> Observed:
        """Change a device's copy of the ledger, and read the device again."""
        host, path = found.host, found.deployment.path
        connections = self.context.connections if isinstance(found, Device) else self.unattended
        request: dict[str, Any] = {
            "path": path,
            "add": add,
            "drop": drop,
            "workdir": workdir_of(host),
        }
        owner = ownership.claim(found, self.project).model_dump(mode="json") if claim else None
        request |= {"owner": owner}
        reply = reconnecting(lambda: call_script(connections.open(host), "release_ledger", request))
        return replace(found, snapshot=read_reply(host, Snapshot, reply))

    def _witnesses(self, probed: dict[str, Host]) -> list[Host]:
        """Other hosts of the fleet, those with the same paths first."""
        paths = {d.path for d in self.deployments if d.host.name in self.selected}
        ordered = sorted(self.deployments, key=lambda deployment: deployment.path not in paths)
        hosts = {d.host.name: d.host for d in ordered if d.host.name not in probed}
        return list(hosts.values())[:MAX_WITNESSES]


@contextmanager
def open_fleet(
    limit: str | Sequence[str],
    config_file: str | Path | None,
    listener: Listener | None,
    prompter: Prompter | None,
    path: str | None = None,
    **overrides: object,
) -> Iterator[FleetSession]:
    config = load_config(None if config_file is None else Path(config_file))
    check_declared_boards(config)
    values = dict(config.fleet) | {key: v for key, v in overrides.items() if v is not None}
    settings = validate(FleetSettings, values, flag_of)
    config = replace(config, fleet=settings)
    deployments = declared_deployments(config)
    deployments = deployments if path is None else on_path(deployments, path)
    selected = apply_limit(deployments, [limit] if isinstance(limit, str) else limit, config)
    bandwidth = Bandwidth(settings.bandwidth) if settings.bandwidth else None
    with Connections(prompter) as connections, Connections() as unattended:
        context = Context.of(config, connections, Reporter(listener), bandwidth=bandwidth)
        yield FleetSession(context, Project(config), deployments, selected, unattended)


def probe_host(host: Host, context: Context) -> Target:
    reporter = context.reporter if host.kubernetes else SILENT  # A pool may wait for a GPU.
    [target] = probe_hosts([host], context.connections, reporter)
    if isinstance(target, UnavailableTarget):
        raise target.error
    return target


def read_again(device: Device, context: Context) -> Device:
    [found] = _read([device.deployment], context.connections, rehash=False)
    return replace(device, snapshot=found.snapshot)


def _read(
    deployments: list[Deployment], connections: Connections, rehash: bool
) -> list[ObservedDeployment]:
    """Read the deployments of one host."""
    host, paths = deployments[0].host, [deployment.path for deployment in deployments]
    request = {"paths": paths, "rehash": rehash, "workdir": workdir_of(host)}
    reply = reconnecting(lambda: call_script(connections.open(host), "release_survey", request))
    for path in paths:
        if isinstance(found := reply.get(path), dict) and found.get("format") != FORMAT_VERSION:
            raise Blocked(
                f"{path} on {host.name} has the format of a later release.", "Upgrade orchestrate."
            )
    return [
        ObservedDeployment(d, read_reply(host, Snapshot, reply.get(d.path))) for d in deployments
    ]


def map_fleet(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    host_of: Callable[[Item], Host],
    context: Context,
) -> list[Result]:
    """`map_by_host` with at most `parallel` connections open, since a fleet may have thousands."""
    parallel = context.config.fleet.parallel

    def disconnect(item: Item) -> None:
        # Where all fit within the limit, the next round is spared its handshakes.
        if len(context.config.hosts) > parallel:
            with suppress(OrchestrateError):  # `work` has met the same bad address.
                context.connections.open(host_of(item)).close()

    return map_by_host(
        work, items, lambda item: host_of(item).name, parallel=parallel, finish=disconnect
    )
