"""Turning the probe's readings into facts. A device may send anything, so each value is checked."""

import re
from typing import Annotated

from pydantic import Field

from orchestrator.platforms.boards import identify, jetpack_of
from orchestrator.platforms.facts import DockerFacts, Facts
from orchestrator.text import one_line
from orchestrator.values import Record, Text, parse_version

Count = Annotated[int, Field(ge=0, lt=1 << 64)]
Timestamp = Annotated[int, Field(ge=0, lt=1 << 37)]


class _Gpu(Record):
    error: Text | None = None
    name: Text | None = None
    memory_bytes: Count | None = None
    compute_capability: Text = ""


class _Docker(Record):
    error: Text | None = None
    version: Text | None = None
    runtimes: tuple[Text, ...] = ()
    image_folder: Text | None = None
    in_data_root: bool = True
    containerd_store: bool = False
    free_bytes: Count | None = None
    images: tuple[Text, ...] = ()


class _Power(Record):
    text: str = ""


class Readings(Record):
    """What builders/onboard/probe.py prints."""

    hostname: Text
    system: Text
    architecture: Text
    clock: Timestamp | None = None
    compatible: Text = ""
    model: Text = ""
    tegra_release: Text = ""
    driver: Text = ""
    visible_devices: Text | None = None
    packages: dict[Text, Text] = {}
    tensorrt_header: Text | None = None
    cudnn_header: Text | None = None
    cuda_folder: Text = ""
    python: Text
    tensorrt: Text | None = None
    tensorrt_rtx: Text | None = None
    has_numpy: bool = False
    has_nvcc: bool = False
    has_dla_compiler: bool = False
    has_nvidia_toolkit: bool = False
    memory_kib: dict[str, Count] = {}
    free_bytes: Count | None = None
    building: bool = False
    gpu: _Gpu | None = None
    docker: _Docker | None = None
    power: _Power = _Power()
    gpu_frequencies: dict[str, Text] = {}

    def package(self, prefix: str, places: int) -> str | None:
        """The version of the newest installed package whose name starts so."""
        versions = [version for name, version in self.packages.items() if name.startswith(prefix)]
        return _version(max(versions, key=parse_version, default=None), places)


def interpret(readings: Readings, declared_board: str | None = None) -> Facts:
    jetson = identify(readings.compatible.split(), declared_board)
    hardware = jetson or _other_gpu(readings)
    l4t = _l4t(readings)
    jetpack = jetpack_of(l4t) if l4t else None
    bindings = _version(readings.tensorrt)
    memory = {name: kib >> 10 for name, kib in readings.memory_kib.items()}
    power_mode = _search(r"NV Power Mode: *(.+)", readings.power.text)
    copied = {"hostname", "system", "clock", "building"}
    copied |= {"has_numpy", "has_nvcc", "has_dla_compiler"}
    return hardware.model_copy(
        update={
            **readings.model_dump(include=copied),
            "architecture": "aarch64" if jetson else readings.architecture,
            "gpu": hardware.gpu or (readings.model or "Jetson" if jetson else None),
            "l4t": l4t,
            "jetpack": jetpack.name if jetpack else None,
            "tensorrt": bindings
            or readings.package("libnvinfer", 3)
            or _version(readings.tensorrt_header),
            "has_bindings": bindings is not None,
            "tensorrt_rtx": _version(readings.tensorrt_rtx),
            "cuda": _version(_search(r"cuda-(\d+\.\d+)$", readings.cuda_folder))
            or readings.package("cuda-cudart", 2),
            "cudnn": readings.package("libcudnn", 3) or _version(readings.cudnn_header),
            "python": _version(readings.python),
            "memory_mib": memory.get("MemTotal"),
            "memory_free_mib": memory.get("MemAvailable"),
            "swap_free_mib": memory.get("SwapFree"),
            "disk_free_mib": _mib(readings.free_bytes),
            "power_mode": power_mode and one_line(power_mode),
            "clocks_fixed": _clocks_fixed(readings),
            "docker": _docker(readings),
        }
    )


def _other_gpu(readings: Readings) -> Facts:
    if "nvidia,tegra" in readings.compatible:
        return Facts(gpu_problem=f"its SoC is not in the board table ({readings.compatible})")
    if (gpu := readings.gpu) is None:
        return Facts()
    driver = _search(r" (\d+\.\d+(?:\.\d+)?) ", readings.driver)
    if capability := _version(gpu.compute_capability):
        return Facts(
            gpu=gpu.name or "NVIDIA GPU",
            compute_capability=capability,
            gpu_memory_mib=_mib(gpu.memory_bytes),
            driver=driver,
        )
    problem = gpu.error or "its driver gave no answer"
    if readings.visible_devices is not None:
        problem += f" (CUDA_VISIBLE_DEVICES is {readings.visible_devices!r})"
    return Facts(gpu_problem=problem, driver=driver)


def _l4t(readings: Readings) -> str | None:
    if match := re.search(r"R(\d+) \(release\), REVISION: ([\d.]+)", readings.tegra_release):
        return _version(f"{match[1]}.{match[2]}.0", 3)
    return readings.package("nvidia-l4t-core", 3)


def _clocks_fixed(readings: Readings) -> bool | None:
    low, high = (_search(r"^(\d+)$", readings.gpu_frequencies.get(e, "")) for e in ("min", "max"))
    return low == high if low and high else None


def _docker(readings: Readings) -> DockerFacts | None:
    if (docker := readings.docker) is None:
        return None
    return DockerFacts(
        version=docker.version,
        problem=None if docker.version else docker.error or "The Docker daemon gave no answer",
        runtimes=docker.runtimes,
        has_nvidia_toolkit=readings.has_nvidia_toolkit,
        image_folder=docker.image_folder or None,
        in_data_root=docker.in_data_root,
        containerd_store=docker.containerd_store,
        disk_free_mib=_mib(docker.free_bytes),
        images=tuple(sorted(image for image in docker.images if "<none>" not in image)),
    )


def _search(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text, re.ASCII)
    return match[1] if match else None


def _version(text: str | None, places: int = 4) -> str | None:
    """Digits and dots alone, since versions go into folder names and image tags."""
    return _search(rf"^(\d{{1,6}}(?:\.\d{{1,6}}){{0,{places - 1}}})", text or "")


def _mib(count: int | None) -> int | None:
    return None if count is None else count >> 20
