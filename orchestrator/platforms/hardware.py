"""Checking a build against a target's hardware, before anything is uploaded."""

import math
import shlex

from orchestrator.errors import Blocked
from orchestrator.images.catalogue import find_image
from orchestrator.options import Options
from orchestrator.platforms.boards import board_named
from orchestrator.platforms.facts import DockerFacts, Environment, Facts, Target
from orchestrator.platforms.gpus import architecture_of, gpu_range, supports, supports_dla
from orchestrator.text import format_bytes
from orchestrator.values import parse_version

MIB = 1 << 20
MIN_WORKSPACE_MIB = 256
MAX_WORKSPACE_MIB = 4096
BUILDER_MEMORY_MIB = 768
"""A floor, not an estimate: what TensorRT and CUDA need besides the network."""
SPARE_DISK_MIB = 256
CONTAINERD_STORE_FACTOR = 1.5
"""An estimate: it keeps each layer as pulled too, which is about half of its unpacked size."""
OLDEST_PYTHON = (3, 6)
APT_INSTALL = "sudo apt-get update && sudo apt-get install"
ADD_SWAP = (
    "sudo fallocate -l 4G /var/orchestrate.swap && sudo chmod 600 /var/orchestrate.swap && "
    "sudo mkswap /var/orchestrate.swap && sudo swapon /var/orchestrate.swap"
)


def require_gpu(target: Target) -> None:
    """Block a target that has no working GPU. Only `rtx` builds without one."""
    facts = target.facts
    if target.portable or facts.compute_capability:
        return
    instead = "`--target rtx` builds for RTX GPUs without one."
    if target.host.kubernetes:
        problem = f": {facts.gpu_problem}" if facts.gpu_problem else ""
        raise Blocked(
            f"A pod of {target.name} was given a GPU on {facts.hostname}, but sees none{problem}.",
            f"Check the node's driver, and set `runtime_class` in [hosts.{target.name}.kubernetes] "
            "if NVIDIA's is not its default. `--generation rtx` builds for RTX GPUs without one.",
        )
    if facts.gpu_problem:
        raise Blocked(
            f"{target.name} has an NVIDIA GPU that cannot be used: {facts.gpu_problem}.",
            f"Mend that until `nvidia-smi` works there. {instead}",
        )
    raise Blocked(f"{target.name} has no NVIDIA GPU.", f"Choose another --target. {instead}")


def check_hardware(target: Target, environment: Environment, options: Options) -> list[str]:
    """Raise `Blocked` for what can never work on this target, and return warnings for the rest."""
    if options.dla is not None:
        _check_dla(target, environment, options.dla, options.precision)
    if environment.has_gpu:
        require_gpu(target)
        _check_gpu(target, environment, options)
    too_old = environment.generation != "rtx" and parse_version(environment.tensorrt) < (8, 6)
    if options.optimization_level is not None and too_old:
        raise Blocked(
            f"TensorRT {environment.tensorrt} has no optimisation levels; they came with 8.6.",
            "Leave out --optimization-level.",
        )
    memory = _gpu_memory_mib(target)
    if options.workspace and memory and options.workspace > memory // 2:
        return [
            f"A workspace of {options.workspace} MiB is over half of the {format_mib(memory)} "
            f"that {target.name} has, so the build may be killed for memory."
        ]
    return []


def _device(target: Target) -> str:
    """The subject of a sentence about the target's hardware."""
    gpu = target.facts.gpu
    return f"The {gpu} ({target.name})" if gpu and not target.portable else target.name


