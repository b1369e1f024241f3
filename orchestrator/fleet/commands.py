"""The functions behind `orchestrate fleet`.

`limit` names hosts or groups. Bad input raises `InputError`; a device's trouble is in its result.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path

from orchestrator.building.context import Context
from orchestrator.config.deploy import FleetSettings
from orchestrator.config.load import load_config
from orchestrator.config.validation import validate
from orchestrator.events import Listener, Reporter
from orchestrator.files import write_atomically
from orchestrator.fleet.desired import Deployment, DesiredState, declared_deployments, narrow
from orchestrator.fleet.drift import Drift
from orchestrator.fleet.page import render_page
from orchestrator.fleet.refresh import Refresh
from orchestrator.fleet.results import FleetResult, FleetStatus
from orchestrator.fleet.rollback import roll_back
from orchestrator.fleet.survey import Survey, survey
from orchestrator.prompts import Prompter, Unattended
from orchestrator.remote.jobs.bandwidth import Bandwidth
from orchestrator.remote.targets import check_declared_boards
from orchestrator.remote.transports.connections import Connections


def status(
    limit: str | Sequence[str] = (),
    *,
    rehash: bool = False,
    parallel: int | None = None,
    config: str | Path | None = None,
    listener: Listener | None = None,
    prompter: Prompter | None = None,
) -> FleetStatus:
    """Say how each device's engines compare with what is declared. This changes no device."""
    with _open(limit, config, listener, prompter, parallel=parallel) as fleet:
        desired = fleet.desired()
        found = fleet.survey(builders=True, rehash=rehash)
        return FleetStatus(tuple(map(Drift(found, desired).status_of, found.chosen)))


def refresh(
    limit: str | Sequence[str] = (),
    *,
    dry_run: bool = False,
    allow_tensor_changes: bool = False,
    retry_held: bool = False,
    rehash: bool = False,
    parallel: int | None = None,
    wave: int | None = None,
    max_failures: int | None = None,
    bandwidth: int | str | None = None,
    build_on_devices: bool | None = None,
    config: str | Path | None = None,
    listener: Listener | None = None,
    prompter: Prompter | None = None,
) -> FleetResult:
    """Build what is needed and roll it out. A setting left at `None` is as in `[fleet]`."""
    asked = Unattended() if dry_run or not prompter else prompter
    with _open(
        limit,
        config,
        listener,
        prompter,
        parallel=parallel,
        wave=wave,
        max_failures=max_failures,
        bandwidth=bandwidth,
        build_on_devices=build_on_devices,
    ) as fleet:
        return Refresh(
            fleet.context,
            fleet.desired(),
            consent=lambda question: allow_tensor_changes or asked.confirm(question),
            dry_run=dry_run,
            retry_held=retry_held,
        ).run(fleet.survey(builders=True, rehash=rehash))


def rollback(
    limit: str | Sequence[str] = (),
    *,
    dry_run: bool = False,
    further: bool = False,
    parallel: int | None = None,
    config: str | Path | None = None,
    listener: Listener | None = None,
    prompter: Prompter | None = None,
) -> FleetResult:
    """Return each device to its previous release. No model file or stored engine is needed."""
    with _open(limit, config, listener, prompter, parallel=parallel) as fleet:
        return roll_back(
            fleet.survey(builders=False), fleet.context, further=further, dry_run=dry_run
        )


def report(fleet: FleetStatus, out: str | Path = "fleet.html") -> Path:
    """Write what `status` found as one self-contained HTML page."""
    page = render_page(fleet, datetime.now(timezone.utc))
    write_atomically(Path(out), page.encode(errors="replace"))
    return Path(out).absolute()


@dataclass(frozen=True)
class _Fleet:
    context: Context
    deployments: list[Deployment]
    chosen: set[str]

    def desired(self) -> DesiredState:
        return DesiredState(
            [d for d in self.deployments if d.host.name in self.chosen], self.context
        )

    def survey(self, *, builders: bool, rehash: bool = False) -> Survey:
        return survey(self.deployments, self.chosen, self.context, builders=builders, rehash=rehash)


@contextmanager
def _open(
    limit: str | Sequence[str],
    path: str | Path | None,
    listener: Listener | None,
    prompter: Prompter | None,
    **overrides: object,
) -> Iterator[_Fleet]:
    config = load_config(None if path is None else Path(path))
    check_declared_boards(config)
    values = dict(config.fleet) | {key: v for key, v in overrides.items() if v is not None}
    settings = validate(FleetSettings, values, lambda key: f"--{key.replace('_', '-')}")
    config = replace(config, fleet=settings)
    deployments = declared_deployments(config)
    chosen = narrow(deployments, [limit] if isinstance(limit, str) else limit, config)
    bandwidth = Bandwidth(settings.bandwidth) if settings.bandwidth else None
    with Connections(prompter) as connections:
        context = Context(config, connections, Reporter(listener), bandwidth=bandwidth)
        yield _Fleet(context, deployments, chosen)
