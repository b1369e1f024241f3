"""Failures that users can act on. Each has a cause, a remedy and an exit code."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any


class OrchestrateError(Exception):
    """The base of every expected failure."""

    exit_code = 1
    reports: Sequence[dict[str, Any]] = ()
    """When `check` raises it: the report on every model, with each fault that was found."""

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}" if self.remedy else self.cause

    def to_json(self) -> dict[str, Any]:
        return {"cause": self.cause, "remedy": self.remedy, "exit_code": self.exit_code}


class BuildFailed(OrchestrateError):
    """Work was started and failed: a build, its verification, a transfer or a rollout."""

    exit_code = 1


class InputError(OrchestrateError):
    """A file, name or option is wrong, whatever the target."""

    exit_code = 2


class Blocked(OrchestrateError):
    """The inputs are sound, but this target cannot do what was asked."""

    exit_code = 3


class Unreachable(OrchestrateError):
    """A host or server did not answer, or refused us."""

    exit_code = 4


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """A remedy for a mistyped name: the nearest valid one, else the first few."""
    names = sorted(valid)
    if nearest := get_close_matches(wrong, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if not names:
        return "None is defined."
    return f"Choose from: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}."
