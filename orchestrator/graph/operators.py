"""What one TensorRT's ONNX parser imports, read from the tables in `targets/`."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.locations import bundled
from orchestrator.text import read_toml
from orchestrator.values import Version, parse_version

_NVIDIA_PREFIX = "TRT_"
"""NVIDIA's tools write operators of their own, such as TRT_FP8QuantizeLinear."""


@dataclass(frozen=True)
class Limit:
    """A row of operator_limits.toml, which explains the fields."""

    operators: str
    since: str = "0"
    before: str | None = None
    when: dict[str, Any] = field(default_factory=dict)
    on: list[str] = field(default_factory=list)
    input: str | None = None
    constant: list[str] = field(default_factory=list)
    zero: str | None = None
    only: dict[str, list[Any]] = field(default_factory=dict)
    never: dict[str, str] = field(default_factory=dict)
    not_on: list[str] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    outputs: int | None = None

    def applies_to(self, version: Version) -> bool:
        is_lifted = self.before is not None and parse_version(self.before) <= version
        return parse_version(self.since) <= version and not is_lifted


@dataclass(frozen=True)
class ParserSupport:
    operators: frozenset[str]
    plugins: frozenset[str]
    types: frozenset[str]
    limits: dict[str, list[Limit]]
    """By operator."""

    def imports(self, op: str) -> bool:
        """Whether the parser or a built-in plugin takes it. Like them, this ignores the domain."""
        return op in self.operators or op in self.plugins or op.startswith(_NVIDIA_PREFIX)


@cache
def support_of(tensorrt: TensorRTCapabilities) -> ParserSupport:
    is_rtx, rtx = tensorrt.generation == "rtx", _table()["rtx"]
    version = parse_version(rtx["like"]) if is_rtx else (*tensorrt.version, 0)
    removed = _names_up_to("removed", version)
    operators = _names_up_to("operators", version) - removed
    plugins = _names_up_to("plugins", version) - removed
    if is_rtx:
        operators, plugins = operators - set(rtx["lacks"].split()), rtx["plugins"].split()
    limits = defaultdict(list)
    for limit in all_limits():
        if limit.applies_to(version):
            for op in limit.operators.split():
                limits[op].append(limit)
    return ParserSupport(
        operators, frozenset(plugins), _names_up_to("types", version), dict(limits)
    )


def is_in_some_version(op: str) -> bool:
    """Whether any TensorRT imports the operator without a plugin library."""
    return op in _all_names() or op.startswith(_NVIDIA_PREFIX)


def parser_versions() -> list[str]:
    """The versions that read more than the one before, oldest first."""
    added = {version for table in ("operators", "plugins", "types") for version in _table()[table]}
    lifted = {limit.before for limit in all_limits() if limit.before}
    return sorted(added | lifted, key=parse_version)


@cache
def all_limits() -> list[Limit]:
    rows = read_toml(bundled("targets") / "operator_limits.toml")["limits"]
    return [Limit(**row) for row in rows]


@cache
def _table() -> dict[str, Any]:
    return read_toml(bundled("targets") / "operators.toml")


@cache
def _all_names() -> frozenset[str]:
    rows = [*_table()["operators"].values(), *_table()["plugins"].values()]
    return frozenset(" ".join(rows).split())


def _names_up_to(table: str, version: Version) -> frozenset[str]:
    rows = [names for since, names in _table()[table].items() if parse_version(since) <= version]
    return frozenset(" ".join(rows).split())
