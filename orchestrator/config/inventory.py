"""Hosts and groups from an Ansible inventory, as the tables that `orchestrate.toml` would have."""

import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from orchestrator.config.hosts import Host
from orchestrator.config.inventory_ini import read_ini
from orchestrator.config.inventory_model import OWN_PREFIX, Inventory, InventoryValue, Variables
from orchestrator.config.validation import validate
from orchestrator.errors import InputError
from orchestrator.text import read_text

MAX_INVENTORY_BYTES = 4 << 20

_YAML_SUFFIXES = (".yml", ".yaml", ".json")
_VAULT = "$ANSIBLE_VAULT"
_FORMS = {"ansible_host": r"[\w.+%:-]+", "ansible_user": r"\w[\w.@+-]*", "ansible_port": r"\d{1,5}"}

HostTables = dict[str, dict[str, Any]]


def read_inventory(path: Path) -> tuple[HostTables, dict[str, tuple[str, ...]]]:
    inventory = _parse(path)
    ranked = _parents_first(inventory, path)
    members = _members(inventory, ranked, path)
    # In Ansible's order of precedence, the weakest first.
    variables: dict[str, Variables] = {name: {} for name in inventory.hosts}
    layers = [(group, inventory.groups[group].variables) for group in ranked]
    layers += [(group, _saved_variables(path.parent / "group_vars", group)) for group in ranked]
    for group, layer in layers:
        for name in members[group] if layer else ():
            variables[name] |= layer
    for name, own in inventory.hosts.items():
        variables[name] |= own | _saved_variables(path.parent / "host_vars", name)
    groups = {
        group: tuple(names)
        for group, names in members.items()
        if group not in ("all", "ungrouped") and list(names) != [group]
    }
    return {name: _table(name, found) for name, found in variables.items()}, groups


def _parse(path: Path) -> Inventory:
    text = read_text(path, MAX_INVENTORY_BYTES)
    if text.startswith(_VAULT):
        raise InputError(
            f"{path} is encrypted with Ansible Vault.",
            "Keep the hosts in a plain file, and the secrets in group_vars/.",
        )
    first = next((line for line in map(str.strip, text.split("\n")) if line[:1] not in "#;"), "")
    looks_like_yaml = re.match(r"---|%YAML|\{|[\w.-]+:(\s|$)", first)
    if path.suffix.lower() not in _YAML_SUFFIXES and not looks_like_yaml:
        return read_ini(text, path)
    from orchestrator.config.inventory_yaml import read_yaml

    return read_yaml(text, path)


def _parents_first(inventory: Inventory, path: Path) -> list[str]:
    """The groups, sorted by depth and then by name."""
    parents: dict[str, list[str]] = {name: ["all"] for name in inventory.groups} | {"all": []}
    for name, group in inventory.groups.items():
        for child in group.children:
            parents[child].append(name)
    depths: dict[str, int] = {}
    try:
        for name in TopologicalSorter(parents).static_order():
            depths[name] = max((depths[parent] + 1 for parent in parents[name]), default=0)
    except CycleError as error:
        loop = " > ".join(error.args[1][:10])
        raise InputError(
            f"{path} has groups that contain each other: {loop}.", "Part them."
        ) from None
    return sorted(depths, key=lambda name: (depths[name], name))


def _members(inventory: Inventory, ranked: list[str], path: Path) -> dict[str, dict[str, None]]:
    members = {"all": dict.fromkeys(inventory.hosts)}
    for name in reversed(ranked[1:]):
        group = inventory.groups[name]
        members[name] = dict(group.hosts)
        for host in (host for child in group.children for host in members[child]):
            inventory.count_membership(str(path))
            members[name][host] = None
    return members


def _saved_variables(folder: Path, name: str) -> Variables:
    """Read variables from `group_vars/` or `host_vars/`, skipping vault-encrypted files."""
    if not folder.is_dir() or "/" in name or len(name) > 200:
        return {}
    from orchestrator.config.inventory_yaml import read_variables

    suffixes = ("", *_YAML_SUFFIXES)
    files = [folder / f"{name}{suffix}" for suffix in suffixes]
    if files[0].is_dir():
        files = sorted(f for f in files[0].rglob("[!.]*") if f.suffix in suffixes)
    variables: Variables = {}
    for file in filter(Path.is_file, files):
        if not (text := read_text(file, MAX_INVENTORY_BYTES)).startswith(_VAULT):
            variables |= read_variables(text, file)
    return variables


def _table(name: str, variables: Variables) -> dict[str, Any]:
    texts = {key: _text(key, value) for key, value in variables.items()}
    host, user, port = (texts.get(key) for key in _FORMS)
    address = f"[{host}]" if host and ":" in host else host or name
    address = f"{f'{user}@' if user else ''}{address}{f':{port}' if port else ''}"
    table = {"ssh": None if texts.get("ansible_connection") == "local" else f"ssh://{address}"}
    for key in (key for key in texts if key.startswith(OWN_PREFIX)):
        table |= _host_setting(key, texts[key], variables[key].place)
    return table


def _host_setting(key: str, text: str, place: str) -> dict[str, Any]:
    own = key.removeprefix(OWN_PREFIX)
    host = validate(Host, {"name": "", own: text}, lambda _: f"{place}: {key}")
    return {own: getattr(host, own)}


def _text(key: str, value: InventoryValue) -> str:
    if value.text is None:
        raise InputError(
            f"{value.place}: {key} is a vault value, a template or a structure, "
            "which only Ansible can read.",
            "Write it plainly, or leave it to ~/.ssh/config.",
        )
    if not re.fullmatch(_FORMS.get(key, ".+"), value.text):
        raise InputError(f"{value.place}: {key} is not valid.", "Correct it.")
    return value.text
