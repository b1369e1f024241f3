"""A target's work folder, seen from the client: its jobs and its files."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt

from orchestrator import locations
from orchestrator.config.hosts import Host
from orchestrator.errors import BuildFailed, InputError
from orchestrator.events import SILENT, Reporter
from orchestrator.remote.jobs.follow import Follower
from orchestrator.remote.jobs.job import JOB_ID_PATTERN, ContainerMounts, Job, JobStatus, Launcher
from orchestrator.remote.jobs.scripts import Reply, bad_reply, call_script, read_reply
from orchestrator.remote.jobs.transfer import (
    Bandwidth,
    Blob,
    Downloader,
    RemoteFile,
    Uploader,
    code_archive,
)
from orchestrator.remote.transports.base import Transport, reconnecting
from orchestrator.values import Record

REMOTE_WORKDIR = "~/.cache/trt-orchestrator"
MAX_OUTPUT_FILES = 20_000
MAX_LOG_BYTES = 2 << 20


class _Preparation(Record):
    status: JobStatus
    missing: dict[str, NonNegativeInt]
    mounts: ContainerMounts
    rebooted: bool
    """Whether a restart of the target interrupted the job's previous run."""


class _Blobs(Record):
    missing: dict[str, NonNegativeInt]
    folder: str


class _Outputs(Record):
    status: JobStatus
    files: dict[str, RemoteFile] = Field(max_length=MAX_OUTPUT_FILES)


class _Listing(Record):
    jobs: list[JobStatus]


class _Size(Record):
    size: int


def workdir_of(host: Host) -> str:
    return host.workdir or (str(locations.home() / "work") if host.is_local else REMOTE_WORKDIR)


