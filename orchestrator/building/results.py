"""The result of building one model for one target."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from orchestrator.errors import Blocked, OrchestrateError
from orchestrator.planning.plan import Plan
from orchestrator.store.manifest import Manifest, manifest_path

Status = Literal["planned", "running", "built", "cached", "blocked", "failed"]


@dataclass(frozen=True)
class BuildResult:
    model: str
    target: str
    status: Status
    reason: str | None = None
    """Why it was built, blocked or failed, or what was reused."""
    engine: Path | None = None
    manifest: Manifest | None = None
    plan: Plan | None = None
    error: OrchestrateError | None = None

    @classmethod
    def of(cls, plan: Plan, status: Status, reason: str | None) -> "BuildResult":
        return cls(plan.model.name, plan.target.name, status, reason, plan=plan)

    @classmethod
    def of_error(cls, model: str, target: str, error: OrchestrateError) -> "BuildResult":
        status: Status = "blocked" if isinstance(error, Blocked) else "failed"
        return cls(model, target, status, error.cause, error=error)

    @classmethod
    def stopped_by(cls, error: OrchestrateError, plan: Plan) -> "BuildResult":
        return replace(cls.of_error(plan.model.name, plan.target.name, error), plan=plan)

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "target": self.target,
            "status": self.status,
            "engine": self.engine and str(self.engine),
            "manifest": self.engine and str(manifest_path(self.engine)),
            "reason": self.reason,
            "remedy": self.error and self.error.remedy,
            "plan": self.plan and self.plan.summary(),
        }


def exit_code_of(results: list[BuildResult]) -> int:
    """The lowest code of any error, so that a failure is not hidden behind an offline host."""
    return min((result.error.exit_code for result in results if result.error), default=0)
