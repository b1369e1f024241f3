"""Finding and reading `orchestrate.toml`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import Field

from orchestrator.config.deploy import Deploy, FleetSettings
from orchestrator.config.hosts import (
    MAX_HOSTS,
    NAME_RULE,
    BlockedHost,
    Host,
    ImageSettings,
    is_name,
)
from orchestrator.config.pools import POOL_HOST_KEYS, PoolSettings
from orchestrator.config.store import StoreSettings
from orchestrator.config.validation import validate
from orchestrator.errors import InputError, suggest
from orchestrator.options import Options
from orchestrator.text import read_toml
from orchestrator.values import Setting

if TYPE_CHECKING:
    from orchestrator.config.inventory.host_table import HostTable

FILE_NAME = "orchestrate.toml"
FORMAT_VERSION = 1
MAX_TABLES = 10_000
LOCAL = "local"
EVERY_HOST = "all"
UNGROUPED = "ungrouped"

SettingT = TypeVar("SettingT", bound=Setting)


class ModelEntry(Options):
    """One `[models.NAME]` table."""

    source: str = Field(description="A file, from this file's folder, or a conventional name.")


class _Document(Setting):
    version: int = FORMAT_VERSION
    store: dict[str, Any] = {}
    images: dict[str, Any] = {}
    hosts: dict[str, dict[str, Any]] = {}
    groups: dict[str, tuple[str, ...]] = {}
    models: dict[str, dict[str, Any]] = {}
    deploy: tuple[dict[str, Any], ...] = ()
    fleet: dict[str, Any] = {}


@dataclass(frozen=True)
class Config:
    path: Path | None = None
    images: ImageSettings = field(default_factory=ImageSettings)
    hosts: dict[str, Host] = field(default_factory=dict)
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)
    models: dict[str, ModelEntry] = field(default_factory=dict)
    deploy: tuple[Deploy, ...] = ()
    fleet: FleetSettings = field(default_factory=FleetSettings)
    in_inventory: frozenset[str] = frozenset()
    """The names of the hosts that the inventory has."""
    ungrouped: tuple[str, ...] | None = None
    """Those that it puts in no group. Like `all`, that can be named, but is not listed."""
    store: StoreSettings = field(default_factory=StoreSettings)

    @property
    def local_host(self) -> Host:
        return self.hosts.get(LOCAL) or Host(name=LOCAL, images=self.images)

    @cached_property
    def groups_by_host(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {name: [] for name in self.hosts}
        for group, members in self.groups.items():
            for name in members:
                found[name].append(group)
        return found

    def can_select(self, name: str) -> bool:
        is_built_in = name == EVERY_HOST or (name == UNGROUPED and self.ungrouped is not None)
        return is_built_in or name in self.hosts or name in self.groups

    def select_hosts(self, name: str) -> list[Host]:
        """The hosts that a host's name, a group's name or `all` stands for."""
        if name in self.hosts:
            return [self.hosts[name]]
        if name in self.groups:
            return [self.hosts[member] for member in self.groups[name]]
        if name == EVERY_HOST:
            return [host for host in self.hosts.values() if host.ssh is not None]
        if name == UNGROUPED and self.ungrouped is not None:
            return [self.hosts[member] for member in self.ungrouped]
        raise InputError(
            f"{self.path or FILE_NAME} has no host or group {name!r}.",
            suggest(name, [*self.hosts, *self.groups]),
        )


def find_config() -> Path | None:
    candidates = (folder / FILE_NAME for folder in (Path.cwd(), *Path.cwd().parents))
    return next(filter(Path.is_file, candidates), None)


def load_config(path: Path | None = None) -> Config:
    """Read `path`, else the nearest file from the working folder upward, else nothing."""
    path = path or find_config()
    if not path:
        return Config(store=StoreSettings().with_environment(FILE_NAME))
    return parse_config(read_toml(path), path.absolute())


def parse_config(values: Mapping[str, Any], path: Path) -> Config:
    version = values.get("version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}.", "Upgrade orchestrate.")
    document = _read_table(_Document, values, path, "")
    fleet = _read_table(FleetSettings, document.fleet, path, "fleet")
    listed, groups = _read_inventory(fleet.inventory, path)
    ungrouped = groups.pop(UNGROUPED, None)
    # The document's own tables add to the inventory's hosts and groups, and override them.
    names = dict.fromkeys([*listed, *document.hosts])
    for name, members in document.groups.items():
        groups[name] = groups.get(name, ()) + members
    if len(names) > MAX_HOSTS:
        raise InputError(f"{path} has more than {MAX_HOSTS:,} hosts.", "Split the fleet.")
    if len(document.models) + len(document.deploy) > MAX_TABLES:
        raise InputError(f"{path} has more than {MAX_TABLES:,} models and deploys.", "Split it.")
    for name in (*document.hosts, *document.groups, *document.models):
        _check_name(name, path)
    images = _read_table(ImageSettings, document.images, path, "images")
    store = _read_table(StoreSettings, document.store, path, "store").with_environment(path)
    hosts = {
        name: _read_host(name, document.hosts.get(name, {}), listed.get(name), images, store, path)
        for name in names
    }
    return Config(
        path=path,
        images=images,
        hosts=hosts,
        groups=_gather_groups(hosts, groups, path),
        models={
            name: _read_table(ModelEntry, table, path, f"models.{name}")
            for name, table in document.models.items()
        },
        deploy=tuple(
            _read_table(Deploy, table, path, f"deploy[{number}]")
            for number, table in enumerate(document.deploy, 1)
        ),
        fleet=fleet,
        in_inventory=frozenset(listed),
        ungrouped=ungrouped,
        store=store,
    )


def _read_inventory(
    inventory: Path | None, path: Path
) -> tuple[dict[str, "HostTable"], dict[str, tuple[str, ...]]]:
    if not inventory:
        return {}, {}
    from orchestrator.config.inventory import read_inventory

    return read_inventory(inventory, path.parent)


def _read_table(kind: type[SettingT], table: Mapping[str, Any], path: Path, key: str) -> SettingT:
    """Validate a table whose keys may be spelt as flags, and whose paths start at its file."""
    spelt = {name.replace("-", "_"): value for name, value in table.items()}
    setting = validate(kind, spelt, lambda inner: f"{path}: {f'{key}.{inner}'.strip('.')}")
    paths = changed_paths(setting, lambda written: resolve_path(path, written))
    if empty := next((name for name in paths if spelt.get(name) == ""), None):
        raise InputError(f"{path}: {key}.{empty} is empty.", "Give a path, or leave the key out.")
    return setting.model_copy(update=paths)


def changed_paths(setting: Setting, change: Callable[[Path], Path]) -> dict[str, Any]:
    """The fields that hold one path or several, with `change` applied to each path."""
    changed: dict[str, Any] = {}
    for name, value in setting:
        if isinstance(value, Path):
            changed[name] = change(value)
        elif isinstance(value, tuple) and value and isinstance(value[0], Path):
            changed[name] = tuple(map(change, value))
    return changed


def resolve_path(config_path: Path, written: Path | str) -> Path:
    """Resolve a path written in the config file, relative to that file's folder."""
    return config_path.parent / os.path.expanduser(written)


