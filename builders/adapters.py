"""One adapter for each generation of TensorRT's Python API for building.

`Trt10` has the whole interface. Each other class overrides only what differs from its neighbour on
the way to 10.
"""

import importlib
import re
import sys
from pathlib import Path
from typing import Any, Dict, List, Optional, Tuple

from builders.errors import JobError
from builders.log import Log
from builders.nvinfer import build_number

# The compute capabilities that TensorRT-RTX builds for by default. Turing (7.5) could be added, but
# NVIDIA advises a separate engine for it, which a build on such a GPU gives.
RTX_PORTABLE_GPUS = ("8.0", "8.6", "8.9", "12.0", "12.1")
# Before 8.4 TensorRT's default is no workspace at all, and many layers then have no kernel.
DEFAULT_WORKSPACE_MIB = 256
# TensorRT 5's builder attribute for each later BuilderFlag.
_TRT5_MODES = {"FP16": "fp16_mode", "INT8": "int8_mode", "STRICT_TYPES": "strict_type_constraints"}


def version_numbers(version: str) -> Tuple[int, ...]:
    """`8.6.1.post1` gives (8, 6, 1)."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, numbers.group().split("."))) if numbers else ()


class Trt10:
    module = "tensorrt"
    product = "TensorRT"
    major: Optional[int] = 10
    strongly_typed = False
    """Whether precision comes from the graph, and not from flags and a calibrator."""
    has_python_logger = True
    has_timing_cache = True
    has_progress_monitor = True
    has_custom_plugins = True

    def __init__(self, log: Log) -> None:
        try:
            self.trt: Any = importlib.import_module(self.module)
        except (ImportError, OSError) as error:
            raise JobError(f"{sys.executable} cannot import {self.module}: {error}") from None
        self.version = version_numbers(self.trt.__version__)
        self.full_version: str = self.trt.__version__
        build = build_number(self.version) if len(self.version) == 3 else None
        if build is not None:
            self.full_version = ".".join(map(str, (*self.version, build)))
        self.title = f"{self.product} {self.full_version}"
        if self.major not in (None, self.version[0]):
            raise JobError(f"The job is for TensorRT {self.major}, but this is {self.title}.")
        self.log = log
        make_logger = log.subclassed_logger if self.has_python_logger else log.printing_logger
        self.logger = make_logger(self.trt)

    def check_version(self, expected: Optional[str]) -> None:
        wanted, found = version_numbers(expected or ""), version_numbers(self.full_version)
        if any(a != b for a, b in zip(wanted, found)):
            raise JobError(f"The job is for {self.product} {expected}, but this is {self.title}.")
        if len(wanted) > len(found):
            self.log.warn(f"{self.title} hides its fourth number, so it may not be {expected}.")

    def lacks(self, feature: str) -> JobError:
        return JobError(f"{self.title} does not support {feature}.")

    def create_builder(self) -> Any:
        try:
            return self.trt.Builder(self.logger)
        except TypeError:
            # The bindings raise this for a null pointer. The cause is only logged, as a warning.
            lines = [f"{self.title} could not start.", *self.log.warnings[-1:]]
            raise JobError("\n".join(lines)) from None

    # Plugins

    def register_stock_plugins(self) -> None:
        self.trt.init_libnvinfer_plugins(self.logger, "")

    def plugin_creator(self, name: str, version: str) -> Any:
        return self.trt.get_plugin_registry().get_creator(name, version, "")

    # The network

    def has_implicit_batch(self, source_format: str) -> bool:
        if source_format != "onnx":
            raise self.lacks(f"the {source_format} format")
        return False

    def create_network(self, builder: Any, implicit_batch: bool) -> Any:
        return builder.create_network(0)

    def parse_onnx(self, parser: Any, path: Path) -> bool:
        # The path tells the parser where external data is.
        return bool(parser.parse(path.read_bytes(), str(path)))

    def is_shape_tensor(self, tensor: Any) -> bool:
        return bool(tensor.is_shape_tensor)

    # Options

    def create_config(self, builder: Any) -> Any:
        config = builder.create_builder_config()
        # TF32 would round FP32 inputs to a 10-bit mantissa.
        if hasattr(self.trt.BuilderFlag, "TF32"):
            config.clear_flag(self.trt.BuilderFlag.TF32)
        return config

    def set_flag(self, config: Any, name: str) -> None:
        config.set_flag(getattr(self.trt.BuilderFlag, name))

    def respect_precisions(self, config: Any) -> None:
        # Like OBEY, except that a layer with no such kernel draws a warning and not a failure.
        self.set_flag(config, "PREFER_PRECISION_CONSTRAINTS")

    def set_workspace(self, config: Any, mib: Optional[int]) -> None:
        if mib is not None:
            config.set_memory_pool_limit(self.trt.MemoryPoolType.WORKSPACE, mib << 20)

    def set_optimization_level(self, config: Any, level: int) -> None:
        config.builder_optimization_level = level

    def set_tactic_sources(self, config: Any, names: List[str]) -> None:
        known = {name.lower(): int(bit) for name, bit in self.trt.TacticSource.__members__.items()}
        for name in names:
            if name not in known:
                raise self.lacks(f"the tactic source {name}; it has {', '.join(sorted(known))}")
        config.set_tactic_sources(sum(1 << known[name] for name in set(names)))

    def set_calibration_profile(self, config: Any, profile: Any) -> None:
        """The call is deprecated, and can cause internal errors. Profile 0 calibrates instead."""

    def keep_layer_details(self, config: Any) -> None:
        config.profiling_verbosity = self.trt.ProfilingVerbosity.DETAILED

    def use_dla(self, builder: Any, config: Any, dla: Dict[str, Any]) -> None:
        self._check_dla_core(builder, dla["core"])
        config.default_device_type = self.trt.DeviceType.DLA
        config.DLA_core = dla["core"]
        if not dla.get("strict"):
            self.set_flag(config, "GPU_FALLBACK")

    def set_dla_sram(self, config: Any, size: int) -> bool:
        """Give each subgraph that many bytes of managed SRAM. False if this version cannot."""
        config.set_memory_pool_limit(self.trt.MemoryPoolType.DLA_MANAGED_SRAM, size)
        return True

    def _check_dla_core(self, builder: Any, core: int) -> None:
        if core >= builder.num_DLA_cores:
            raise JobError(
                f"There is no DLA core {core}: {self.title} finds {builder.num_DLA_cores} here."
            )

    def choose_gpus(self, config: Any, has_gpu: bool) -> Optional[List[str]]:
        """The compute capabilities of a portable engine; None if it is for this machine's GPU."""
        return None

    def build(self, builder: Any, network: Any, config: Any) -> Any:
        """Return the serialised engine, or None if the build failed."""
        return builder.build_serialized_network(network, config)


