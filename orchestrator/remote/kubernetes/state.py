"""What a Job and its pod say about a job, at one moment."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from orchestrator.images.catalogue import REPOSITORY
from orchestrator.images.recipe import ImageFacts
from orchestrator.platforms.facts import Facts
from orchestrator.remote.jobs.job import JobState, JobStatus
from orchestrator.remote.kubernetes.cluster import Cluster, Resource
from orchestrator.remote.kubernetes.job_spec import (
    COLLECTED,
    MANAGED_BY,
    NAME_PREFIX,
    RECORD,
    RUN_LABEL,
    job_name,
)
from orchestrator.values import Record


class JobRecord(Record):
    """The annotation by which any client can attach to a Job and collect it."""

    host: str = ""
    title: str = ""
    ticket: dict[str, Any] = {}
    settings: str = ""
    """A hash of the pool's settings and the image."""
    pool: str = ""
    """The `pool_id` that `facts` were read for."""
    facts: Facts | None = None
    image: ImageFacts | None = None


@dataclass(frozen=True)
class ObservedJob:
    job: Resource
    pod: Resource | None

    @property
    def id(self) -> str:
        return str(self.job["metadata"]["name"]).removeprefix(NAME_PREFIX).rpartition("-")[0]

    @property
    def run(self) -> str:
        return _run_of(self.job)

    @cached_property
    def record(self) -> JobRecord:
        try:
            return JobRecord.model_validate_json(self._annotations.get(RECORD, ""))
        except ValidationError:
            return JobRecord()

    @property
    def pod_status(self) -> Resource:
        return (self.pod or {}).get("status") or {}

    def container(self, state: str) -> Resource:
        """The details of `waiting`, `running` or `terminated`, if the builder is in that state."""
        details: Resource = self._builder.get("state", {}).get(state) or {}
        return details

    @property
    def image(self) -> ImageFacts | None:
        """What it runs in. Of an image that was named by its tag, only the pod has the digest."""
        image, digest = self.record.image, self._builder.get("imageID", "").partition("@")[2]
        return image and image.model_copy(update={"digest": image.digest or digest or None})

    def condition(self, *types: str) -> Resource:
        """The first of these conditions that is true of the Job or its pod."""
        conditions = [
            *((self.job.get("status") or {}).get("conditions") or ()),
            *(self.pod_status.get("conditions") or ()),
        ]
        return next((c for c in conditions if c["type"] in types and c["status"] == "True"), {})

    @property
    def is_deleted(self) -> bool:
        return not self.pod or "deletionTimestamp" in self.pod["metadata"]

    @property
    def state(self) -> JobState:
        # The container tells first, and the Job for longest.
        if ended := self.container("terminated"):
            return "succeeded" if ended["exitCode"] == 0 else "failed"
        if self.condition("Complete"):
            return "succeeded"
        is_doomed = self.pod and (self.is_deleted or self.pod_status.get("phase") == "Failed")
        if is_doomed or self.condition("Failed", "FailureTarget"):
            return "failed"
        return "running" if self.container("running") else "queued"

    @property
    def status(self) -> JobStatus:
        created = self.job["metadata"]["creationTimestamp"].replace("Z", "+00:00")
        return JobStatus(
            id=self.id,
            state=self.state,
            title=self.record.title,
            ticket=self.record.ticket,
            created=datetime.fromisoformat(created).timestamp(),
            exit_code=self.container("terminated").get("exitCode"),
            collected=COLLECTED in self._annotations,
        )

    @property
    def _builder(self) -> Resource:
        statuses = self.pod_status.get("containerStatuses") or ()
        return next((each for each in statuses if each["name"] == "builder"), {})

    @property
    def _annotations(self) -> dict[str, str]:
        return self.job["metadata"].get("annotations") or {}


def observe(cluster: Cluster, job_id: str) -> ObservedJob | None:
    if not (job := cluster.job(job_name(job_id, cluster.settings))):
        return None
    return ObservedJob(job, next(iter(cluster.pods(f"{RUN_LABEL}={_run_of(job)}")), None))


def observe_all(cluster: Cluster) -> list[ObservedJob]:
    """The jobs of every pool in the namespace."""
    ours = f"{MANAGED_BY}={REPOSITORY}"
    jobs = cluster.jobs(ours)
    pods = {_run_of(pod): pod for pod in cluster.pods(ours)} if jobs else {}
    return [ObservedJob(job, pods.get(_run_of(job))) for job in jobs]


def _run_of(resource: Resource) -> str:
    return str((resource["metadata"].get("labels") or {}).get(RUN_LABEL, ""))
