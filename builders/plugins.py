"""Custom plugins: compile them, load them, and append them to a network."""

import glob
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Dict, List, Optional, Tuple

import numpy as np

from builders.adapters import Adapter
from builders.errors import JobError
from builders.nvinfer import loaded_path
from builders.onboard.disk import sha256_of
from builders.report import OUT
from orchestrate_runtime.cuda import Gpu
from orchestrate_runtime.loading import has_registered, load_plugins

SOURCES = Path(__file__).absolute().parent.parent / "plugins"

# Existing programs load these libraries by a name that differs from the folder's.
_LIBRARY_NAMES = {"flatten_concat": "flattenconcat"}

COMPILE_SECONDS = 900
MAX_OUTPUT = 4000

# JetPack's and NGC's packages, then NVIDIA's tar file.
_HEADER_FOLDERS = ("/usr/include/*-linux-gnu", "/usr/include", "/usr/local/[Tt]ensor*/include")
_HEADER_MAJOR = re.compile(rb"#define (?:NV_TENSORRT_MAJOR|TRT_MAJOR_ENTERPRISE) +(\d+)")


def compile_library(adapter: Adapter, name: str, gpu: Optional[Gpu]) -> Path:
    """Compile one folder of `plugins/` into a library in `out/`."""
    if not adapter.has_custom_plugins or not gpu:
        raise adapter.lacks(f"custom plugins such as {name}")
    library = OUT / f"lib{_LIBRARY_NAMES.get(name, name)}.so"
    make_library(SOURCES / name, library, adapter.version, gpu.compute_capability)
    return library


def load(adapter: Adapter, library: Path) -> None:
    """Load a library for the rest of the process, and check that it registered a plugin."""
    path = str(library.absolute())
    load_plugins(adapter.trt, path)
    if not has_registered(adapter.trt, path):
        raise JobError(f"{library.name} registered no plugin with {adapter.title}.")


def append_tail(
    adapter: Adapter, network: Any, tail: Dict[str, Any], keep_alive: List[Any]
) -> List[Any]:
    """Replace the network's outputs with the tail's one. Returns the new layers."""
    if not adapter.has_custom_plugins:
        raise adapter.lacks("custom plugins")
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    by_name = {tensor.name: tensor for tensor in outputs}
    layers = []
    for entry in tail["layers"]:
        if entry["input"] not in by_name:
            raise JobError(f"The model has no output {entry['input']} for {entry['plugin']}.")
        plugin = _create_plugin(adapter, entry, keep_alive)
        layer = network.add_plugin_v2([by_name[entry["input"]]], plugin)
        if layer is None:
            raise JobError(f"{adapter.title} could not add the plugin {entry['plugin']}.")
        layer.name = layer.get_output(0).name = f"{entry['input']}_{entry['plugin']}"
        layers.append(layer)
    if len(layers) > 1:
        results = [layer.get_output(0) for layer in layers]
        joined = network.add_concatenation(results)
        joined.axis = len(results[0].shape) - 3  # Channels, with or without a batch axis.
        joined.name = tail["output"]
        layers.append(joined)
    result = layers[-1].get_output(0)
    result.name = tail["output"]
    network.mark_output(result)
    for tensor in outputs:
        network.unmark_output(tensor)
    return layers


def _create_plugin(adapter: Adapter, entry: Dict[str, Any], keep_alive: List[Any]) -> Any:
    trt, name = adapter.trt, entry["plugin"]
    creator = adapter.plugin_creator(name, entry["version"])
    if creator is None:
        raise JobError(f"No plugin {name}, version {entry['version']}, is registered.")
    kinds = {"int32": trt.PluginFieldType.INT32, "float32": trt.PluginFieldType.FLOAT32}
    values = [
        (field, np.array(numbers, dtype), kind)
        for dtype, kind in kinds.items()
        for field, numbers in entry.get(dtype, {}).items()
    ]
    fields = [trt.PluginField(*value) for value in values]
    plugin = creator.create_plugin(name, trt.PluginFieldCollection(fields))
    if plugin is None:
        raise JobError(f"The plugin {name} refused its fields for {entry['input']}.")
    keep_alive.extend([values, fields, plugin])
    return plugin


