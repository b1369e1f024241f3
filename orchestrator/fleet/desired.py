"""The desired state: from `[[deploy]]` tables to the engines that each device should have."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from orchestrator.building.context import Context
from orchestrator.building.request import BuildRequest
from orchestrator.config.deploy import Deploy, DeploySettings, ExportKind
from orchestrator.config.hosts import Host
from orchestrator.config.load import EVERY_HOST, FILE_NAME, Config
from orchestrator.data.plugin_libraries import delivered_name
from orchestrator.errors import Blocked, InputError, suggest
from orchestrator.formats.base import Model
from orchestrator.formats.lookup import ModelSet, find_models, overlay
from orchestrator.options import Options
from orchestrator.planning.plan import Plan, make_plan
from orchestrator.planning.route import check_options
from orchestrator.platforms.application import build_mismatch
from orchestrator.platforms.facts import Fingerprint, Target
from orchestrator.store.identity import Identity, content_id, identify, network_id
from orchestrator.store.manifest import Manifest
from orchestrator.values import digest_of


@dataclass(frozen=True, eq=False)
class Deployment:
    """One folder on one host. Its models are released together."""

    host: Host
    path: str
    models: dict[str, Options]
    """Each model's options from the `[[deploy]]` tables, which override its own."""
    settings: DeploySettings
    exports: dict[str, ExportKind] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.path} on {self.host.name}"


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
            if host.kubernetes:
                raise InputError(
                    f"{config.path}: deploy[{number}] goes to {host.name}, a Kubernetes pool.",
                    "A pool only builds. Give it `builder = true`, and deploy to machines.",
                )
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


def on_path(deployments: Sequence[Deployment], path: str) -> list[Deployment]:
    normal, home = re.sub("^/+", "/", posixpath.normpath(path)), str(Path.home())
    # The operator's shell expands an unquoted ~ to the wrong machine's home.
    spellings = [normal, *([f"~{normal[len(home) :]}"] if normal.startswith(f"{home}/") else [])]
    for spelling in spellings:
        if found := [deployment for deployment in deployments if deployment.path == spelling]:
            return found
    paths = {deployment.path for deployment in deployments}
    raise InputError(f"No [[deploy]] table has the path {path}.", suggest(path, paths))


def _check_names(table: Deploy, place: str, config: Config) -> None:
    if not config.can_select(table.to):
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
    exports: dict[str, ExportKind] = {}
    values: dict[str, Any] = {}
    for table in tables:
        models |= {name: overlay(models.get(name, Options()), table) for name in table.models}
        exports |= dict.fromkeys(table.models, table.export) if table.export else {}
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
    return Deployment(host, path, models, settings, exports)


@dataclass(frozen=True, eq=False)
class DeclaredModel:
    """One model with one set of options, for any device."""

    model_set: ModelSet
    model: Model
    export: ExportKind | None
    content: str
    """The hash of all that is declared about it."""
    network: str
    """The hash of the part of that which decides the engine."""


@dataclass(frozen=True, eq=False)
class DesiredEngine(DeclaredModel):
    """A declared model for one fingerprint."""

    fingerprint: Fingerprint
    identity: Identity
    key: str
    source: str
    """Its key with the fingerprint left out."""
    file: str
    """The name on every device, whatever the precision, so one application config fits all."""
    tensorrt: str | None = None
    """The device's version, which may have a fourth number that the fingerprint lacks."""

    @property
    def model_bytes(self) -> int:
        return self.model.files.total_bytes

    def mismatch(self, manifest: Manifest) -> str | None:
        """Why a build that has this engine's key would still not load on the device."""
        return build_mismatch(manifest.build.tensorrt, self.tensorrt)

    def request_on(self, target: Target) -> BuildRequest:
        with self.model_set.naming_keys():
            plan = make_plan(self.model, self.model_set.options, target)
        if plan.environment.fingerprint != self.fingerprint:
            raise Blocked(
                f"{self.model.name} would be built with TensorRT {plan.environment.tensorrt}, "
                f"and the application uses {self.fingerprint.tensorrt}.",
                "Leave out `generation` and `image`, or declare the host's `tensorrt`.",
            )
        return BuildRequest(self.model_set, self._for_device(plan), self.identity)

    def _for_device(self, plan: Plan) -> Plan:
        """Have the builder check the device's fourth number, which its own host may not declare."""
        own, wanted = plan.environment.tensorrt, self.tensorrt
        if build_mismatch(own, wanted):
            raise Blocked(
                f"{plan.target.name} builds with TensorRT {own}, and the device needs {wanted}.",
                "Let a host that has that very version build, with `builder = true`.",
            )
        if not (wanted and wanted.startswith(f"{own}.")):
            return plan
        return replace(plan, environment=plan.environment.model_copy(update={"tensorrt": wanted}))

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


