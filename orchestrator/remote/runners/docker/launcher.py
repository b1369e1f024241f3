"""Starting each job as a detached container, and cleaning up after it."""

import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from docker import APIClient
from docker.errors import APIError

from orchestrator.errors import BuildFailed, OrchestrateError
from orchestrator.images.catalogue import REPOSITORY
from orchestrator.images.recipe import ImageFacts
from orchestrator.remote.jobs.failures import explain_message
from orchestrator.remote.jobs.job import Job, JobStatus, supervisor_argv
from orchestrator.remote.jobs.scripts import call_script
from orchestrator.remote.jobs.workdir import Workdir
from orchestrator.remote.runners.docker.api import (
    GONE_OR_BUSY,
    SLOW_DEADLINE,
    ask_docker,
    inspect_or_none,
)
from orchestrator.remote.runners.docker.runner import GpuAccess
from orchestrator.values import digest_of

JOB_LABEL = f"{REPOSITORY}.job"
SECONDS_TO_START = 120
SECONDS_TO_EXIT = 5
POLL_SECONDS = 0.05


class Containers:
    """The containers of one work folder, whatever their image."""

    def __init__(self, workdir: Workdir) -> None:
        self._workdir = workdir

    def name_of(self, job_id: str) -> str:
        # Two users of one host may have jobs of the same id.
        return f"{REPOSITORY}-{job_id}-{digest_of(self._workdir.mounts().cache)[:8]}"

    def diagnose(self, status: JobStatus) -> str | None:
        name = self.name_of(status.id)
        container = ask_docker(self._workdir.transport, lambda api: _once_ended(api, name))
        if not container or not container["State"]["OOMKilled"]:
            return None
        limit = container["HostConfig"]["Memory"] >> 20
        return "The container ran out of memory" + (
            f" at its limit of {limit} MiB." if limit else "."
        )

    def discard(self, job_id: str) -> None:
        name = self.name_of(job_id)

        def remove(api: APIClient) -> None:
            if container := _once_ended(api, name):
                _remove_if_ended(api, container)

        ask_docker(self._workdir.transport, remove, SLOW_DEADLINE)


class DockerLauncher(Containers):
    def __init__(self, workdir: Workdir, image: ImageFacts, access: GpuAccess) -> None:
        super().__init__(workdir)
        self.image = image
        self._access = access

    def start(self, job: Job, folder: str) -> None:
        ask_docker(
            self._workdir.transport, lambda api: self._start(api, job, folder), SLOW_DEADLINE
        )

    def _start(self, api: APIClient, job: Job, folder: str) -> None:
        """Return once a supervisor has taken the job: this client's, or another's."""
        name, launched = self.name_of(job.id), False
        give_up = time.monotonic() + SECONDS_TO_START
        while time.monotonic() < give_up:
            container = inspect_or_none(api.inspect_container, name)
            if self._workdir.status(job.id).state != "prepared":
                return
            if container and container["State"]["Running"]:
                time.sleep(POLL_SECONDS)
            elif container and launched:
                raise self._early_exit(api, container)
            else:
                launched = self._launch(api, job, folder, container)
        raise BuildFailed(
            f"The container {name} did not take up its job in {SECONDS_TO_START} s.",
            f"See `docker logs {name}` on {self._workdir.host.name}.",
        )

    def _launch(self, api: APIClient, job: Job, folder: str, old: dict[str, Any] | None) -> bool:
        """Create the container and start it. Return False if another client got in between."""
        if old:
            _remove_if_ended(api, old)
        if not (container_id := self._create(api, job, folder)):
            return False
        try:
            api.start(container_id)
        except APIError as error:
            if error.status_code in GONE_OR_BUSY:
                return False
            api.remove_container(container_id, v=True, force=True)
            raise
        return True

    def _create(self, api: APIClient, job: Job, folder: str) -> str | None:
        """Return the new container's id, or `None` if another client has taken its name."""
        # `docker create` would pull a missing image, and has `--pull=never` only from 20.10.
        api.inspect_image(self.image.reference)  # type: ignore[no-untyped-call]
        transport, mounts = self._workdir.transport, self._workdir.mounts()
        host = transport.host
        request = {
            "container": {"image": self.image.reference, **asdict(self._access)},
            "name": self.name_of(job.id),
            "label": f"{JOB_LABEL}={job.id}",
            "folder": folder,
            "writable": [folder, mounts.cache, mounts.locks],
            "memory_mib": host.memory_limit_mib,
            "command": supervisor_argv("python3"),
        }
        reply = call_script(transport, "container.create", request, deadline=SLOW_DEADLINE)
        if container_id := reply.get("id"):
            return str(container_id)
        if "is already in use" in str(reply.get("error")):
            return None
        raise explain_message(
            f"Docker on {host.name} refused: {reply.get('error')}",
            f"`orchestrate doctor --target {host.name}` checks its Docker.",
        )

    def _early_exit(self, api: APIClient, container: dict[str, Any]) -> BuildFailed:
        state = container["State"]
        said = api.logs(container["Id"], tail=20).decode(errors="replace")
        _remove_if_ended(api, container)
        ending = "ran out of memory" if state["OOMKilled"] else f"gave status {state['ExitCode']}"
        return explain_message(
            f"The container of {self.image.reference} {ending} before its job began.\n{said}",
            "The image needs `python3`, 3.6 or later, for this machine's CPU.",
        )


def _once_ended(api: APIClient, name: str) -> dict[str, Any] | None:
    """Inspect a container once it exits, which is a moment after its job is recorded as ended."""
    give_up = time.monotonic() + SECONDS_TO_EXIT
    while container := inspect_or_none(api.inspect_container, name):
        if not container["State"]["Running"] or time.monotonic() > give_up:
            break
        time.sleep(POLL_SECONDS)
    return container


def _remove_if_ended(api: APIClient, container: dict[str, Any]) -> None:
    """Remove a container, unless it is running or another client has got there first."""
    try:
        api.remove_container(container["Id"], v=True)
    except APIError as error:
        if error.status_code not in GONE_OR_BUSY:
            raise


def discard_container(workdir: Workdir, job_id: str) -> None:
    """Remove an ended job's container, if it had one, without knowing which runner started it."""
    # A host without a usable Docker has no container to remove.
    with suppress(OrchestrateError):
        Containers(workdir).discard(job_id)
