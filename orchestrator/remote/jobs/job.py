"""A job is long work on a target, which goes on even if its client disconnects."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from pydantic import Field, field_validator

from orchestrator.images.recipe import ImageFacts
from orchestrator.job_format import JobSpec
from orchestrator.text import printable
from orchestrator.values import Record

PYTHON = "{python}"
"""In a job's command: the runner's interpreter."""

JOB_ID_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,199}$"

JobState = Literal["absent", "prepared", "queued", "running", "succeeded", "failed", "lost"]


@dataclass(frozen=True)
class Job:
    """A command that runs in a folder of its own, with the builder's code beside it.

    It reads `job.json` and `in/`, writes `out/`, and may append to `events.jsonl`.
    """

    id: str
    """Derived from the content, so that the same work is only ever started once."""
    title: str
    spec: JobSpec = field(default_factory=JobSpec)
    """Written as job.json."""
    inputs: dict[str, Path] = field(default_factory=dict)
    """Local files, by their path under `in/`."""
    command: tuple[str, ...] = (PYTHON, "-m", "builders")
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    """Environment variables that are never written to the target's disk."""
    needs_slot: bool = True
    """Whether it waits its turn under the host-wide lock."""
    ticket: dict[str, Any] = field(default_factory=dict)
    """Data for whichever client collects the job. `collect_with` is the command that does so."""


class JobStatus(Record):
    id: str = Field(pattern=JOB_ID_PATTERN)
    state: JobState
    title: str = ""
    folder: str = ""
    """Its absolute path on the target."""
    ticket: dict[str, Any] = {}
    exit_code: int | None = None
    log_tail: str = ""
    created: float | None = Field(None, ge=0, lt=1e11)
    """Seconds since 1970, by the target's clock."""
    cancelled: bool = False
    rebooted: bool = False
    """Whether a restart of the target cut it short."""
    disk_full: bool = False
    collected: bool = False

    @field_validator("title", "log_tail")
    @classmethod
    def _make_printable(cls, text: str) -> str:
        return printable(text.replace("\r\n", "\n"))

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")


class ContainerMounts(Record):
    """The host's folders that a job's container mounts at their own paths."""

    cache: str
    locks: str


def supervisor_argv(python: str) -> list[str]:
    """The command that a launcher runs in the job's folder. `python` also replaces `PYTHON`."""
    return [python, "-m", "builders.onboard.supervise"]


class Diagnoser(Protocol):
    def diagnose(self, status: JobStatus) -> str | None:
        """Give a cause of failure that only the runner knows, such as a memory limit."""


class Launcher(Diagnoser, Protocol):
    """A runner that is ready on one host: it starts a job's supervisor, over any transport."""

    @property
    def image(self) -> ImageFacts | None:
        """The container image that its jobs run in, for the manifest."""

    def start(self, job: Job, folder: str) -> None:
        """Start the prepared job in `folder`, detached. Starting one twice is harmless."""

    def discard(self, job_id: str) -> None:
        """Remove what the runner keeps for a job that has ended."""
