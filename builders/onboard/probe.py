"""Print raw readings of this machine as one line of JSON. It changes nothing.

The script arrives on standard input, so it stands alone, and it waits for nothing without a
time-out. Even a cached build runs it, so for speed it reads files in place of running programs.
"""

import glob
import json
import os
import re
import select
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from typing import Any, Callable, Dict, Optional

Readings = Dict[str, Any]

TIMEOUT_SECONDS = 15
DEVICE_TREES = ("/proc/device-tree", "/sys/firmware/devicetree/base")
PACKAGES = r"(?:nvidia-l4t-core|libnvinfer\d+|libcudnn\d+(?:-cuda-\d+)?|cuda-cudart-\d+-\d+)"
DLA_COMPILER, DRIVER_FOLDERS = "libnvdla_compiler.so", "/usr/lib/aarch64-linux-gnu/*/"
CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
CONTAINERD_CONFIG, CONTAINERD_ROOT = "/etc/containerd/config.toml", "/var/lib/containerd"
SIGNS_OF_A_GPU = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1", "/etc/nv_tegra_release")
NVIDIA_PCI_VENDOR, DISPLAY_PCI_CLASS = "0x10de", "0x03"
COMPUTE_CAPABILITY_ATTRIBUTES = (75, 76)
# 57000000.gpu on a Nano, 17000000.gp10b on a TX2, .gv11b on a Xavier, .ga10b or .gpu on an Orin,
# and gpu-gpc-0 on a Thor. The video engines have folders there too.
DEVFREQ, GPU_DEVFREQ = "/sys/class/devfreq/", r"\w+\.(gpu|gp10b|gv11b|ga10b)|gpu-gpc-0"


def read(*paths: str) -> str:
    """The text of the first of these files that can be read."""
    for path in paths:
        try:
            with open(path, "rb") as stream:
                return stream.read().decode("utf-8", "replace")
        except OSError:
            continue
    return ""


def in_background(task: Callable[[], Readings]) -> Callable[[], Readings]:
    """Start a task that may hang or crash in a process of its own. Call the result to collect."""
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.setsid()
            # A child that is stuck in a driver must not keep the connection open.
            null = os.open(os.devnull, os.O_RDWR)
            for descriptor in (0, 1, 2):
                os.dup2(null, descriptor)
            try:
                answer = task()
            except Exception as error:
                answer = {"error": str(error)}
            with os.fdopen(writer, "w") as stream:
                stream.write(json.dumps(answer) + "\n")
        finally:
            os._exit(0)
    os.close(writer)

    def collect() -> Readings:
        with os.fdopen(reader) as stream:
            if not select.select([stream], [], [], TIMEOUT_SECONDS)[0]:
                os.killpg(child, signal.SIGKILL)
                return {"error": "no answer in {} s".format(TIMEOUT_SECONDS)}
            return dict(json.loads(stream.readline() or '{"error": "it crashed"}'))

    return collect


def output_of(*argv: str) -> str:
    done = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    if done.returncode:
        raise OSError((done.stderr or done.stdout).decode("utf-8", "replace").strip())
    return done.stdout.decode("utf-8", "replace").strip()


def free_bytes(path: str) -> int:
    """The free space on the disk of `path`, which need not exist yet."""
    path = os.path.abspath(os.path.expanduser(path))
    while not os.path.exists(path):
        path = os.path.dirname(path)
    disk = os.statvfs(path)
    return disk.f_bavail * disk.f_frsize


def packages() -> Dict[str, str]:
    stanza = r"\nPackage: ({})\nStatus: \w+ ok installed\n(?:.+\n)*?Version: (.+)".format(PACKAGES)
    return dict(re.findall(stanza, "\n" + read("/var/lib/dpkg/status")))


def header_version(name: str, *macros: str) -> Optional[str]:
    patterns = ("/usr/include/*-linux-gnu/", "/usr/include/", "/usr/local/cuda/include/")
    text = read(*[path for pattern in patterns for path in glob.glob(pattern + name)])
    defined = dict(re.findall(r"#define\s+(\w+)\s+(\w+)", text))
    values = [defined.get(macro, "") for macro in macros]
    # From TensorRT 10.11, each of these macros names another.
    numbers = [defined.get(value, value) for value in values]
    return ".".join(numbers) if all(number.isdigit() for number in numbers) else None