class Workdir:
    """Every method is safe to repeat, by this client or by several at once."""

    def __init__(
        self, transport: Transport, bandwidth: Bandwidth | None = None, root: str | None = None
    ) -> None:
        self.transport = transport
        self.host = transport.host
        self._root = root or workdir_of(self.host)
        self._uploader = Uploader(transport, self._root, bandwidth)
        self._downloader = Downloader(transport, bandwidth)
        self._mounts: ContainerMounts | None = None

    def mounts(self) -> ContainerMounts:
        if self._mounts is None:
            self._mounts = self._call(ContainerMounts, "jobs.mounts")
        return self._mounts

    def status(self, job_id: str) -> JobStatus:
        return self._call(JobStatus, "jobs.status", id=_checked_id(job_id))

    def submit(
        self, job: Job, launcher: Launcher, reporter: Reporter = SILENT, *, fresh: bool = False
    ) -> JobStatus:
        """Start the job, or attach to it if it is under way or has succeeded.

        One that failed or was lost is replaced; with `fresh`, so is one that succeeded.
        """
        status = self._prepare(job, reporter, fresh)
        if status.state != "prepared":
            reporter.note(f"Attached to job {job.id} ({status.state}) on {self.host.name}.")
            return status
        launcher.start(job, status.folder)
        return self.status(job.id)

    def await_start(self, job_id: str, reporter: Reporter = SILENT) -> None:
        """Raise if a job can never start. Here, `submit` has found that out already."""

    def wait(self, job_id: str, reporter: Reporter = SILENT) -> JobStatus:
        """Follow the job to its end. It is still `prepared` if its runner never got it going."""
        request = {"root": self._root, "id": _checked_id(job_id)}
        return Follower(self.transport, request, reporter).until_end()

    def collect(self, job_id: str, destination: Path, reporter: Reporter = SILENT) -> None:
        """Download the job's `out/`, whether it succeeded or not."""
        outputs = self._call(_Outputs, "jobs.outputs", id=_checked_id(job_id))
        if outputs.status.is_active or outputs.status.state == "prepared":
            # Another client has started it afresh since this one saw it end.
            self.wait(job_id, reporter)
            outputs = self._call(_Outputs, "jobs.outputs", id=job_id)
        if outputs.status.state not in ("succeeded", "failed", "lost"):
            raise BuildFailed(
                f"Job {job_id} on {self.host.name} is {outputs.status.state}: it has no result.",
                "Run the same command again.",
            )
        for name in outputs.files:
            if not stays_inside(name):
                raise bad_reply(self.host, f"an output named {name!r}")
        destination.mkdir(parents=True, exist_ok=True)
        files = {destination / name: file for name, file in outputs.files.items()}
        self._downloader.fetch(files, reporter)

    def mark_collected(self, job_id: str) -> None:
        """Allow an ended job to be pruned. Until then, another client can still collect it."""
        self._call(JobStatus, "jobs.mark_collected", id=_checked_id(job_id))

    def cancel(self, job_id: str) -> JobStatus:
        return self._call(JobStatus, "jobs.cancel", id=_checked_id(job_id))

    def logs(self, job_id: str) -> str:
        """What the job has printed, or the end of it if that is a lot."""
        job_id = _checked_id(job_id)
        return self._call(JobStatus, "jobs.log", id=job_id, max_bytes=MAX_LOG_BYTES).log_tail

    def upload(self, path: Path, reporter: Reporter = SILENT) -> str:
        """Make sure that the target has this file, and give its path there.

        That copy is read-only and will be pruned, so whoever wants to keep it copies it.
        """
        blob = Blob.of(path)
        folder = ""

        def find_missing() -> Mapping[str, int]:
            nonlocal folder
            found = self._call(_Blobs, "blobs.check", files=[blob.describe()])
            folder = found.folder
            return found.missing

        self._uploader.upload([blob], find_missing, reporter)
        return f"{folder}/{blob.sha256}"

    def download(
        self, path: str, sha256: str, destination: Path, reporter: Reporter = SILENT
    ) -> None:
        """Fetch any file of the target. `destination` is written only if the hash is right."""
        size = self._call(_Size, "blobs.measure", path=path).size
        file = read_reply(self.host, RemoteFile, {"path": path, "sha256": sha256, "size": size})
        self._downloader.fetch({destination: file}, reporter)

    def list(self) -> list[JobStatus]:
        """Every job, oldest first, without its log."""
        return sorted(self._call(_Listing, "jobs.list_all").jobs, key=lambda job: job.created or 0)

    def _prepare(self, job: Job, reporter: Reporter, fresh: bool) -> JobStatus:
        for name in job.inputs:
            if not stays_inside(name):
                raise InputError(f"{name!r} cannot be the name of a job's input.")
        code = Blob.of(code_archive())
        inputs = {name: Blob.of(path) for name, path in job.inputs.items()}
        request = {
            "id": _checked_id(job.id),
            "fresh": fresh,
            "spec": job.spec.to_json(),
            "code": code.describe(),
            "inputs": {name: blob.describe() for name, blob in inputs.items()},
            "settings": {
                "title": job.title,
                "ticket": job.ticket,
                "command": job.command,
                "slots": self.host.slots if job.needs_slot else 0,
            },
        }
        replies = []

        def find_missing() -> Mapping[str, int]:
            replies.append(self._call(_Preparation, "jobs.prepare", **request))
            return replies[-1].missing

        self._uploader.upload([code, *inputs.values()], find_missing, reporter)
        if replies[0].rebooted:
            reporter.warn(
                f"{self.host.name} restarted in the middle of the last attempt, so it starts over. "
                "If that recurs, suspect the power supply."
            )
        self._mounts = replies[-1].mounts
        return replies[-1].status

    def _call(self, kind: type[Reply], script: str, **request: Any) -> Reply:
        request |= {"root": self._root, "cache_bytes": int(self.host.cache_gib * (1 << 30))}
        reply = reconnecting(lambda: call_script(self.transport, script, request))
        return read_reply(self.host, kind, reply)


def _checked_id(job_id: str) -> str:
    if not re.fullmatch(JOB_ID_PATTERN, job_id):
        raise InputError(f"{job_id!r} is not a job's id.", "See `orchestrate jobs list`.")
    return job_id


def stays_inside(name: str) -> bool:
    return name.isprintable() and not {"", ".", ".."} & set(name.split("/"))