def _check_dla(target: Target, environment: Environment, core: int, precision: str) -> None:
    facts = target.facts
    use_gpu = "Leave out --dla to build for the GPU"
    if facts.is_jetson and facts.board is None:
        raise Blocked(
            f"{target.name} does not say which Jetson it is, so its DLA cores are unknown.",
            f"Declare its `board` in orchestrate.toml. {use_gpu}.",
        )
    if target.portable or not facts.dla_cores:
        raise Blocked(f"{_device(target)} has no DLA.", f"{use_gpu}.")
    if core >= facts.dla_cores:
        choices = " or ".join(f"--dla {number}" for number in range(facts.dla_cores))
        raise Blocked(f"{_device(target)} has no DLA core {core}.", f"Use {choices}.")
    if not supports_dla(environment.tensorrt, facts.board):
        raise Blocked(
            f"TensorRT {environment.tensorrt} on {target.name} cannot build for the DLA.",
            f"{how_to_get_dla(target)} {use_gpu}.",
        )
    if precision == "fp32":
        raise Blocked("A DLA does not run FP32.", "Use --precision fp16 or int8.")


def how_to_get_dla(target: Target) -> str:
    """The remedy for a board whose DLA the chosen TensorRT cannot build for."""
    facts = target.facts
    board = board_named(facts.board or "")
    usable = [each for each in board.jetpack_versions() if supports_dla(each.tensorrt, board.name)]
    if own := [each for each in usable if each.name == facts.jetpack]:
        return f"For the DLA, use TensorRT {own[-1].tensorrt}, which comes with its JetPack."
    series = "{}.{}".format(*parse_version(usable[-1].name))
    if not target.assumed:
        return f"For the DLA, flash JetPack {series}, which makes it {board.name}@{series}."
    _, plus, module = target.name.partition("+")
    return f"For the DLA, use --target {board.name}@{series}{plus}{module}."


def _check_gpu(target: Target, environment: Environment, options: Options) -> None:
    facts = target.facts
    capability = facts.compute_capability or ""
    architecture = architecture_of(capability)
    kind = f"{architecture.name}, compute capability {capability}"
    if options.precision == "int8" and not architecture.int8:
        raise Blocked(f"{_device(target)} has no fast INT8 ({kind}).", "Use --precision fp16.")
    if environment.generation == "rtx":
        if not supports(environment.tensorrt, capability, rtx=True):
            raise Blocked(
                f"{_device(target)} is not a GPU that TensorRT-RTX builds for ({kind}).",
                "Choose another --generation, or use --target rtx to build for RTX GPUs.",
            )
    # JetPack's own TensorRT supports its boards, whatever the same version does on x86.
    elif not facts.is_jetson and not supports(environment.tensorrt, capability):
        oldest = parse_version(gpu_range(environment.tensorrt).oldest)
        age, other = (
            ("old", "an older") if parse_version(capability) < oldest else ("new", "a newer")
        )
        raise Blocked(
            f"{_device(target)} is too {age} for TensorRT {environment.tensorrt} ({kind}).",
            f"Choose {other} --generation, or another --target.",
        )


def check_resources(target: Target, environment: Environment, input_bytes: int) -> None:
    """Raise `Blocked` if the target lacks the software, disk or memory to start a build now."""
    facts = target.facts
    if environment.has_gpu and lacks_dla_compiler(facts) and not _is_own_image(target, environment):
        raise Blocked(
            f"{target.name} has no libnvdla_compiler.so. JetPack 6's TensorRT needs it even "
            "without a DLA, and a container gets the board's copy.",
            how_to_install_dla_compiler(facts),
        )
    if environment.runner == "native":
        _check_python(target)
    if facts.docker:
        _check_image_disk(target.name, facts.docker, environment.image_disk_mib)
    inputs_mib = math.ceil(input_bytes / MIB)
    # The engine is about as large as the model that it is made from.
    disk_needed = 2 * inputs_mib + SPARE_DISK_MIB
    if facts.disk_free_mib is not None and facts.disk_free_mib < disk_needed:
        raise Blocked(
            f"The build needs about {format_mib(disk_needed)} of disk on {target.name}, "
            f"which has {format_mib(facts.disk_free_mib)} free.",
            "Free some room there, or set the host's `workdir` to a folder on a larger disk.",
        )
    available = available_memory_mib(facts)
    memory_needed = BUILDER_MEMORY_MIB + inputs_mib
    if available is not None and available < memory_needed:
        raise Blocked(
            f"The build needs at least {format_mib(memory_needed)} of memory on {target.name}, "
            f"which has {format_mib(available)} free, swap included.",
            f"Stop other programs there, or add swap: {ADD_SWAP}",
        )


