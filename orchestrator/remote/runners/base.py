"""The interface of a runner."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from orchestrator.events import Reporter
from orchestrator.platforms.facts import Environment, Target
from orchestrator.remote.jobs.job import Launcher
from orchestrator.remote.jobs.queue import JobQueue


@dataclass(frozen=True)
class Runner(ABC):
    """Starts jobs in one environment on one target. It contacts nothing until `open`."""

    target: Target
    environment: Environment

    @property
    def setup_job(self) -> str | None:
        """The id of a job that `open` will start or attach to, such as an image build."""
        return None

    @abstractmethod
    def open(self, queue: JobQueue, reporter: Reporter) -> Launcher:
        """Make the target ready for jobs."""