def module_version(name: str) -> Optional[str]:
    """A module's `__version__`, if possible without the seconds that importing TensorRT takes."""
    spec = find_spec(name)
    if spec is None or not spec.has_location:  # A mere folder of that name has no location.
        return None
    source = read(spec.origin or "")
    literal = re.search(r"""^__version__ = ["']([\d.]+)""", source, re.MULTILINE)
    if literal:
        return literal.group(1)
    delegate = re.search(r"^from ({}\w+) import".format(name), source, re.MULTILINE)
    if delegate:
        return module_version(delegate.group(1))
    return in_background(lambda: {"version": __import__(name).__version__})().get("version")


def cuda_device() -> Readings:
    """The GPU that a build would use, by the driver, which honours CUDA_VISIBLE_DEVICES."""
    import ctypes

    driver = ctypes.CDLL("libcuda.so.1")

    def call(function: str, *arguments: Any) -> None:
        status = getattr(driver, function)(*arguments)
        if status:
            name = ctypes.c_char_p(b"an unknown error")
            driver.cuGetErrorName(status, ctypes.byref(name))
            raise OSError("{} gave {}".format(function, (name.value or b"").decode() or status))

    device, number, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name = ctypes.create_string_buffer(256)
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDeviceGetName", name, len(name), device)
    call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    capability = []
    for attribute in COMPUTE_CAPABILITY_ATTRIBUTES:
        call("cuDeviceGetAttribute", ctypes.byref(number), attribute, device)
        capability.append(str(number.value))
    return {
        "name": name.value.decode(),
        "memory_bytes": memory.value,
        "compute_capability": ".".join(capability),
    }


def has_gpu() -> bool:
    """Whether one is fitted, with or without a working driver."""
    if any(map(os.path.exists, SIGNS_OF_A_GPU)):
        return True
    return any(
        read(device + "/vendor").startswith(NVIDIA_PCI_VENDOR)
        and read(device + "/class").startswith(DISPLAY_PCI_CLASS)
        for device in glob.glob("/sys/bus/pci/devices/*")
    )


def docker() -> Readings:
    settings = os.environ.get("DOCKER_CONFIG", os.path.expanduser("~/.docker")) + "/config.json"
    if not (
        os.environ.get("DOCKER_HOST")
        or os.environ.get("DOCKER_CONTEXT")
        or "currentContext" in read(settings)
        or os.path.exists("/var/run/docker.sock")
    ):
        return {"error": "The Docker daemon is not running"}
    info = json.loads(output_of("docker", "info", "--format", "{{json .}}"))
    if info.get("ServerErrors"):  # Older clients exit 0 when the daemon is out of reach.
        return {"error": info["ServerErrors"][0]}
    data_root = info.get("DockerRootDir", "")
    containerd_store = "io.containerd.snapshotter" in str(info.get("DriverStatus"))
    in_data_root = not (containerd_store and uses_system_containerd(info))
    folder = data_root if in_data_root else containerd_root()
    # Docker Desktop's folders are inside its virtual machine.
    is_here = os.path.isdir(os.path.dirname(data_root) if in_data_root else folder)
    return {
        "version": info.get("ServerVersion"),
        "runtimes": sorted(info.get("Runtimes") or ()),
        "image_folder": folder,
        "in_data_root": in_data_root,
        "containerd_store": containerd_store,
        "free_bytes": free_bytes(folder) if is_here else None,
        "images": output_of("docker", "images", "--format", "{{.Repository}}:{{.Tag}}").split(),
    }


def uses_system_containerd(info: Readings) -> bool:
    """Whether Docker uses the containerd service. One that it starts itself stays in data-root."""
    address = (info.get("Containerd") or {}).get("Address")
    if address:
        return bool(os.path.realpath(address) == os.path.realpath(CONTAINERD_SOCKET))
    # Before version 27, Docker does not say. It uses the service if that is running.
    return os.path.exists(CONTAINERD_SOCKET) and "rootless" not in str(info.get("SecurityOptions"))


def containerd_root() -> str:
    # Tables have keys called `root` too.
    top_level = re.split(r"(?m)^\s*\[", read(CONTAINERD_CONFIG))[0]
    setting = re.search(r"""(?m)^\s*root\s*=\s*(["'])(.+?)\1""", top_level)
    return setting.group(2) if setting else CONTAINERD_ROOT