class Trt11(Trt10):
    """TensorRT 11: every network is strongly typed."""

    major: Optional[int] = 11
    strongly_typed = True

    def create_network(self, builder: Any, implicit_batch: bool) -> Any:
        flag = self.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED
        return builder.create_network(1 << int(flag))


class Rtx(Trt11):
    """TensorRT-RTX: it compiles kernels when an engine is loaded, so a build needs no GPU."""

    module = "tensorrt_rtx"
    product = "TensorRT-RTX"
    major = None
    has_timing_cache = False  # The calls exist, and do nothing.
    has_custom_plugins = False

    def use_dla(self, builder: Any, config: Any, dla: Dict[str, Any]) -> None:
        raise self.lacks("a DLA")

    def choose_gpus(self, config: Any, has_gpu: bool) -> Optional[List[str]]:
        names = (
            ["CURRENT"] if has_gpu else ["SM" + gpu.replace(".", "") for gpu in RTX_PORTABLE_GPUS]
        )
        config.num_compute_capabilities = len(names)
        for index, name in enumerate(names):
            if not config.set_compute_capability(getattr(self.trt.ComputeCapability, name), index):
                raise self.lacks("this GPU" if has_gpu else name)
        return None if has_gpu else list(RTX_PORTABLE_GPUS)


