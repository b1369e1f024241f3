"""The desired state: from `[[deploy]]` tables to the engines that each device should have."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.building.context import Context
from orchestrator.building.request import BuildRequest
from orchestrator.config.deploy import Deploy, DeploySettings
from orchestrator.config.hosts import Host
from orchestrator.config.load import EVERY_HOST, FILE_NAME, Config
from orchestrator.errors import Blocked, InputError, suggest
from orchestrator.formats.base import Model
from orchestrator.formats.lookup import ModelSet, find_models, overlay
from orchestrator.options import Options
from orchestrator.planning.plan import make_plan
from orchestrator.planning.route import check_options
from orchestrator.platforms.facts import Fingerprint, Target
from orchestrator.store.identity import Identity, identify
from orchestrator.values import digest_of


@dataclass(frozen=True, eq=False)
class Deployment:
    """One folder on one host. Its models are released together."""

    host: Host
    path: str
    models: dict[str, Options]
    """Each model's options from the `[[deploy]]` tables, which override its own."""
    settings: DeploySettings


def declared_deployments(config: Config) -> list[Deployment]:
    """Tables that reach one folder of one host merge, and a later one wins key by key."""
    if not config.deploy:
        raise InputError(
            f"{config.path} has no [[deploy]] table."
            if config.path
            else f"There is no {FILE_NAME}.",
            "Say which models go where, with `to`, `models` and `path` in a [[deploy]] table.",
        )
    tables: dict[tuple[str, str], list[Deploy]] = {}
    for number, table in enumerate(config.deploy, 1):
        _check_names(table, f"{config.path}: deploy[{number}]", config)
        for host in config.select_hosts(table.to):
            tables.setdefault((host.name, table.path), []).append(table)
    return [_merge(config.hosts[name], found, config) for (name, _), found in tables.items()]


def apply_limit(
    deployments: Sequence[Deployment], limit: Sequence[str], config: Config
) -> set[str]:
    """The hosts that have a deployment and, if `limit` names any, are among those."""
    deployed = {deployment.host.name for deployment in deployments}
    names = [name.strip() for text in limit for name in text.split(",")]
    selected = {host.name for name in names for host in config.select_hosts(name)} & deployed
    if not (selected if names else deployed):
        raise InputError(
            f"No [[deploy]] table reaches {', '.join(names) or 'any host'}.",
            "See `orchestrate targets list`.",
        )
    return selected or deployed


def _check_names(table: Deploy, place: str, config: Config) -> None:
    if table.to not in config.hosts and table.to not in config.groups and table.to != EVERY_HOST:
        raise InputError(
            f"{place}.to is {table.to!r}, which is not a host or a group.",
            suggest(table.to, [*config.hosts, *config.groups, EVERY_HOST]),
        )
    for name in table.models:
        if name not in config.models:
            raise InputError(
                f"{place}.models lists {name!r}, which has no [models] table.",
                suggest(name, config.models),
            )


def _merge(host: Host, tables: Sequence[Deploy], config: Config) -> Deployment:
    models: dict[str, Options] = {}
    values: dict[str, Any] = {}
    for table in tables:
        models |= {name: overlay(models.get(name, Options()), table) for name in table.models}
        values |= table.model_dump(
            include=table.model_fields_set & set(DeploySettings.model_fields)
        )
    path, settings = tables[0].path, DeploySettings(**values)
    place = f"{config.path}: {path} on {host.name}"
    if not models:
        raise InputError(f"{place} has no models.", "List some in its [[deploy]] table.")
    if settings.stop and not settings.restart:
        raise InputError(
            f"{place} has a `stop` command, and nothing to start the application again.",
            "Add `restart` to its [[deploy]] table.",
        )
    return Deployment(host, path, models, settings)


@dataclass(frozen=True, eq=False)
class DesiredEngine:
    """One model with one set of options, for one fingerprint."""

    model_set: ModelSet
    model: Model
    fingerprint: Fingerprint
    identity: Identity
    key: str
    source: str
    """Its key with the fingerprint left out."""

    @property
    def file(self) -> str:
        """The name on every device, whatever the precision, so one application config fits all."""
        return self.model.engine.file_name()

    @property
    def model_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.model.files.values())

    def request_on(self, target: Target) -> BuildRequest:
        plan = make_plan(self.model, self.model_set.options, target)
        if plan.environment.fingerprint != self.fingerprint:
            raise Blocked(
                f"{self.model.name} would be built with TensorRT {plan.environment.tensorrt}, "
                f"and the application uses {self.fingerprint.tensorrt}.",
                "Leave out `generation` and `image`, or declare the host's `tensorrt`.",
            )
        return BuildRequest(self.model_set, plan, self.identity)

    def builders_among(self, targets: Iterable[Target], limit: int) -> list[Target]:
        """The first `limit` targets that can build it. If none can, raise the first one's error."""
        able, obstacles = [], []
        for target in targets:
            try:
                self.request_on(target)
                able.append(target)
            except Blocked as error:
                obstacles.append(error)
            if len(able) == limit:
                break
        if not able:
            raise obstacles[0]
        return able


def release_id(engines: Iterable[DesiredEngine]) -> str:
    return digest_of({engine.file: engine.key for engine in engines})


class DesiredState:
    """The engines that each deployment should have.

    It reads every model up front, so that bad input shows before any host is contacted.
    """

    def __init__(self, deployments: Sequence[Deployment], context: Context) -> None:
        self._context = context
        self._model_sets: dict[tuple[str, str], ModelSet] = {}
        self._engines: dict[tuple[int, Fingerprint], DesiredEngine] = {}
        for deployment in deployments:
            files = [model.engine.file_name() for _, model in self.models(deployment)]
            if twice := next((file for file in files if files.count(file) > 1), None):
                raise InputError(
                    f"Two models for {deployment.path} on {deployment.host.name} would both be "
                    f"called {twice}.",
                    "Rename one, or give them different paths.",
                )

    def models(self, deployment: Deployment) -> list[tuple[ModelSet, Model]]:
        model_sets = [self._model_set(name, options) for name, options in deployment.models.items()]
        return [(model_set, model) for model_set in model_sets for model in model_set.models]

    def engines(self, deployment: Deployment, fingerprint: Fingerprint) -> list[DesiredEngine]:
        return [self._engine(*found, fingerprint) for found in self.models(deployment)]

    def _model_set(self, name: str, options: Options) -> ModelSet:
        variant = name, options.model_dump_json(exclude_unset=True)
        if variant not in self._model_sets:
            self._model_sets[variant] = model_set = find_models(name, options, self._context.config)
            for model in model_set.models:
                check_options(model, model_set.options)
        return self._model_sets[variant]

    def _engine(self, model_set: ModelSet, model: Model, fingerprint: Fingerprint) -> DesiredEngine:
        variant = id(model), fingerprint
        if variant not in self._engines:
            identity = identify(model, model_set.options, fingerprint, self._context.store.digests)
            key, source = digest_of(identity), digest_of(identity | {"fingerprint": {}})
            self._engines[variant] = DesiredEngine(
                model_set, model, fingerprint, identity, key, source
            )
        return self._engines[variant]