def _read_host(
    name: str,
    table: dict[str, Any],
    listed: "HostTable | None",
    shared: ImageSettings,
    store: StoreSettings,
    path: Path,
) -> Host:
    own = validate(_Document, {"images": table.get("images", {})}, lambda _: f"{path}: {name}")
    images = _read_table(ImageSettings, own.images, path, f"hosts.{name}.images")
    overrides = {
        key: {**getattr(shared, key), **value} if isinstance(value, dict) else value
        for key, value in images
        if key in images.model_fields_set
    }
    keys = {**table, "name": name, "images": shared.model_copy(update=overrides)}
    if "kubernetes" in table:
        return _read_pool(keys, store, path)
    # Only `local` may go without an address: any other name is taken as an SSH alias.
    defaults = listed.keys if listed else {} if name == LOCAL else {"ssh": name}
    host = _read_table(Host, {**defaults, **keys}, path, f"hosts.{name}")
    if listed and (fault := listed.fault_despite({key.replace("-", "_") for key in table})):
        return BlockedHost(**dict(host), cause=fault.cause, remedy=fault.remedy)
    return host


def _read_pool(keys: dict[str, Any], store: StoreSettings, path: Path) -> Host:
    place = f"hosts.{keys['name']}"
    if isinstance(table := keys["kubernetes"], dict):
        pool = _read_table(PoolSettings, table, path, f"{place}.kubernetes")
        keys = keys | {"kubernetes": pool.completed(store, f"{path}: {place}.kubernetes")}
    host = _read_table(Host, keys, path, place)
    if host.name == LOCAL:
        raise InputError(f"{path}: {LOCAL!r} is this machine.", "Give the pool another name.")
    if others := sorted(host.model_fields_set - POOL_HOST_KEYS):
        raise InputError(
            f"{path}: {place} is a Kubernetes pool, so it cannot have `{others[0]}`.",
            "Remove that key. Beside `kubernetes`, a pool takes `tensorrt`, `builder`, `groups` "
            "and `images`.",
        )
    return host


def _gather_groups(
    hosts: dict[str, Host], declared: dict[str, tuple[str, ...]], path: Path
) -> dict[str, tuple[str, ...]]:
    members = {group: dict.fromkeys(names) for group, names in declared.items()}
    for host in hosts.values():
        for group in host.groups:
            members.setdefault(group, {})[host.name] = None
    for group, names in members.items():
        if group in hosts:
            raise InputError(f"{path}: {group!r} is both a host and a group.", "Rename one.")
        for name in names:
            if name not in hosts:
                raise InputError(
                    f"{path}: groups.{group} lists {name!r}, which is not a host.",
                    suggest(name, hosts),
                )
    return {group: tuple(names) for group, names in members.items()}


def _check_name(name: str, path: Path) -> None:
    if not is_name(name):
        raise InputError(
            f"{path}: {name!r} cannot be a name, because names become file names.", NAME_RULE
        )
