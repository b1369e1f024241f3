"""The runner of a pool: each job is a Kubernetes Job, in an image from the user's registry."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestrator.events import Reporter
from orchestrator.images.recipe import ImageFacts
from orchestrator.platforms.facts import Facts
from orchestrator.remote.jobs.job import Job, JobStatus, Launcher
from orchestrator.remote.jobs.queue import JobQueue
from orchestrator.remote.runners.base import Runner

if TYPE_CHECKING:
    from orchestrator.remote.kubernetes.pool import PoolQueue


class KubernetesRunner(Runner):
    def open(self, queue: JobQueue, reporter: Reporter) -> Launcher:
        from orchestrator.remote.kubernetes.images import builder_image
        from orchestrator.remote.kubernetes.pool import PoolQueue

        assert isinstance(queue, PoolQueue)
        image = builder_image(self.target.host, self.environment)
        return PodLauncher(queue, image, self.target.facts, self.environment.has_gpu, reporter)


@dataclass(frozen=True)
class PodLauncher:
    pool: "PoolQueue"
    chosen: ImageFacts
    facts: Facts
    has_gpu: bool
    reporter: Reporter

    @property
    def image(self) -> ImageFacts:
        return self.pool.ran_in or self.chosen

    def start(self, job: Job, folder: str) -> None:
        self.pool.start(job, self.chosen, self.facts, self.reporter, check_gpu=self.has_gpu)

    def diagnose(self, status: JobStatus) -> str | None:
        """The pool has already raised any failure that only the cluster knows of."""
        return None

    def discard(self, job_id: str) -> None:
        """The Job stays until it is marked as collected."""