def _check_image_disk(name: str, docker: DockerFacts, unpacked_mib: int) -> None:
    needed = round(unpacked_mib * (CONTAINERD_STORE_FACTOR if docker.containerd_store else 1))
    if docker.disk_free_mib is None or needed <= docker.disk_free_mib:
        return
    folder = docker.image_folder or "Docker's images"
    services, setting = "docker", "`data-root` in Docker's daemon.json"
    if not docker.in_data_root:
        services = "docker and containerd"
        setting = "`root` at the top of /etc/containerd/config.toml (`data-root` has no effect)"
    raise Blocked(
        f"The builder image needs about {format_mib(needed)} on {name}, "
        f"and the disk of {folder} has {format_mib(docker.disk_free_mib)} free.",
        "Use --runner native, which needs no image, or free some room with "
        f"`orchestrate images prune`.\nOr stop {services}, move {folder} to a larger disk, "
        f"give the new path as {setting}, and start {services} again.",
    )


def lacks_dla_compiler(facts: Facts) -> bool:
    return facts.l4t_major == 36 and not facts.has_dla_compiler


def how_to_install_dla_compiler(facts: Facts) -> str:
    if parse_version(facts.l4t or "") < (36, 4):  # It had no package of its own yet.
        return f"{APT_INSTALL} --reinstall $(dpkg -S libnvdla_compiler.so | cut -d: -f1)"
    return f"{APT_INSTALL} nvidia-l4t-dla-compiler"


def _is_own_image(target: Target, environment: Environment) -> bool:
    """Whether the user chose the image or its base, which may then hold any library."""
    if not (name := environment.recipe.get("image")):
        return environment.image is not None
    return any(find_image(key).name == name for key in target.host.images.base)


def _check_python(target: Target) -> None:
    facts = target.facts
    if not facts.python:
        return
    if parse_version(facts.python) < OLDEST_PYTHON:
        raise Blocked(
            f"Python {facts.python} on {target.name} is too old; builds need 3.6 or later.",
            "Name a newer interpreter as the host's `python` in orchestrate.toml.",
        )
    if not facts.has_numpy:
        raise Blocked(
            f"Python on {target.name} has no numpy.",
            how_to_install(facts, "python3-numpy", "numpy"),
        )


def how_to_install(facts: Facts, package: str, distribution: str) -> str:
    if facts.is_jetson:
        return f"{APT_INSTALL} {package}"
    return f"{shlex.quote(facts.interpreter or 'python3')} -m pip install {distribution}"


def available_memory_mib(facts: Facts) -> int | None:
    """The memory free for the next build. It is unknown while another build is running."""
    if facts.memory_free_mib is None or facts.building:
        return None
    return facts.memory_free_mib + (facts.swap_free_mib or 0)


def workspace_mib(target: Target, options: Options) -> int:
    """A quarter of the GPU's nominal memory. Free memory would differ from run to run."""
    if options.workspace:
        return options.workspace
    if not (memory := _gpu_memory_mib(target)):
        return MAX_WORKSPACE_MIB
    # Firmware keeps a share that varies with the JetPack, so round to the advertised size.
    nominal = 1 << round(math.log2(memory))
    return max(MIN_WORKSPACE_MIB, min(nominal // 4, MAX_WORKSPACE_MIB))


def _gpu_memory_mib(target: Target) -> int | None:
    if target.portable:
        return None
    return target.facts.memory_mib if target.facts.is_jetson else target.facts.gpu_memory_mib


def format_mib(count: int) -> str:
    return format_bytes(count * MIB)
