"""Following a Job to its end: what it waits for, then its stages, progress and log."""

import itertools
import time
from collections import deque

from orchestrator.errors import Blocked, Unreachable
from orchestrator.events import Reporter
from orchestrator.remote.jobs.failures import SHOWN_LOG_LINES
from orchestrator.remote.jobs.follow import report_event
from orchestrator.remote.kubernetes.cluster import ApiDown, Cluster
from orchestrator.remote.kubernetes.diagnosis import obstacle_of
from orchestrator.remote.kubernetes.state import ObservedJob, observe
from orchestrator.text import format_duration, printable

EVENT_MARK = "::event::"
"""Starts the lines of a pod's log that come from events.jsonl."""
FIRST_POLL_SECONDS = 0.1
LAST_POLL_SECONDS = 3.0
OUTAGE_SECONDS = 120
"""A control plane that is being upgraded is back within this."""
REPLACEMENT_SECONDS = 1.0
START_SECONDS = 1800
"""For a pod that nothing is known to hold up. Its image may have 13 GB."""
STARTING = "starting the pod"


class JobWatch:
    def __init__(self, cluster: Cluster, job_id: str, reporter: Reporter, patience: float) -> None:
        """`patience` is the seconds for which to wait behind one obstacle."""
        self._cluster, self._job_id, self._reporter = cluster, job_id, reporter
        self._patience = patience
        self.last: ObservedJob | None = None
        self.tail: deque[str] = deque(maxlen=SHOWN_LOG_LINES)
        self._stage, self._since = "", time.monotonic()
        self._lines_shown = 0

    def until_under_way(self) -> None:
        """Return once its pod has started, or waits for something that may come."""
        while (
            (seen := self._observe()) and seen.state == "queued" and self._stage in ("", STARTING)
        ):
            self.last = seen
            self._explain_wait(seen)
            self._pause()

    def until_end(self) -> ObservedJob | None:
        """The ended Job, or `None` if it has gone. One that can never start is deleted."""
        while seen := self._observe():
            if self.last and self.last.run != seen.run:
                self._lines_shown = 0
            self.last = seen
            if seen.state == "queued":
                self._explain_wait(seen)
            else:
                self._show_log(seen)
            if not seen.status.is_active:
                return seen
            self._pause()
        return None

    def _pause(self) -> None:
        """Briefly while a pod starts or ends, and longer in a long queue."""
        waited = time.monotonic() - self._since
        self._cluster.pause(min(FIRST_POLL_SECONDS + waited / 20, LAST_POLL_SECONDS))

    def _observe(self) -> ObservedJob | None:
        give_up = time.monotonic() + OUTAGE_SECONDS
        while True:
            try:
                if seen := observe(self._cluster, self._job_id):
                    return seen
                self._cluster.pause(REPLACEMENT_SECONDS)  # Another client may be replacing it.
                return observe(self._cluster, self._job_id)
            except ApiDown as error:
                if time.monotonic() > give_up:
                    remedy = "The job goes on. Run the same command again to attach to it."
                    raise Unreachable(error.cause, remedy) from error
                self._enter("waiting for the API server")

    def _explain_wait(self, seen: ObservedJob) -> None:
        try:
            obstacle = obstacle_of(seen, self._cluster)
        except ApiDown:  # The next observation waits for it.
            return
        if not obstacle:
            self._enter(STARTING)
            if (waited := time.monotonic() - self._since) > max(self._patience, START_SECONDS):
                name, namespace = seen.job["metadata"]["name"], self._cluster.namespace
                raise Blocked(
                    f"The pod has not started in {format_duration(waited)}.",
                    f"See why with: kubectl describe --namespace {namespace} pods {name}",
                )
        elif not obstacle.waiting_for:
            self._cluster.delete_job(seen.job)  # Its pod may have a GPU.
            raise obstacle.error
        elif self._enter(f"waiting for {obstacle.waiting_for}"):
            self._reporter.note(f"{obstacle.error.cause} {obstacle.error.remedy}")
        elif (waited := time.monotonic() - self._since) > self._patience:
            raise Blocked(
                f"Gave up after {format_duration(waited)}. {obstacle.error.cause}",
                obstacle.error.remedy,
            )

    def _enter(self, stage: str) -> bool:
        if is_new := stage != self._stage:
            self._stage, self._since = stage, time.monotonic()
            self._reporter.stage(stage)
        return is_new

    def _show_log(self, seen: ObservedJob) -> None:
        if not seen.pod:
            return
        lines = self._cluster.log(seen.pod, follow=seen.state == "running")
        for line in itertools.islice(lines, self._lines_shown, None):
            self._lines_shown += 1
            self._since = time.monotonic()
            if line.startswith(EVENT_MARK):
                report_event(line.removeprefix(EVENT_MARK), self._reporter)
            else:
                self.tail.append(printable(line))
                self._reporter.log(self.tail[-1])
