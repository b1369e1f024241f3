"""What is kept of an Ansible inventory. Every other variable, secret or not, is dropped unread."""

import re
import string
from collections import defaultdict
from dataclasses import dataclass, field

from orchestrator.config.hosts import MAX_HOSTS, Host
from orchestrator.errors import InputError, suggest

MAX_MEMBERSHIPS = 200_000
"""Limits hosts and children summed over all groups, which ranges and YAML aliases can multiply."""
OWN_PREFIX = "orchestrate_"

_OWN_KEYS = {
    OWN_PREFIX + key for key in Host.model_fields.keys() - {"name", "ssh", "groups", "images"}
}
_CONNECTION = re.compile(r"ansible_(?:ssh_)?(host|user|port)|ansible_(connection)")
_RANGE = re.compile(
    r"\[(?:([0-9]{0,9}):([0-9]{1,9})|([a-zA-Z]):([a-zA-Z]))(?::([1-9][0-9]{0,8}))?\]"
)
_PATTERN = re.compile(r"((?:[\w.+@-]|\[[\w:]*\]){1,200})(?::([0-9]{1,5}))?")
_RANGE_FORM = "Write a range as gate-[01:20], gate-[a:f] or gate-[0:20:2]."


@dataclass(frozen=True)
class InventoryValue:
    text: str | None
    """`None` is something that only Ansible can read: a vault value, a template or a structure."""
    place: str


Variables = dict[str, InventoryValue]


def keep_variable(variables: Variables, key: str, text: str | None, place: str) -> None:
    if match := _CONNECTION.fullmatch(key):
        key = f"ansible_{match[1] or match[2]}"
    elif not key.lower().startswith(OWN_PREFIX):
        return
    elif key not in _OWN_KEYS:
        raise InputError(f"{place}: {key:.60} is not a known key.", suggest(key.lower(), _OWN_KEYS))
    is_plain = text is not None and not re.search(r"\{[{%]|\$ANSIBLE_VAULT|!vault", text)
    variables[key] = InventoryValue(text if is_plain else None, place)


@dataclass
class HostGroup:
    hosts: dict[str, None] = field(default_factory=dict)
    children: dict[str, None] = field(default_factory=dict)
    variables: Variables = field(default_factory=dict)


@dataclass
class Inventory:
    hosts: dict[str, Variables] = field(default_factory=dict)
    groups: defaultdict[str, HostGroup] = field(default_factory=lambda: defaultdict(HostGroup))
    memberships: int = 0

    def add_hosts(self, group: str, pattern: str, variables: Variables, place: str) -> None:
        if not (match := _PATTERN.fullmatch(pattern)):
            raise InputError(
                f"{place} does not start with a host's name.",
                "Write NAME or NAME:PORT. An IPv6 address goes in ansible_host.",
            )
        port = {"ansible_port": InventoryValue(match[2], place)} if match[2] else {}
        for name in _expand(match[1], place):
            self.hosts.setdefault(name, {}).update(port | variables)
            self.groups[group].hosts[name] = None
            self.count_membership(place)
        if len(self.hosts) > MAX_HOSTS:
            raise _too_many(place)

    def count_membership(self, place: str) -> None:
        self.memberships += 1
        if self.memberships > MAX_MEMBERSHIPS:
            raise InputError(
                f"{place}: hosts and groups are named more than {MAX_MEMBERSHIPS:,} times.",
                "Split the inventory.",
            )


def _expand(pattern: str, place: str) -> list[str]:
    if not (match := _RANGE.search(pattern)):
        if "[" in pattern:
            raise InputError(f"{place} has a range that cannot be read.", _RANGE_FORM)
        return [pattern]
    low, high, first, last, step = match.groups()
    letters = string.ascii_letters
    ends = (letters.index(first), letters.index(last)) if first else (int(low or 0), int(high))
    numbers = range(ends[0], ends[1] + 1, int(step or 1))
    if not numbers:
        raise InputError(f"{place} has a range that runs backwards.", _RANGE_FORM)
    heads, tails = _expand(pattern[: match.start()], place), _expand(pattern[match.end() :], place)
    if len(numbers) * len(tails) > MAX_HOSTS:
        raise _too_many(place)
    width = len(low) if low and low.startswith("0") else 0
    middles = [letters[n] if first else str(n).zfill(width) for n in numbers]
    return [heads[0] + middle + tail for middle in middles for tail in tails]


def _too_many(place: str) -> InputError:
    return InputError(f"{place} makes more than {MAX_HOSTS:,} hosts.", "Split the fleet.")