def make_library(
    folder: Path, library: Path, tensorrt: Tuple[int, ...], capability: Tuple[int, int]
) -> None:
    """Compile `folder` against the TensorRT that is loaded, or copy the library from the cache."""
    sources = sorted(path.name for path in folder.glob("*") if path.suffix in (".cu", ".cpp"))
    if not sources:
        raise JobError(f"There is no plugin called {folder.name}.")
    nvcc = find_nvcc()
    nvcc_version = _run_nvcc([nvcc, "--version"])
    flags = compiler_flags(nvcc_version, capability)
    headers, nvinfer = find_headers(tensorrt[0]), loaded_nvinfer()

    cache = os.environ.get("ORCHESTRATE_CACHE")
    environment = (
        tensorrt,
        nvcc_version,
        flags,
        platform.machine(),
        os.confstr("CS_GNU_LIBC_VERSION"),
    )
    cached = (
        Path(cache, "plugins", _cache_key(folder, environment), library.name) if cache else None
    )
    if cached and _is_intact(cached):
        shutil.copyfile(str(cached), str(library))
        return
    # nvcc hands paths to a shell, so it is shown only plain ones.
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch, "plugin")
        shutil.copytree(str(folder), str(work))
        work.chmod(0o700)
        (work / "tensorrt").symlink_to(headers.absolute())
        (work / "libnvinfer.so").symlink_to(nvinfer)  # TensorRT from pip has no such link.
        _run_nvcc([nvcc, *flags, "-Itensorrt", *sources, "-L.", "-lnvinfer", "-o", "made.so"], work)
        shutil.copyfile(str(work / "made.so"), str(library))
    if cached:
        _cache_library(library, cached)


def compiler_flags(nvcc_version: str, capability: Tuple[int, int]) -> List[str]:
    """`nvcc_version` is what `nvcc --version` prints."""
    match = re.search(r"release (\d+)\.", nvcc_version)
    standard = "c++14" if match and int(match.group(1)) < 11 else "c++17"
    gpu = "{}{}".format(*capability)
    return [
        f"-std={standard}",
        "-O3",
        "-shared",
        "-Xcompiler=-fPIC,-Wno-deprecated-declarations",
        f"-gencode=arch=compute_{gpu},code=sm_{gpu}",
    ]


def find_nvcc() -> str:
    # JetPack does not put CUDA on the PATH.
    homes = [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    folders = [f"{home}/bin" for home in homes if home] + os.get_exec_path()
    folders += sorted(glob.glob("/usr/local/cuda-*/bin"), reverse=True)
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
    if not nvcc:
        raise JobError("A plugin needs nvcc. Install the CUDA toolkit, or set CUDA_HOME.")
    return os.path.abspath(nvcc)


def find_headers(major: int) -> Path:
    chosen = os.environ.get("TENSORRT_INCLUDE_DIR")
    folders = [chosen] if chosen else [f for each in _HEADER_FOLDERS for f in glob.glob(each)]
    for folder in map(Path, folders):
        for header in (folder / "NvInferVersion.h", folder / "NvInfer.h"):
            match = _HEADER_MAJOR.search(header.read_bytes()) if header.is_file() else None
            if match and int(match.group(1)) == major:
                return folder
    raise JobError(
        f"A plugin needs the headers of TensorRT {major}, which are not in "
        f"{', '.join(folders)}. Install libnvinfer-dev, or set TENSORRT_INCLUDE_DIR."
    )


def loaded_nvinfer() -> Path:
    path = loaded_path()
    if not path:
        raise JobError("A plugin must link to libnvinfer, and this TensorRT did not load it.")
    return path


def _cache_key(folder: Path, environment: object) -> str:
    files = [
        (path.name, sha256_of(str(path))) for path in sorted(folder.iterdir()) if path.is_file()
    ]
    return hashlib.sha256(repr((files, environment)).encode()).hexdigest()[:32]


def _is_intact(cached: Path) -> bool:
    """Check the hash, since a power cut or a second job may have left half a file."""
    try:
        return cached.with_suffix(".sha256").read_bytes() == sha256_of(str(cached)).encode()
    except OSError:
        return False


def _cache_library(library: Path, cached: Path) -> None:
    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        partial = cached.with_suffix("." + os.urandom(8).hex())
        shutil.copyfile(str(library), str(partial))
        partial.replace(cached)
        cached.with_suffix(".sha256").write_text(sha256_of(str(library)))
    except OSError as error:
        print(f"{library.name} was not cached: {error.strerror}")


def _run_nvcc(command: List[str], folder: Optional[Path] = None) -> str:
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=COMPILE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise JobError(f"nvcc did not finish in {COMPILE_SECONDS} seconds.") from None
    output = done.stdout.decode(errors="replace")
    if done.returncode:
        raise JobError(f"nvcc could not compile the plugin:\n{output[-MAX_OUTPUT:]}")
    return output
