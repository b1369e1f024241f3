"""A pool's jobs, seen from the client. The Job is the only record, so any client can attach."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

from orchestrator.errors import Blocked, BuildFailed, OrchestrateError
from orchestrator.events import SILENT, Reporter
from orchestrator.images.recipe import ImageFacts
from orchestrator.platforms.facts import Facts
from orchestrator.registries import DamagedArtifact
from orchestrator.remote.jobs.failures import CANCELLED
from orchestrator.remote.jobs.job import Job, JobStatus, Launcher
from orchestrator.remote.kubernetes.cluster import Cluster
from orchestrator.remote.kubernetes.diagnosis import (
    A_GPU,
    OtherGpu,
    failure_of,
    obstacle_of,
    was_oom_killed,
)
from orchestrator.remote.kubernetes.images import pinned
from orchestrator.remote.kubernetes.job_files import JobFiles, PodResult, new_run
from orchestrator.remote.kubernetes.job_spec import COLLECTED, job_name, job_spec
from orchestrator.remote.kubernetes.probe import forget_facts, pool_id
from orchestrator.remote.kubernetes.state import JobRecord, ObservedJob, observe, observe_all
from orchestrator.remote.kubernetes.watch import EVENT_MARK, JobWatch
from orchestrator.values import digest_of

KEEP_FAILED_SECONDS = 3600
"""For `jobs logs` and `kubectl describe`."""
LOG_TAIL_CHARACTERS = 8 << 10


class PoolQueue:
    """A `JobQueue`. Every method is safe to repeat, by this client or by several at once."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._host = cluster, cluster.host
        self.ran_in: ImageFacts | None = None
        """The image of the job that ended last, which another client may have chosen."""
        self._submitted: dict[str, ObservedJob] = {}
        self._ended: dict[str, tuple[ObservedJob, PodResult]] = {}

    @cached_property
    def _files(self) -> JobFiles:
        return JobFiles(self._host)

    def status(self, job_id: str) -> JobStatus:
        seen = observe(self._cluster, job_id)
        return seen.status if seen else JobStatus(id=job_id, state="absent")

    def submit(
        self, job: Job, launcher: Launcher, reporter: Reporter = SILENT, *, fresh: bool = False
    ) -> JobStatus:
        seen = observe(self._cluster, job.id)
        if seen and self._can_attach(seen, launcher.image, fresh):
            reporter.note(f"Attached to job {job.id} ({seen.state}) on {self._host.name}.")
        else:
            launcher.start(job, "")
            seen = observe(self._cluster, job.id)
        if not seen:
            raise BuildFailed(CANCELLED.cause, CANCELLED.remedy)
        self._submitted[job.id] = seen
        return seen.status

    def start(
        self, job: Job, image: ImageFacts, facts: Facts, reporter: Reporter, *, check_gpu: bool
    ) -> None:
        """Create the Job, in place of one that cannot serve."""
        cluster, run = self._cluster, new_run()
        record = JobRecord(
            host=self._host.name,
            title=job.title,
            ticket=job.ticket,
            settings=self._settings_id(image),
            pool=pool_id(cluster),
            facts=facts,
            image=image,
        ).model_dump_json(exclude_defaults=True)
        spec = partial(job_spec, cluster.settings, job.id, run, pinned(image), record=record)
        # A Job that the cluster would refuse costs no upload, and takes no other's place.
        cluster.create_job(spec(order=self._files.access()), dry_run=True)
        order = self._files.send(job, run, reporter)
        if check_gpu:
            order["gpu"] = {"name": facts.gpu, "compute_capability": facts.compute_capability}
        old = observe(cluster, job.id)
        if old and not self._can_attach(old, image, fresh=True):
            cluster.delete_job(old.job)
            self._tidy(old)
        cluster.create_job(spec(order=order))

    def await_start(self, job_id: str, reporter: Reporter = SILENT) -> None:
        with self._watching(job_id, reporter) as watch:
            watch.until_under_way()

    def wait(self, job_id: str, reporter: Reporter = SILENT) -> JobStatus:
        """Follow the job to its end. Raises if it never ran, or left no result to collect."""
        with self._watching(job_id, reporter) as watch:
            ended = watch.until_end()
        # A Job that has gone may have been collected by another client, who leaves its result.
        seen = ended or watch.last or self._submitted.get(job_id)
        result = self._files.result(seen.run) if seen else None
        if seen and result and not (result.exit_code and was_oom_killed(seen)):
            self._ended[job_id], self.ran_in = (seen, result), seen.image
            state = "failed" if result.exit_code else "succeeded"
            tail = result.log[-LOG_TAIL_CHARACTERS:]
            ending = {"state": state, "exit_code": result.exit_code, "log_tail": tail}
            return JobStatus.model_validate(seen.status.model_dump() | ending)
        if not ended:
            raise BuildFailed(CANCELLED.cause, CANCELLED.remedy)
        failure = failure_of(ended, self._cluster, "\n".join(watch.tail))
        if isinstance(failure, OtherGpu):
            forget_facts(self._cluster)
        with suppress(OrchestrateError):
            self._retire(ended)
        raise failure

    def collect(self, job_id: str, destination: Path, reporter: Reporter = SILENT) -> None:
        seen, result = self._ended[job_id]
        try:
            self._files.fetch(result, destination, reporter)
        except DamagedArtifact as error:
            self._cluster.delete_job(seen.job)  # Or a rerun would attach to the same result.
            raise BuildFailed(error.cause, "Run the same command again.") from error

    def mark_collected(self, job_id: str) -> None:
        if (seen := observe(self._cluster, job_id)) and not seen.status.is_active:
            self._retire(seen)

    def cancel(self, job_id: str) -> JobStatus:
        if not (seen := observe(self._cluster, job_id)):
            return JobStatus(id=job_id, state="absent")
        if not seen.status.is_active:
            return seen.status
        self._cluster.delete_job(seen.job)
        self._tidy(seen)
        return seen.status.model_copy(update={"state": "failed", "cancelled": True})

    def logs(self, job_id: str) -> str:
        if not (seen := observe(self._cluster, job_id)):
            return ""
        if not seen.status.is_active and (result := self._files.result(seen.run)):
            log = result.log
        else:
            lines = self._cluster.log(seen.pod) if seen.pod else ()
            log = "\n".join(line for line in lines if not line.startswith(EVENT_MARK))
        return JobStatus(id=job_id, state=seen.state, log_tail=log).log_tail

    def list(self) -> list[JobStatus]:
        cluster = self._cluster
        own = [
            each
            for each in observe_all(cluster)
            if each.job["metadata"]["name"] == job_name(each.id, cluster.settings)
            and (each.record.host == self._host.name or each.record.pool == pool_id(cluster))
        ]
        return sorted((each.status for each in own), key=lambda job: job.created or 0)

    def _can_attach(self, seen: ObservedJob, image: ImageFacts | None, fresh: bool) -> bool:
        if seen.state == "queued":
            return seen.record.settings == self._settings_id(image) or self._is_in_line(seen)
        if seen.state == "succeeded" and not fresh:
            with suppress(DamagedArtifact):
                return self._files.result(seen.run) is not None
        return seen.state == "running"

    def _is_in_line(self, seen: ObservedJob) -> bool:
        """Whether it only waits its turn on this pool's nodes. If not, new settings may help."""
        obstacle = obstacle_of(seen, self._cluster)
        is_healthy = obstacle.waiting_for == A_GPU if obstacle else bool(seen.pod)
        return is_healthy and seen.record.pool == pool_id(self._cluster)

    @contextmanager
    def _watching(self, job_id: str, reporter: Reporter) -> Iterator[JobWatch]:
        watch = JobWatch(self._cluster, job_id, reporter, self._cluster.settings.wait_minutes * 60)
        try:
            yield watch
        except Blocked:
            if watch.last and not observe(self._cluster, job_id):  # It could never start.
                self._tidy(watch.last)
            raise

    def _settings_id(self, image: ImageFacts | None) -> str:
        settings = self._cluster.settings.model_dump(
            exclude={"context", "ca_bundle", "wait_minutes"}
        )
        return digest_of([settings, image and pinned(image)])[:16]

    def _retire(self, seen: ObservedJob) -> None:
        if seen.state == "succeeded":
            self._cluster.delete_job(seen.job)
        else:
            change = {
                f"/metadata/annotations/{COLLECTED.replace('/', '~1')}": "true",
                "/spec/ttlSecondsAfterFinished": KEEP_FAILED_SECONDS,
            }
            self._cluster.patch_job(seen.job, change)
        self._tidy(seen)

    def _tidy(self, seen: ObservedJob) -> None:
        with suppress(OrchestrateError):  # This client may have no registry to write to.
            self._files.tidy(seen.run)
