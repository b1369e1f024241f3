"""The jobs that build one engine: one, or for INT8 at most two."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.building.build_log import BuildLog
from orchestrator.building.context import Context
from orchestrator.building.conversion import ConvertedModel
from orchestrator.building.jobs import JobResult, release, run_job
from orchestrator.building.request import BuildRequest
from orchestrator.errors import BuildFailed
from orchestrator.planning import Plan
from orchestrator.remote.jobs.job import Job
from orchestrator.values import digest_of


class BuildJobs:
    """A job that has succeeded stays on its target until the engine is stored or rejected.

    So after a crash, a lost link or a full disk, the next run collects it and builds nothing.
    """

    def __init__(
        self, request: BuildRequest, context: Context, scratch: Path, log: BuildLog
    ) -> None:
        self._request, self._plan = request, request.plan
        self._context, self._scratch, self._log = context, scratch, log
        self._succeeded: list[Job] = []

    def run(
        self,
        source: ConvertedModel,
        feeds: Sequence[Path],
        variant: str,
        meanwhile: Callable[[], object],
    ) -> JobResult:
        """Build, and run the engine on `feeds`. `variant` tells one INT8 attempt from another."""
        plan, context = self._plan, self._context
        self._request.require_unchanged(context.store.digests)
        caches, fingerprint = context.store.timing_caches, plan.environment.fingerprint
        borrowed = caches.borrow(fingerprint, self._scratch)
        # With the recipe, since a job that an earlier release left is not what this one records.
        name = digest_of([self._request.key, self._request.recipe, variant])[:16]
        job = Job(
            id=f"build-{name}",
            title=f"{plan.model.name} ({plan.options.precision}) for {plan.target.name}",
            spec=_spec(plan, feeds, borrowed) | source.spec,
            inputs=source.files | {path.name: path for path in (*borrowed, *feeds)},
            ticket={"collect_with": context.collect_with},
        )
        finished = run_job(job, plan.target, plan.environment, context, self._scratch, meanwhile)
        for stage, seconds in finished.result.timings.items():
            self._log.spent(f"builder {stage}", seconds)
        caches.keep(fingerprint, finished.folder / "timing.cache", borrowed)
        if finished.failure:
            release(job, plan.target, context)
            raise finished.failure
        self._succeeded.append(job)
        return finished

    @contextmanager
    def validation(self) -> Iterator[None]:
        """A failure in this block rejects the engine, so the next run builds another."""
        try:
            yield
        except BuildFailed:
            self.release()
            raise

    def release(self) -> None:
        for job in self._succeeded:
            release(job, self._plan.target, self._context)


def _spec(plan: Plan, feeds: Sequence[Path], timing_caches: Sequence[Path]) -> dict[str, Any]:
    options = plan.options
    return {
        "task": "build",
        "generation": plan.environment.generation,
        "tensorrt": plan.environment.tensorrt,
        "has_gpu": plan.environment.has_gpu,
        "precision": options.precision,
        "fp32_tensors": [],
        "fp16_tensors": [],
        "profile": {},
        "workspace_mib": plan.workspace_mib,
        "optimization_level": options.optimization_level,
        "tactic_sources": options.tactic_sources,
        "timing_caches": [f"in/{path.name}" for path in timing_caches],
        "calibration": None,
        "dla": None if options.dla is None else {"core": options.dla, "strict": options.dla_strict},
        "plugins": plan.route.plugins,
        "feeds": [f"in/{path.name}" for path in feeds],
        "measure_latency": bool(feeds),
    }
