"""Ansible's INI inventories. No message repeats a line, which may contain a password."""

import re
import shlex
from pathlib import Path

from orchestrator.config.inventory_model import Inventory, Variables, keep_variable
from orchestrator.errors import InputError, suggest

MAX_LINE_CHARACTERS = 20_000

_SECTION = re.compile(r"\[([^:\]\s]+)(?::(\w+))?\]\s*(?:[#;].*)?")
_CHILD = re.compile(r"([^:\]\s=#;]+)\s*(?:[#;].*)?")
_KINDS = ("hosts", "vars", "children")


def read_ini(text: str, path: Path) -> Inventory:
    inventory = Inventory()
    group, kind = "ungrouped", "hosts"
    declared, referred = {"all", "ungrouped"}, {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        place = f"{path}, line {number}"
        if not line or line.startswith(("#", ";")):
            continue
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(f"{place} has over {MAX_LINE_CHARACTERS:,} characters.", "Split it.")
        if section := _SECTION.fullmatch(line):
            group, kind = section[1], section[2] or "hosts"
            if kind not in _KINDS:
                raise InputError(f"{place} has an unknown kind of section.", suggest(kind, _KINDS))
            inventory.groups[group]  # An empty group still exists.
            if kind == "vars":
                referred[group] = place
            else:
                declared.add(group)
        elif kind == "hosts":
            _read_host(line, inventory, group, place)
        elif kind == "vars":
            _read_variable(line, inventory.groups[group].variables, place)
        elif child := _CHILD.fullmatch(line):
            inventory.groups[group].children[child[1]] = None
            referred[child[1]] = place
        else:
            raise InputError(f"{place} is not a group's name.", "Write one name a line.")
    for name, place in referred.items():
        if name not in declared:
            raise InputError(f"{place}: there is no group {name!r}.", suggest(name, declared))
    return inventory


def _read_host(line: str, inventory: Inventory, group: str, place: str) -> None:
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split = True
    words = []
    try:
        while (word := lexer.get_token()) is not None and not word.startswith(";"):
            words.append(word)
    except ValueError:
        raise InputError(f"{place} has a quote that is not closed.", "Close it.") from None
    variables: Variables = {}
    for word in words[1:]:
        key, equals, value = word.partition("=")
        if not equals:
            raise InputError(
                f"{place} has a word that is not KEY=VALUE.", "Quote a value that has spaces."
            )
        keep_variable(variables, key, value, place)
    inventory.add_hosts(group, words[0] if words else "", variables, place)


def _read_variable(line: str, variables: Variables, place: str) -> None:
    key, equals, value = map(str.strip, line.partition("="))
    if not equals:
        raise InputError(f"{place} is not KEY=VALUE.", "Hosts go under [GROUP], not [GROUP:vars].")
    quoted = re.match(r"""(["'])(.*?)\1""", value)
    text = quoted[2] if quoted else re.split(r"\s[#;]", value)[0].strip()
    keep_variable(variables, key, text, place)
