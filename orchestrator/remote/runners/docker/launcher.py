"""The runner that starts each job as a detached container."""

import time
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from docker import APIClient
from docker.errors import APIError, NotFound
from docker.types import LogConfig, Mount

from orchestrator.errors import BuildFailed
from orchestrator.images.catalogue import REPOSITORY
from orchestrator.images.recipe import ImageFacts
from orchestrator.remote.jobs.failures import explain_message
from orchestrator.remote.jobs.job import Job, JobStatus, supervisor_argv
from orchestrator.remote.jobs.workspace import Workspace
from orchestrator.remote.runners.docker.api import SLOW_DEADLINE, ask_docker
from orchestrator.remote.runners.docker.gpu_access import GpuAccess
from orchestrator.values import digest_of

JOB_LABEL = f"{REPOSITORY}.job"
SECONDS_TO_START = 120
SECONDS_TO_EXIT = 5
POLL_SECONDS = 0.05


class Containers:
    """The containers of one work folder, whatever their image."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def name_of(self, job_id: str) -> str:
        # Two users of one host may have jobs of the same id.
        return f"{REPOSITORY}-{job_id}-{digest_of(self._workspace.places().cache)[:8]}"

    def diagnose(self, status: JobStatus) -> str | None:
        name = self.name_of(status.id)
        container = ask_docker(self._workspace.transport, lambda api: _once_ended(api, name))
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

        ask_docker(self._workspace.transport, remove, SLOW_DEADLINE)


class DockerLauncher(Containers):
    def __init__(self, workspace: Workspace, image: ImageFacts, access: GpuAccess) -> None:
        super().__init__(workspace)
        self.image = image
        self._access = access

    def start(self, job: Job, folder: str) -> None:
        ask_docker(
            self._workspace.transport, lambda api: self._start(api, job, folder), SLOW_DEADLINE
        )

    def _start(self, api: APIClient, job: Job, folder: str) -> None:
        """Return once a supervisor has taken the job: this client's, or another's."""
        name, launched = self.name_of(job.id), False
        give_up = time.monotonic() + SECONDS_TO_START
        while time.monotonic() < give_up:
            container = _inspect(api, name)
            if self._workspace.status(job.id).state != "prepared":
                return
            if container and container["State"]["Running"]:
                time.sleep(POLL_SECONDS)
            elif container and launched:
                raise self._stillborn(api, container)
            else:
                launched = self._launch(api, job, folder, container)
        raise BuildFailed(
            f"The container {name} did not take up its job in {SECONDS_TO_START} s.",
            f"See `docker logs {name}` on {self._workspace.host.name}.",
        )

    def _launch(self, api: APIClient, job: Job, folder: str, old: dict[str, Any] | None) -> bool:
        """False if another client got in between."""
        if old:
            _remove_if_ended(api, old)
        try:
            container = self._create(api, job, folder)
        except APIError as error:
            if error.status_code == HTTPStatus.CONFLICT:
                return False
            raise
        try:
            api.start(container)
        except APIError as error:
            if error.status_code in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                return False
            api.remove_container(container, v=True, force=True)
            raise
        return True

    def _create(self, api: APIClient, job: Job, folder: str) -> str:
        places, access = self._workspace.places(), self._access
        limit_mib = self._workspace.host.memory_limit_mib
        limit = limit_mib and limit_mib << 20
        writable = [Mount(path, path, "bind") for path in (folder, places.cache, places.locks)]
        lent = [Mount(path, path, "bind", read_only=True) for path in access.lent_files]
        # Under a rootless daemon, the container's root is the calling user.
        rootless = "name=rootless" in (api.info().get("SecurityOptions") or ())
        created = api.create_container(
            self.image.reference,
            name=self.name_of(job.id),
            labels={JOB_LABEL: job.id},
            entrypoint=supervisor_argv("python3"),
            working_dir=folder,
            user="0:0" if rootless else f"{places.uid}:{places.gid}",
            environment={"HOME": "/tmp", "USER": "builder", "LC_ALL": "C.UTF-8"} | access.variables,
            healthcheck={"test": ["NONE"]},
            detach=True,
            use_config_proxy=False,
            host_config=api.create_host_config(
                mounts=writable + lent,
                network_mode="none",
                cap_drop=["ALL"],
                userns_mode="host",
                group_add=access.groups,
                runtime=access.runtime,
                device_requests=access.device_requests,
                mem_limit=limit,
                memswap_limit=limit,
                log_config=LogConfig(type="json-file"),
            ),
        )
        return str(created["Id"])

    def _stillborn(self, api: APIClient, container: dict[str, Any]) -> BuildFailed:
        state = container["State"]
        said = api.logs(container["Id"], tail=20).decode(errors="replace")
        _remove_if_ended(api, container)
        ending = "ran out of memory" if state["OOMKilled"] else f"gave status {state['ExitCode']}"
        return explain_message(
            f"The container of {self.image.reference} {ending} before its job began.\n{said}",
            "The image needs `python3`, 3.6 or later, for this machine's CPU.",
        )


def _inspect(api: APIClient, name: str) -> dict[str, Any] | None:
    try:
        return dict(api.inspect_container(name))
    except NotFound:
        return None


def _once_ended(api: APIClient, name: str) -> dict[str, Any] | None:
    """A job is on record as ended a moment before its container is."""
    give_up = time.monotonic() + SECONDS_TO_EXIT
    while (container := _inspect(api, name)) and container["State"]["Running"]:
        if time.monotonic() > give_up:
            break
        time.sleep(POLL_SECONDS)
    return container


def _remove_if_ended(api: APIClient, container: dict[str, Any]) -> None:
    """Docker refuses to remove one that runs, or that another client is removing."""
    try:
        with suppress(NotFound):
            api.remove_container(container["Id"], v=True)
    except APIError as error:
        if error.status_code != HTTPStatus.CONFLICT:
            raise