@dataclass(frozen=True)
class DesiredRelease:
    id: str
    """The same on every device, whatever its fingerprint."""
    engines: tuple[DesiredEngine, ...]

    @property
    def engines_id(self) -> str:
        """The same on the devices of one fingerprint and one set of options."""
        return digest_of({e.file: [e.key, e.export] if e.export else e.key for e in self.engines})


def source_of(identity: Identity) -> str:
    return digest_of(identity | {"fingerprint": {}})


def release_id(contents: Mapping[str, Iterable[str]]) -> str:
    """Hash each model's name and the contents that it has across the fleet."""
    return digest_of({name: sorted(set(variants)) for name, variants in contents.items()})


class DesiredState:
    """The release that each deployment should have.

    It reads every model up front, so that bad input shows before any host is contacted.
    """

    def __init__(
        self, deployments: Sequence[Deployment], selected: set[str], context: Context
    ) -> None:
        self._context = context
        self._declared: dict[tuple[str, str, str | None], list[DeclaredModel]] = {}
        self._engines: dict[tuple[DeclaredModel, Fingerprint], DesiredEngine] = {}
        self._variants: dict[tuple[str, str], set[str]] = {}
        for deployment in deployments:
            if deployment.host.name in selected:
                self._add(deployment)
        # A model that two groups get with different options is still one release, under any limit.
        for deployment in deployments:
            if deployment.host.name not in selected:
                with suppress(InputError, Blocked):
                    self._add(deployment)

    def models(self, deployment: Deployment) -> list[DeclaredModel]:
        return [model for name in deployment.models for model in self._read(deployment, name)]

    def release_id(self, deployment: Deployment) -> str:
        names = [declared.model.name for declared in self.models(deployment)]
        return release_id({name: self._variants[deployment.path, name] for name in names})

    def engines(self, deployment: Deployment, fingerprint: Fingerprint) -> Iterator[DesiredEngine]:
        for declared in self.models(deployment):
            if (declared, fingerprint) not in self._engines:
                self._engines[declared, fingerprint] = self._engine(declared, fingerprint)
            yield self._engines[declared, fingerprint]

    def _add(self, deployment: Deployment) -> None:
        models = self.models(deployment)
        files = [declared.model.engine.file_name() for declared in models]
        if twice := next((file for file in files if files.count(file) > 1), None):
            raise InputError(
                f"Two models for {deployment} would both be called {twice}.",
                "Rename one, or give them different paths.",
            )
        self._require_distinct_libraries(deployment, models)
        for declared in models:
            variants = self._variants.setdefault((deployment.path, declared.model.name), set())
            variants.add(declared.content)

    def _require_distinct_libraries(
        self, deployment: Deployment, models: Sequence[DeclaredModel]
    ) -> None:
        """A release's engines share one folder, so a name can stand for only one library."""
        digest, named = self._context.store.digests.of, dict[str, Path]()
        for library in (p for each in models for p in each.model_set.options.plugin_library):
            other = named.setdefault(name := delivered_name(library), library)
            if other != library and digest(other) != digest(library):
                raise InputError(
                    f"{other} and {library} differ, but would both be {name} in {deployment}.",
                    "Rename one, or give both models the same file.",
                )

    def _read(self, deployment: Deployment, name: str) -> list[DeclaredModel]:
        options, export = deployment.models[name], deployment.exports.get(name)
        variant = name, options.model_dump_json(exclude_unset=True), export
        if variant not in self._declared:
            found = find_models(name, options, self._context.config, stored=True)
            with found.naming_keys():
                self._declared[variant] = [self._declare(found, m, export) for m in found.models]
        return self._declared[variant]

    def _declare(self, found: ModelSet, model: Model, export: ExportKind | None) -> DeclaredModel:
        check_options(model, found.options)
        arguments = model, found.options, self._context.store.digests
        content = digest_of([content_id(*arguments), export]) if export else content_id(*arguments)
        return DeclaredModel(found, model, export, content, network_id(*arguments))

    def _engine(self, declared: DeclaredModel, fingerprint: Fingerprint) -> DesiredEngine:
        model, options = declared.model, declared.model_set.options
        with declared.model_set.naming_keys():
            identity = identify(model, options, fingerprint, self._context.store.digests)
        return DesiredEngine(
            **vars(declared),
            fingerprint=fingerprint,
            identity=identity,
            key=digest_of(identity),
            source=source_of(identity),
            file=model.engine.file_name(),
        )
