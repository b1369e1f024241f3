"""Ansible's YAML inventories and variable files. No message repeats a value."""

import re
from pathlib import Path
from typing import Any

import yaml

from orchestrator.config.hosts import MAX_HOSTS
from orchestrator.config.inventory_model import Inventory, Variables, keep_variable
from orchestrator.errors import InputError, suggest

MAX_ENTRIES = 1_000_000
"""Counted each time that they are read, since an alias repeats them at no cost in bytes."""

_SECTIONS = ("hosts", "children", "vars")
_NULL = "tag:yaml.org,2002:null"


def read_yaml(text: str, path: Path) -> Inventory:
    document = _YamlDocument(text, path)
    groups = list(document.entries(document.root).items())
    if any(name == "plugin" and isinstance(node, yaml.ScalarNode) for name, node in groups):
        raise InputError(
            f"{path} configures a dynamic inventory.",
            "Save its hosts with `ansible-inventory --list --yaml`, and name that file.",
        )
    seen = set()
    for name, node in groups:  # The list grows as children are found.
        if (name, id(node)) not in seen:
            seen.add((name, id(node)))
            groups += document.read_group(name, node)
    return document.inventory


def read_variables(text: str, path: Path) -> Variables:
    document = _YamlDocument(text, path)
    return document.variables(document.root)


class _Loader(yaml.SafeLoader):
    """Stops at a mapping that is too long, since reading YAML is slow."""

    def __init__(self, text: str, path: Path) -> None:
        super().__init__(text)
        self._path = path

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        if isinstance(parent, yaml.MappingNode) and len(parent.value) > MAX_HOSTS:
            raise InputError(
                f"{self._path}, line {parent.start_mark.line + 1} lists more than {MAX_HOSTS:,} "
                "hosts or variables.",
                "Split the fleet.",
            )
        return super().compose_node(parent, index)


def _compose(text: str, path: Path) -> yaml.Node | None:
    try:
        return _Loader(text, path).get_single_node()
    except yaml.YAMLError:
        if "\t" not in text:
            raise
    # YAML forbids tabs where editors put them, and no value that is kept has one.
    _refuse_mixed_indents(text, path)
    return _Loader(text.expandtabs(), path).get_single_node()


def _refuse_mixed_indents(text: str, path: Path) -> None:
    """Mixed with spaces, a tab's width would decide which group a host is in."""
    seen: set[str] = set()
    for number, line in enumerate(text.split("\n"), 1):
        if indent := re.match(r"[ \t]+(?=[^\s#])", line):
            seen.update(indent[0])
        if len(seen) > 1:
            raise InputError(
                f"{path}, line {number}: the file is indented with both tabs and spaces.",
                "Indent it with spaces only.",
            )


class _YamlDocument:
    """Reads YAML nodes, which have line numbers and need no constructor for a `!vault` tag."""

    def __init__(self, text: str, path: Path) -> None:
        self.inventory = Inventory()
        self._path = path
        self._entries_read = 0
        self._entries: dict[int, dict[str, yaml.Node]] = {}
        try:
            self.root = _compose(text, path)
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            mark = getattr(error, "problem_mark", None)
            place = f"{path}, line {mark.line + 1}" if mark else str(path)
            raise InputError(
                f"{place} is not valid YAML.", "Check its indents and quotes."
            ) from None

    def read_group(self, name: str, node: yaml.Node) -> list[tuple[str, yaml.Node]]:
        """Add a group's hosts and variables, and return its children."""
        group, sections = self.inventory.groups[name], self.entries(node)
        for key, section in sections.items():
            if key not in _SECTIONS:
                raise InputError(
                    f"{self._place(section)}: the group {name!r} has an unknown key {key[:40]!r}.",
                    suggest(key, _SECTIONS),
                )
        group.variables.update(self.variables(sections.get("vars")))
        for pattern, host in self._names(sections.get("hosts")).items():
            self.inventory.add_hosts(name, pattern, self.variables(host), self._place(host))
        children = self._names(sections.get("children"))
        for child, body in children.items():
            self.inventory.count_membership(self._place(body))
            group.children[child] = None
        return list(children.items())

    def variables(self, node: yaml.Node | None) -> Variables:
        variables: Variables = {}
        for key, value in self.entries(node).items():
            if value.tag != _NULL:
                is_plain = isinstance(value, yaml.ScalarNode) and "vault" not in value.tag
                keep_variable(variables, key, value.value if is_plain else None, self._place(value))
        return variables

    def entries(self, node: yaml.Node | None, depth: int = 0) -> dict[str, yaml.Node]:
        """A mapping's entries, with those that `<<` merges in."""
        if node is None or node.tag == _NULL:
            return {}
        if id(node) not in self._entries:
            self._entries[id(node)] = self._merge(node, depth)
        self._entries_read += len(self._entries[id(node)])
        if self._entries_read > MAX_ENTRIES:
            raise InputError(
                f"{self._path} has more than {MAX_ENTRIES:,} entries, counting aliases.",
                "Give shared variables to a group.",
            )
        return self._entries[id(node)]

    def _merge(self, node: yaml.Node, depth: int) -> dict[str, yaml.Node]:
        if not isinstance(node, yaml.MappingNode) or depth > 100:
            raise InputError(
                f"{self._place(node)} is not a mapping.",
                "Write each entry as `NAME:`, with no dash.",
            )
        merged: dict[str, yaml.Node] = {}
        own = {key.value: value for key, value in node.value if isinstance(key, yaml.ScalarNode)}
        if source := own.pop("<<", None):
            parts = source.value if isinstance(source, yaml.SequenceNode) else [source]
            for part in reversed(parts):  # The first one wins.
                merged |= self.entries(part, depth + 1)
        return merged | own

    def _names(self, node: yaml.Node | None) -> dict[str, yaml.Node]:
        """Ansible also takes a single name in place of a mapping."""
        if isinstance(node, yaml.ScalarNode) and node.tag != _NULL:
            return {node.value: yaml.ScalarNode(_NULL, "", node.start_mark)}
        return self.entries(node)

    def _place(self, node: yaml.Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}"
