"""Loading an engine as its manifest says, or saying why it cannot run here."""

import ctypes
import hashlib
import importlib
import logging
import os
import re
import sys
from functools import lru_cache
from typing import Any, Dict, List, Tuple

from orchestrate_runtime.cuda import open_gpu
from orchestrate_runtime.engine import Engine
from orchestrate_runtime.errors import EngineError

_REBUILD = "Build it for this device, with `orchestrate build` or `orchestrate fleet refresh`."
_log = logging.getLogger("orchestrate_runtime")
_libraries: Dict[str, str] = {}
"""The hash of each plugin library that this process has loaded, by its file's name."""


def load_engine(path: str, manifest: Dict[str, Any], cuda_graph: bool) -> Engine:
    build = manifest["build"]
    trt, logger = _open_tensorrt("tensorrt_rtx" if build["generation"] == "rtx" else "tensorrt")
    if any(a != b for a, b in zip(_numbers(build["tensorrt"]), _numbers(trt.__version__))):
        raise EngineError(
            f"{path} is for TensorRT {build['tensorrt']}, but this is {trt.__version__}. {_REBUILD}"
        )
    _require_its_gpu(path, manifest)
    plan = _read_whole(path, manifest["engine"]["sha256"])
    for plugin in manifest.get("plugins", ()):
        _load_library(trt, os.path.join(os.path.dirname(path), plugin["file"]), plugin["sha256"])
    _register_stock_plugins(trt, logger)
    core = build.get("dla_core")
    try:
        engine = Engine(trt, logger, plan, core, cuda_graph, bool(_libraries))
    except EngineError as error:
        raise EngineError(f"{path}: {error} TensorRT's own messages may say more.") from None
    if core and not engine.dla_core_selected:
        _log.warning("Before TensorRT 8, Python cannot choose DLA core %d for %s.", core, path)
    return engine


def load_plugins(trt: Any, path: str) -> None:
    """Load a library for the rest of the process."""
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        name = os.path.basename(path)
        raise EngineError(f"The plugin library {name} cannot be loaded: {error}") from None
    # Most register their plugins as they load. One with this entry point may wait to be asked.
    if hasattr(library, "setLoggerFinder") and not has_registered(trt, path):
        registry = trt.get_plugin_registry()
        if hasattr(registry, "load_library"):  # From TensorRT 8.6.
            registry.load_library(path)


def has_registered(trt: Any, path: str) -> bool:
    # Comparing the registry before and after would miss a name that TensorRT ships as well.
    registry = trt.get_plugin_registry()
    is_new = hasattr(registry, "all_creators")
    creators = registry.all_creators if is_new else registry.plugin_creator_list
    with open(path, "rb") as file:
        content = file.read()
    return any(creator.name.encode() + b"\0" in content for creator in creators)


@lru_cache(maxsize=None)
def _open_tensorrt(module: str) -> Tuple[Any, Any]:
    """The module and its logger, which must last as long as the process."""
    try:
        trt: Any = importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise EngineError(
            f"{sys.executable} cannot import {module}: {error}. On a Jetson, use the system's "
            "python3, or a virtual environment made with --system-site-packages."
        ) from None
    return trt, trt.Logger(trt.Logger.WARNING)


@lru_cache(maxsize=None)
def _register_stock_plugins(trt: Any, logger: Any) -> None:
    """After the engine's own libraries, as in its build, since the first of a name wins."""
    trt.init_libnvinfer_plugins(logger, "")


def _require_its_gpu(path: str, manifest: Dict[str, Any]) -> None:
    built_on = manifest["fingerprint"]
    wanted = manifest["engine"].get("compute_capabilities") or [built_on["compute_capability"]]
    found = "{}.{}".format(*open_gpu().compute_capability)
    if found not in wanted:
        raise EngineError(
            f"{path} is for {built_on['device']}, of compute capability {' or '.join(wanted)}, "
            f"but this GPU has {found}. {_REBUILD}"
        )


def _load_library(trt: Any, path: str, sha256: str) -> None:
    name = os.path.basename(path)
    if name not in _libraries:
        _read_whole(path, sha256)
        load_plugins(trt, path)
        _libraries[name] = sha256
    elif _libraries[name] != sha256:  # TensorRT would go on using the first one's code.
        raise EngineError(f"Another {name} is loaded already. Restart the program to use {path}.")


def _read_whole(path: str, sha256: str) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read()
    except OSError as error:
        raise EngineError(f"{path} cannot be read: {error.strerror}.") from None
    if hashlib.sha256(content).hexdigest() != sha256:
        raise EngineError(f"{path} does not match its manifest's hash. Copy or build it again.")
    return content


def _numbers(version: str) -> List[str]:
    """`8.6.1.post1` has three."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return numbers.group().split(".") if numbers else []