class Trt8(Trt10):
    """TensorRT 8.0 to 8.6: the last with implicit batches, and the Caffe and UFF parsers."""

    major = 8
    has_progress_monitor = False

    def plugin_creator(self, name: str, version: str) -> Any:
        return self.trt.get_plugin_registry().get_plugin_creator(name, version, "")

    def has_implicit_batch(self, source_format: str) -> bool:
        return source_format != "onnx"

    def create_network(self, builder: Any, implicit_batch: bool) -> Any:
        if implicit_batch:
            return builder.create_network()
        flag = self.trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH
        return builder.create_network(1 << int(flag))

    def respect_precisions(self, config: Any) -> None:
        if self.version >= (8, 2):
            super().respect_precisions(config)
        else:
            self.set_flag(config, "STRICT_TYPES")

    def set_workspace(self, config: Any, mib: Optional[int]) -> None:
        if self.version >= (8, 4):
            super().set_workspace(config, mib)
        else:
            config.max_workspace_size = (DEFAULT_WORKSPACE_MIB if mib is None else mib) << 20

    def set_optimization_level(self, config: Any, level: int) -> None:
        if self.version < (8, 6):
            raise self.lacks("optimization_level, which came with 8.6")
        super().set_optimization_level(config, level)

    def set_calibration_profile(self, config: Any, profile: Any) -> None:
        config.set_calibration_profile(profile)

    def keep_layer_details(self, config: Any) -> None:
        if self.version >= (8, 2):
            super().keep_layer_details(config)

    def set_dla_sram(self, config: Any, size: int) -> bool:
        return self.version >= (8, 4) and super().set_dla_sram(config, size)


class Trt7(Trt8):
    """TensorRT 7.0 to 7.2: no timing cache, and no logger written in Python."""

    major = 7
    has_python_logger = False
    has_timing_cache = False

    def parse_onnx(self, parser: Any, path: Path) -> bool:
        if self.version >= (7, 2):
            return bool(parser.parse_from_file(str(path)))  # Finds external data.
        return bool(parser.parse(path.read_bytes()))

    def is_shape_tensor(self, tensor: Any) -> bool:
        return False  # Asked only of floating-point tensors, which cannot be shapes before 8.5.

    def set_tactic_sources(self, config: Any, names: List[str]) -> None:
        if not hasattr(self.trt, "TacticSource"):
            raise self.lacks("tactic_sources, which came with 7.2")
        super().set_tactic_sources(config, names)

    def set_calibration_profile(self, config: Any, profile: Any) -> None:
        if self.version < (7, 1):
            raise self.lacks("INT8 calibration with dynamic shapes, which came with 7.1")
        super().set_calibration_profile(config, profile)

    def _check_dla_core(self, builder: Any, core: int) -> None:
        """Python cannot count the cores here. The build fails on one that is not there."""

    def build(self, builder: Any, network: Any, config: Any) -> Any:
        engine = builder.build_engine(network, config)
        return None if engine is None else engine.serialize()


class Trt6(Trt7):
    """TensorRT 6: its ONNX parser drops the batch axis, so every engine has an implicit batch."""

    major = 6

    def has_implicit_batch(self, source_format: str) -> bool:
        return True

    def use_dla(self, builder: Any, config: Any, dla: Dict[str, Any]) -> None:
        raise self.lacks("building for a DLA from Python")


class Trt5(Trt6):
    """TensorRT 5: there is no builder config, and the options are the builder's own attributes."""

    major = 5

    def create_config(self, builder: Any) -> Any:
        return builder

    def set_flag(self, config: Any, name: str) -> None:
        setattr(config, _TRT5_MODES[name], True)

    def build(self, builder: Any, network: Any, config: Any) -> Any:
        engine = builder.build_cuda_engine(network)
        return None if engine is None else engine.serialize()


Adapter = Trt10


ADAPTERS = {
    "trt5": Trt5,
    "trt6": Trt6,
    "trt7": Trt7,
    "trt8": Trt8,
    "trt10": Trt10,
    "trt11": Trt11,
    "rtx": Rtx,
}


def open_adapter(generation: str, log: Optional[Log] = None) -> Adapter:
    """Import TensorRT. Keep the adapter for as long as TensorRT is in use: it owns the logger."""
    if generation not in ADAPTERS:
        raise JobError(f"There is no TensorRT generation called {generation!r}.")
    return ADAPTERS[generation](log or Log())
