"""The one place that launches a container, for a detached job and for a load check alike.

A `container` is an image with what it needs to use the GPU: the host's `GpuAccess`.
"""

import os
import subprocess
from typing import List, Sequence

from builders.onboard import command
from builders.onboard.disk import Json
from builders.onboard.heartbeat import heartbeat

DOCKER_SECONDS = 60
VARIABLES = {"HOME": "/tmp", "USER": "builder", "LC_ALL": "C.UTF-8"}
PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "ALL_PROXY")


def start(request: Json) -> Json:
    """Launch a job's container, detached. The reply has Docker's error, if any."""
    flags = ["--detach", "--name=" + request["name"], "--label=" + request["label"]]
    flags += map(_mount, request["writable"])
    if request["memory_mib"]:
        flags += [
            "--{}={}m".format(flag, request["memory_mib"]) for flag in ("memory", "memory-swap")
        ]
    with heartbeat():
        argv = _docker_run(request["container"], request["folder"], flags, request["command"])
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
    return {"error": done.stderr.decode("utf-8", "replace") if done.returncode else None}


def run(
    container: Json, argv: List[str], folder: str, seconds: float, writable: str, readable: str
) -> command.CommandResult:
    """Run a command in a container to its end, then remove the container."""
    name = "trt-orchestrator-load-" + os.urandom(6).hex()
    flags = ["--name=" + name, _mount(writable), _mount(readable) + ",readonly"]
    try:
        return command.run(_docker_run(container, folder, flags, argv), folder, seconds)
    finally:
        command.run(["docker", "rm", "--force", "--volumes", name], folder, DOCKER_SECONDS)


def _docker_run(container: Json, folder: str, flags: Sequence[str], argv: List[str]) -> List[str]:
    # Docker's client would copy its own proxies, with any password, into the container.
    no_proxies = {name: "" for proxy in PROXIES for name in (proxy, proxy.lower())}
    variables = {**no_proxies, **VARIABLES, **container["variables"]}
    return [
        *("docker", "run", "--network=none", "--cap-drop=ALL", "--userns=host"),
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
    """The caller, so that no file is left to root. Under a rootless daemon, that is root."""
    is_rootless = "docker info --format '{{.SecurityOptions}}' | grep -q rootless"
    if command.run(["sh", "-c", is_rootless], "/", DOCKER_SECONDS).failure:
        return "{}:{}".format(os.getuid(), os.getgid())
    return "0:0"


def _mount(path: str) -> str:
    """Docker reads the flag as a line of CSV."""
    return '--mount=type=bind,"source={0}","target={0}"'.format(path.replace('"', '""'))
