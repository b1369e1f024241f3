"""Checking from a target's facts whether it can build, with a fix for each finding."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Literal

from orchestrator.errors import OrchestrateError
from orchestrator.options import Options
from orchestrator.platforms.environment import choose_environment
from orchestrator.platforms.facts import DockerFacts, Facts, Target
from orchestrator.platforms.gpus import supports_dla
from orchestrator.platforms.hardware import (
    ADD_SWAP,
    APT_INSTALL,
    available_memory_mib,
    check_hardware,
    check_resources,
    format_mib,
    how_to_get_dla,
    how_to_install,
    how_to_install_dla_compiler,
    lacks_dla_compiler,
)
from orchestrator.platforms.installations import docker_obstacle
from orchestrator.remote.transports.connections import Connections

COMFORTABLE_MEMORY_MIB = 4096
COMFORTABLE_DISK_MIB = 2048
CLOCK_TOLERANCE = timedelta(hours=1)
EARLIEST_TIME = datetime(2025, 1, 1, tzinfo=timezone.utc)
"""A clock before this is wrong even if this machine's agrees, as it does on the board itself."""


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "problem"]
    """A problem stops every build; a warning, some or none."""
    topic: str
    text: str
    fix: str | None = None


def examine(target: Target, connections: Connections | None = None) -> list[Finding]:
    """Report the state or the faults of each topic, and last whether a build can be planned."""
    if target.host.kubernetes:
        assert connections
        return [*_pool(target, connections), _verdict(target)]
    checks = (_clock, _board, _bindings, _dla, _resources, _docker)
    faults = [] if target.portable else [fault for check in checks for fault in check(target)]
    topics = describe(target.facts)
    if target.portable:
        del topics["docker"]
    findings: list[Finding] = []
    for topic, text in topics.items():
        findings += [f for f in faults if f.topic == topic] or [Finding("ok", topic, text)]
    return [*findings, _verdict(target)]


def can_build(findings: list[Finding]) -> bool:
    return all(finding.level != "problem" for finding in findings)


def failure(topic: str, error: OrchestrateError) -> Finding:
    return Finding("problem", topic, error.cause, error.remedy)


def describe(facts: Facts) -> dict[str, str]:
    """The facts in a line for each topic."""

    def amount(mib: int | None, what: str) -> str | None:
        return None if mib is None else f"{format_mib(mib)} {what}"

    def named(name: str, value: str | None) -> str | None:
        return value and f"{name} {value}"

    docker = facts.docker or DockerFacts()
    for_docker = f"for Docker in {docker.image_folder}" if docker.image_folder else "for Docker"
    clocks: dict[bool | None, str] = {True: "clocks fixed", False: "clocks not fixed"}
    topics: dict[str, list[str | None]] = {
        "system": [facts.hostname, f"{facts.system} {facts.architecture}"],
        "gpu": [
            facts.gpu or facts.gpu_problem,
            named("module", facts.module),
            named("compute capability", facts.compute_capability),
            amount(facts.gpu_memory_mib, "of memory"),
            named("driver", facts.driver),
        ],
        "jetpack": [facts.jetpack, named("L4T", facts.l4t)],
        "dla": [f"{facts.dla_cores} core{'s' * (facts.dla_cores > 1)}" if facts.dla_cores else ""],
        "power": [facts.power_mode, clocks.get(facts.clocks_fixed)],
        "tensorrt": [
            facts.tensorrt,
            named("TensorRT-RTX", facts.tensorrt_rtx),
            named("CUDA", facts.cuda),
            named("cuDNN", facts.cudnn),
        ],
        "python": [facts.python, facts.interpreter],
        "memory": [
            amount(facts.memory_free_mib, "free"),
            amount(facts.memory_mib, "in all"),
            amount(facts.swap_free_mib, "of free swap"),
        ],
        "disk": [amount(facts.disk_free_mib, "free"), amount(docker.disk_free_mib, for_docker)],
        "docker": [docker.version or docker.problem, named("runtimes", " ".join(docker.runtimes))],
    }
    hidden = () if facts.is_jetson else ("jetpack", "dla", "power")
    return {
        topic: ", ".join(filter(None, parts)) or "none found"
        for topic, parts in topics.items()
        if topic not in hidden
    }


def _verdict(target: Target) -> Finding:
    """Run the planner's own checks, so that `doctor` and `build` cannot disagree."""
    options = Options()
    try:
        environment = choose_environment(target, options, "trt8")
        check_hardware(target, environment, options)
        check_resources(target, environment, input_bytes=0)
    except OrchestrateError as error:
        return failure("build", error)
    return Finding("ok", "build", environment.reason)


def _pool(target: Target, connections: Connections) -> Iterator[Finding]:
    """The probe's pod has already pulled an image and reached the registry."""
    from orchestrator.remote.kubernetes.images import builder_image
    from orchestrator.remote.kubernetes.job_files import JobFiles

    host, cluster = target.host, connections.cluster(target.host)
    topics = describe(target.facts)
    yield from (Finding("ok", topic, topics[topic]) for topic in ("system", "gpu", "memory"))
    if missing := cluster.missing_rights():
        yield failure("rights", cluster.lacks(missing))
    else:
        yield Finding("ok", "rights", f"all that builds need, in {cluster.namespace}")
    if (nodes := cluster.nodes()) is None:
        text = "They may not be listed, so one that differs shows only when a build gets it."
        fix = "kubectl create clusterrole list-nodes --verb list --resource nodes  # and bind it"
        yield Finding("warning", "nodes", text, fix)
    else:
        yield Finding("ok", "nodes", f"{len(nodes)} selected, and their labels agree")
    try:
        (files := JobFiles(host)).require_push()
        yield Finding("ok", "registry", f"this machine and pods may push to {files.address}")
    except OrchestrateError as error:
        yield failure("registry", error)
    with suppress(OrchestrateError):  # The verdict says why nothing can be planned.
        environment = choose_environment(target, Options(), "trt8")
        try:
            yield Finding("ok", "image", builder_image(host, environment).reference)
        except OrchestrateError as error:
            level: Literal["problem", "warning"] = "problem" if host.tensorrt else "warning"
            yield Finding(level, "image", error.cause, error.remedy)


