"""Following a job on its target, and reporting its stages, progress and log."""

import json
from contextlib import suppress
from typing import Any

from pydantic import NonNegativeInt

from orchestrator.errors import Unreachable
from orchestrator.events import Reporter
from orchestrator.remote.jobs.job import JobState, JobStatus
from orchestrator.remote.jobs.scripts import bad_reply, parse_reply, read_reply, run_script
from orchestrator.remote.transports.base import LinkLost, ScriptKilled, Transport, reconnecting
from orchestrator.text import printable
from orchestrator.values import Record

SECONDS_TO_START = 30
MAX_LINE_BYTES = 4 << 20
MAX_STAGE_CHARACTERS = 100


class _JobUpdate(Record):
    state: JobState
    position: tuple[NonNegativeInt, NonNegativeInt]
    events: list[str] = []
    log: list[str] = []
    final: JobStatus | None = None


class Follower:
    def __init__(self, transport: Transport, request: dict[str, Any], reporter: Reporter) -> None:
        self._transport = transport
        self._request = request | {"seconds_to_start": SECONDS_TO_START}
        self._reporter = reporter
        self._last = _JobUpdate(state="absent", position=(0, 0))
        self._unfinished_line = b""
        self._advances = 0

    def until_end(self) -> JobStatus:
        try:
            reconnecting(self._follow, lambda: self._advances)
        except (Unreachable, ScriptKilled) as error:
            kind = Unreachable if isinstance(error, Unreachable) else ScriptKilled
            raise kind(
                error.cause, "The job goes on. Run the same command again to attach to it."
            ) from error
        if self._last.final is None:
            raise bad_reply(self._transport.host, "the job's last state is missing")
        return self._last.final

    def _follow(self) -> None:
        self._unfinished_line = b""
        request = self._request | {"position": self._last.position}
        try:
            run_script(self._transport, "follow", request, sink=self._receive)
        except LinkLost:
            self._reporter.note("The link dropped; reconnecting.")
            raise

    def _receive(self, chunk: bytes) -> None:
        host = self._transport.host
        *lines, self._unfinished_line = (self._unfinished_line + chunk).split(b"\n")
        if len(self._unfinished_line) > MAX_LINE_BYTES:
            raise bad_reply(host, "a line without an end")
        for line in filter(None, lines):
            self._report(read_reply(host, _JobUpdate, parse_reply(host, line)))

    def _report(self, update: _JobUpdate) -> None:
        if update.state != self._last.state:
            if update.state == "queued":
                self._reporter.stage("waiting for the GPU")
            elif update.state == "running" and not update.events:
                self._reporter.stage("running")
        for event in update.events:
            report_event(event, self._reporter)
        for line in update.log:
            self._reporter.log(printable(line))
        # A quiet job that is still at work is getting nearer to its end too.
        if update.state in ("queued", "running") or update.position != self._last.position:
            self._advances += 1
        self._last = update


def report_event(line: str, reporter: Reporter) -> None:
    """Report a line of events.jsonl. A bad one is no reason to abandon the job that wrote it."""
    with suppress(ValueError, TypeError, RecursionError, OverflowError):
        event = json.loads(line)
        if "stage" in event:
            name = " ".join(str(event["stage"]).split())
            reporter.stage(printable(name[:MAX_STAGE_CHARACTERS]))
        if "progress" in event and 0 <= (fraction := float(event["progress"])) <= 1:
            reporter.progress(fraction)
