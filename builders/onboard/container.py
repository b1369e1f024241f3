"""The one place that defines a container, for a detached job and for a load check alike.

A `container` is an image with what it needs to use the GPU: the host's `GpuAccess`.
"""

import os
import subprocess
from typing import List, Sequence

from builders.onboard import command
from builders.onboard.disk import Json

DOCKER_SECONDS = 60
VARIABLES = {"HOME": "/tmp", "USER": "builder", "LC_ALL": "C.UTF-8"}
PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "ALL_PROXY", "NO_PROXY")
# With these set, the client asks a registry about a job's image, which may exist only here.
PULL_SETTINGS = ("DOCKER_CONTENT_TRUST", "DOCKER_DEFAULT_PLATFORM")


def create(request: Json) -> Json:
    """Create a job's container, for the host to start. Reply with its id, or Docker's error."""
    flags = ["--name=" + request["name"], "--label=" + request["label"]]
    flags += map(_mount, request["writable"])
    if request["memory_mib"]:
        limit = "{}m".format(request["memory_mib"])
        flags += ["--memory=" + limit, "--memory-swap=" + limit]
    arguments = _arguments(request["container"], request["folder"], flags, request["command"])
    done = subprocess.run(
        ["docker", "create", *arguments],
        env={name: value for name, value in os.environ.items() if name not in PULL_SETTINGS},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    if done.returncode:
        said = done.stderr.decode("utf-8", "replace")
        return {"error": said.rpartition("Error response from daemon: ")[2].strip()}
    return {"id": done.stdout.decode().strip()}


def run(
    container: Json, argv: List[str], folder: str, seconds: float, writable: str, readable: str
) -> command.CommandResult:
    """Run a command in a container to its end, then remove the container."""
    name = "trt-orchestrator-load-" + os.urandom(6).hex()
    flags = ["--name=" + name, _mount(writable), _mount(readable) + ",readonly"]
    arguments = _arguments(container, folder, flags, argv)
    try:
        return command.run(["docker", "run", *arguments], folder, seconds)
    finally:
        command.run(["docker", "rm", "--force", "--volumes", name], folder, DOCKER_SECONDS)


def _arguments(container: Json, folder: str, flags: Sequence[str], argv: List[str]) -> List[str]:
    # Docker's client would copy its own proxies, with any password, into the container.
    no_proxies = {name: "" for proxy in PROXIES for name in (proxy, proxy.lower())}
    variables = {**no_proxies, **VARIABLES, **container["variables"]}
    return [
        *("--network=none", "--cap-drop=ALL", "--userns=host"),
        *("--no-healthcheck", "--log-driver=json-file", "--user=" + _user(), "--workdir=" + folder),
        *(["--runtime=" + container["runtime"]] if container["runtime"] else []),
        *(["--gpus=all"] if container["gpus"] else []),
        *("--env={}={}".format(*variable) for variable in variables.items()),
        *("--group-add=" + group for group in container["groups"]),
        *(_mount(path) + ",readonly" for path in container["lent_files"]),
        *flags,
        *("--entrypoint=" + argv[0], container["image"], *argv[1:]),
    ]


def _user() -> str:
    """Run as the caller, so that root owns no file. A rootless daemon maps root to the caller."""
    is_rootless = "docker info --format '{{.SecurityOptions}}' | grep -q rootless"
    if command.run(["sh", "-c", is_rootless], "/", DOCKER_SECONDS).failure:
        return "{}:{}".format(os.getuid(), os.getgid())
    return "0:0"


def _mount(path: str) -> str:
    """Bind a path to itself. It is quoted because Docker reads the flag as a line of CSV."""
    return '--mount=type=bind,"source={0}","target={0}"'.format(path.replace('"', '""'))