def _clock(target: Target) -> Iterator[Finding]:
    if target.facts.clock is None:
        return
    now = datetime.now(timezone.utc)
    clock = datetime.fromtimestamp(target.facts.clock, timezone.utc)
    text, fix = f"Its clock says {clock:%Y-%m-%d %H:%M} UTC", "sudo timedatectl set-ntp true"
    if now >= EARLIEST_TIME and abs(clock - now) > CLOCK_TOLERANCE:
        text += f", and this machine's says {now:%Y-%m-%d %H:%M}"
        fix = f"sudo date -us '{now:%Y-%m-%d %H:%M}' && {fix}"
    elif clock >= EARLIEST_TIME:
        return
    yield Finding("warning", "system", f"{text}. A wrong clock fails image pulls and apt.", fix)


def _board(target: Target) -> Iterator[Finding]:
    facts = target.facts
    if facts.gpu_problem:
        fix = "nvidia-smi  # must work; after a driver update, reboot"
        yield Finding("problem", "gpu", f"It cannot be used: {facts.gpu_problem}.", fix)
    if not facts.is_jetson:
        return
    if facts.board is None:
        fix = f'Set board = "..." under [hosts.{target.host.name}]; see `targets list --boards`.'
        yield Finding("warning", "gpu", f"{facts.gpu} is not a module that is known.", fix)
    if facts.jetpack is None:
        text = f"L4T {facts.l4t or '(unreadable)'} is not a release that is known."
        yield Finding("warning", "jetpack", text, "pip install --upgrade trt-orchestrator  # here")


def _bindings(target: Target) -> Iterator[Finding]:
    facts = target.facts
    if facts.is_jetson and not facts.tensorrt:
        fix = f"{APT_INSTALL} nvidia-jetpack"
        yield Finding("warning", "tensorrt", "It is not installed.", fix)
    elif facts.tensorrt and not facts.has_bindings:
        text = f"{facts.interpreter} cannot import tensorrt, which the native runner needs."
        fix = how_to_install(facts, "python3-libnvinfer", f"'tensorrt=={facts.tensorrt}.*'")
        yield Finding("warning", "python", text, fix)
    if facts.is_jetson and facts.tensorrt and not facts.has_nvcc:
        text = "There is no nvcc, so plugins cannot be compiled on the board itself."
        toolkit = f"cuda-toolkit-{facts.cuda.replace('.', '-')}" if facts.cuda else "nvidia-jetpack"
        yield Finding("warning", "tensorrt", text, f"{APT_INSTALL} {toolkit}")


def _dla(target: Target) -> Iterator[Finding]:
    facts = target.facts
    if facts.dla_cores and facts.tensorrt and not supports_dla(facts.tensorrt, facts.board):
        text = f"TensorRT {facts.tensorrt} cannot build for it."
        yield Finding("warning", "dla", text, how_to_get_dla(target))
    if lacks_dla_compiler(facts):
        text = "libnvdla_compiler.so is missing, and TensorRT does not load without it."
        yield Finding("warning", "dla", text, how_to_install_dla_compiler(facts))


def _resources(target: Target) -> Iterator[Finding]:
    memory, disk = available_memory_mib(target.facts), target.facts.disk_free_mib
    if memory is not None and memory < COMFORTABLE_MEMORY_MIB:
        text = f"Only {format_mib(memory)} is free, swap included; large builds may be killed."
        yield Finding("warning", "memory", text, ADD_SWAP)
    if disk is not None and disk < COMFORTABLE_DISK_MIB:
        fix = "sudo apt-get clean  # or set the host's `workdir` to a folder on a larger disk"
        yield Finding("warning", "disk", f"Only {format_mib(disk)} is free.", fix)


def _docker(target: Target) -> Iterator[Finding]:
    docker = target.facts.docker
    if docker is None:
        fix = f"{APT_INSTALL} docker.io nvidia-container-toolkit"
        yield Finding("warning", "docker", "It is not installed, so builds run natively.", fix)
    elif docker.problem and "permission denied" in docker.problem.lower():
        fix = "sudo usermod -aG docker $USER  # then log in again"
        yield Finding("warning", "docker", "This user may not use its socket.", fix)
    elif docker.problem:
        yield Finding("warning", "docker", docker.problem, "sudo systemctl restart docker")
    elif docker_obstacle(target, needs_gpu=True):
        # JetPack 4's toolkit is older than nvidia-ctk, and this package registers the runtime.
        fix = (
            f"{APT_INSTALL} nvidia-docker2"
            if target.facts.l4t_major == 32
            else f"{APT_INSTALL} nvidia-container-toolkit && "
            "sudo nvidia-ctk runtime configure --runtime=docker"
        )
        fix += " && sudo systemctl restart docker"
        yield Finding("warning", "docker", "It has no NVIDIA runtime.", fix)
