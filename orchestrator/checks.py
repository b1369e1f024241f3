"""The result of one check of an engine, as manifests and `verify` give it."""

from typing import Any, Literal

from orchestrator.values import Record


class Check(Record):
    """One check of an engine. One that did not run says why, and is never shown as passed."""

    status: Literal["passed", "failed", "not_run"]
    reason: str | None = None
    figures: dict[str, Any] = {}

    @classmethod
    def not_run(cls, reason: str) -> "Check":
        return cls(status="not_run", reason=reason)

    @classmethod
    def judged(cls, failure: str | None, **figures: Any) -> "Check":
        return cls(status="failed" if failure else "passed", reason=failure, figures=figures)
