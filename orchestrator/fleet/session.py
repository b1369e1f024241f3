"""What every fleet command starts from: its settings, deployments and connections."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.building.context import Context
from orchestrator.config.deploy import FleetSettings
from orchestrator.config.load import load_config
from orchestrator.config.validation import validate
from orchestrator.events import Listener, Prompter, Reporter
from orchestrator.fleet.desired import Deployment, DesiredState, declared_deployments, narrow
from orchestrator.fleet.survey import Survey, survey
from orchestrator.options import flag_of
from orchestrator.remote.jobs.transfer import Bandwidth
from orchestrator.remote.targets import check_declared_boards
from orchestrator.remote.transports.connections import Connections


@dataclass(frozen=True)
class FleetSession:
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
    chosen = narrow(deployments, [limit] if isinstance(limit, str) else limit, config)
    bandwidth = Bandwidth(settings.bandwidth) if settings.bandwidth else None
    with Connections(prompter) as connections:
        context = Context(config, connections, Reporter(listener), bandwidth=bandwidth)
        yield FleetSession(context, deployments, chosen)
