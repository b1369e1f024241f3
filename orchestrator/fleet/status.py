"""`fleet status`: what each device runs, against what is declared."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.building.context import Context
from orchestrator.errors import OrchestrateError
from orchestrator.events import Listener, Prompter
from orchestrator.fleet.drift import Drift
from orchestrator.fleet.ledger import Ledger
from orchestrator.fleet.releases import summarise
from orchestrator.fleet.results import UNHEALTHY_REMEDY, DeviceStatus, FleetStatus, ModelStatus
from orchestrator.fleet.snapshot import DeviceText
from orchestrator.fleet.survey import Device, UnavailableDevice, map_fleet, open_fleet
from orchestrator.remote.jobs.scripts import call_script, read_reply
from orchestrator.remote.transports.base import DEFAULT_DEADLINE, reconnecting
from orchestrator.values import Record

_ASKED_REMEDY = "Mend the application there, then ask again with --health."


class _Health(Record):
    failure: DeviceText | None


def status(
    limit: str | Sequence[str] = (),
    *,
    rehash: bool = False,
    health: bool = False,
    parallel: int | None = None,
    config: str | Path | None = None,
    listener: Listener | None = None,
    prompter: Prompter | None = None,
) -> FleetStatus:
    """Compare each device's engines with the declared ones. This changes no device.

    With `health`, each device runs its `health` command now.
    """
    with open_fleet(limit, config, listener, prompter, parallel=parallel) as fleet:
        context, state = fleet.context, fleet.desired_state()
        survey = fleet.survey(fleet.other_owner, builders=True, rehash=rehash)
        asked = [d for d in survey.own_devices if health and _can_be_asked(d)]
        answers = map_fleet(lambda d: _ask_health(d, context), asked, lambda d: d.host, context)
        survey, ledger = survey.updated(answers), Ledger(survey, fleet)
        drift, checked = Drift(survey, state, ledger), {device.deployment for device in asked}
        devices = (_status_of(f, drift, ledger, f.deployment in checked) for f in survey.selected)
        return FleetStatus(tuple(devices), summarise(survey, ledger))


def _can_be_asked(device: Device) -> bool:
    return bool(device.deployment.settings.health and device.snapshot.current)


def _ask_health(device: Device, context: Context) -> Device | UnavailableDevice:
    settings = device.deployment.settings
    request = {"path": device.deployment.path, **settings.model_dump(include={"health", "timeout"})}
    script, deadline = "release_application.ask_health", settings.timeout + DEFAULT_DEADLINE
    try:
        transport = context.connections.open(device.host)
        reply = reconnecting(lambda: call_script(transport, script, request, deadline=deadline))
        failure = read_reply(device.host, _Health, reply).failure
    except OrchestrateError as error:
        return UnavailableDevice(device.deployment, error)
    return replace(device, snapshot=device.snapshot.model_copy(update={"unhealthy": failure}))


def _status_of(
    found: Device | UnavailableDevice, drift: Drift, ledger: Ledger, was_asked: bool
) -> DeviceStatus:
    host, path = found.deployment.host.name, found.deployment.path
    if isinstance(found, UnavailableDevice):
        return DeviceStatus(host, path, tuple(drift.error_statuses(found, found.error)))
    assessment, facts, live = drift.assess(found), found.target.facts, found.snapshot.live
    failure, remedy = found.snapshot.unhealthy, _ASKED_REMEDY if was_asked else UNHEALTHY_REMEDY
    provenance = ledger.provenance(live.fleet_id, live) if live else None
    return DeviceStatus(
        host,
        path,
        tuple(_unhealthy(m, failure, remedy) if failure else m for m in assessment.models),
        hardware=facts.gpu,
        jetpack=facts.jetpack,
        fingerprint=assessment.fingerprint,
        release=found.snapshot.current,
        history=found.snapshot.history,
        release_id=live.fleet_id if live else None,
        label=provenance.label if provenance else None,
        healthy=False if failure else was_asked or None,
    )


def _unhealthy(model: ModelStatus, failure: str, remedy: str) -> ModelStatus:
    reason = ". ".join(filter(None, [failure, model.reason]))
    return replace(model, state="unhealthy", reason=reason, remedy=remedy)