def gpu_frequencies() -> Dict[str, str]:
    """The limits of a Jetson GPU's clock, which jetson_clocks makes equal."""
    for folder in sorted(glob.glob(DEVFREQ + "*")):
        if re.fullmatch(GPU_DEVFREQ, os.path.basename(folder)):
            return {end: read("{}/{}_freq".format(folder, end)).strip() for end in ("min", "max")}
    return {}


def is_building() -> bool:
    return any("\0-m\0builders\0" in read(path) for path in glob.glob("/proc/[0-9]*/cmdline"))


def which(*programs: str) -> Optional[str]:
    """The first that is installed. Importing shutil would add a tenth to the probe's time."""
    paths = (os.path.join(folder, name) for name in programs for folder in os.get_exec_path())
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def is_installed(*programs: str) -> bool:
    return which(*programs) is not None


def has_library(name: str) -> bool:
    """Whether it is among a Jetson's drivers, or anywhere else that the dynamic loader looks."""
    folders = ["/usr/lib", "/usr/lib/aarch64-linux-gnu", *glob.glob(DRIVER_FOLDERS)]
    folders += os.environ.get("LD_LIBRARY_PATH", "").split(":")
    # The cache holds whole paths between NULs, so each piece ends with a folder that has it.
    *before, _ = read("/etc/ld.so.cache").split("/" + name + "\0")
    folders += [text.rpartition("\0")[2] for text in before]
    return any(os.path.exists(os.path.join(folder, name)) for folder in folders)


def readings(workdir: str) -> Readings:
    compatible = read(*[tree + "/compatible" for tree in DEVICE_TREES])
    tasks: Dict[str, Callable[[], Readings]] = {}
    # A Jetson's device tree says all, unless a container hides it.
    if "nvidia,tegra" not in compatible and has_gpu():
        tasks["gpu"] = cuda_device
    if is_installed("docker"):
        tasks["docker"] = docker
    nvpmodel = which("nvpmodel", "/usr/sbin/nvpmodel")
    if nvpmodel:
        tasks["power"] = lambda: {"text": output_of(str(nvpmodel), "-q")}
    pending = {name: in_background(task) for name, task in tasks.items()}

    uname = os.uname()
    result: Readings = {
        "hostname": uname.nodename,
        "system": uname.sysname,
        "architecture": uname.machine,
        "clock": int(time.time()),
        "compatible": compatible,
        "model": read(*[tree + "/model" for tree in DEVICE_TREES]),
        "tegra_release": read("/etc/nv_tegra_release").partition("\n")[0],
        "driver": read("/proc/driver/nvidia/version").partition("\n")[0],
        "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "packages": packages(),
        "tensorrt_header": header_version(
            "NvInferVersion.h", "NV_TENSORRT_MAJOR", "NV_TENSORRT_MINOR", "NV_TENSORRT_PATCH"
        ),
        "cudnn_header": header_version(
            "cudnn_version*.h", "CUDNN_MAJOR", "CUDNN_MINOR", "CUDNN_PATCHLEVEL"
        ),
        "cuda_folder": os.path.realpath("/usr/local/cuda"),
        "python": "{}.{}.{}".format(*sys.version_info),
        "tensorrt": module_version("tensorrt"),
        "tensorrt_rtx": module_version("tensorrt_rtx"),
        "has_numpy": find_spec("numpy") is not None,
        "has_nvcc": is_installed("nvcc", "/usr/local/cuda/bin/nvcc"),
        "has_dla_compiler": has_library(DLA_COMPILER),
        "has_nvidia_toolkit": is_installed(
            "nvidia-container-runtime-hook", "nvidia-container-toolkit"
        ),
        "memory_kib": dict(re.findall(r"(\w+):\s+(\d+) kB", read("/proc/meminfo"))),
        "free_bytes": free_bytes(workdir),
        "building": is_building(),
        "gpu_frequencies": gpu_frequencies(),
    }
    result.update((name, collect()) for name, collect in pending.items())
    return result


if __name__ == "__main__":
    print("\nreadings " + json.dumps(readings(sys.argv[1])))
