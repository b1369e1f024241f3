import os
import signal
import time

from . import _plugins, _settings
from ._calibration import calibrate
from ._config import IBuilderConfig, IOptimizationProfile, Options, identity
from ._enums import DataType, LayerType
from ._logger import Voice
from ._network import INetworkDefinition
from ._placement import inspect, place_on_dla
from ._runtime import ICudaEngine, pack
from ._strict import Refusal, Strict, dla_cores, expect, only, within

__all__ = ["Builder"]

FLOATS = (DataType.FLOAT, DataType.HALF)
CONSTRAINTS = {"STRICT_TYPES", "OBEY_PRECISION_CONSTRAINTS", "PREFER_PRECISION_CONSTRAINTS"}
CHECK_LINKS = (
    "[checkSanity.cpp::checkLinks::218] Error Code 2: Internal Error (Assertion item.second != "
    "nullptr failed. region should have been removed from Graph::regions)"
)


class Builder(Strict):
    max_batch_size = only(before="10")(1)
    num_DLA_cores = only("8")(property(lambda self: dla_cores()))
    max_workspace_size = int8_calibrator = only(before="8")(None)
    fp16_mode = int8_mode = strict_type_constraints = only(before="8")(False)

    def __init__(self, logger):
        self._voice = Voice(logger)

    def create_network(self, *flags):
        if flags and not within("6"):
            raise TypeError("create_network(): incompatible function arguments")
        explicit = within("10") or (flags and expect(flags[0], int) & 1)
        return INetworkDefinition(implicit_batch=not explicit)

    @only("6")
    def create_builder_config(self):
        return IBuilderConfig(self._voice)

    @only("6")
    def create_optimization_profile(self):
        return IOptimizationProfile()

    @only(before="8")
    def build_cuda_engine(self, network):
        options = Options()
        modes = {
            "FP16": self.fp16_mode,
            "INT8": self.int8_mode,
            "STRICT_TYPES": self.strict_type_constraints,
        }
        options.flags |= {flag for flag, on in modes.items() if on}
        plan = self._build(network, self, options)
        return plan and ICudaEngine(plan, self._voice)

    @only("6", "10")
    def build_engine(self, network, config):
        plan = self._build(network, config, config._options)
        return plan and ICudaEngine(plan, self._voice)

    @only("8")
    def build_serialized_network(self, network, config):
        plan = self._build(network, config, config._options)
        return plan and memoryview(plan)

    def _build(self, network, config, options):
        try:
            return _Build(self, network, config, options).run()
        except Refusal as refusal:
            self._voice.error(refusal)
            if str(refusal) == CHECK_LINKS and _settings.get("check_links") == "crash":
                os.kill(os.getpid(), signal.SIGSEGV)
            return None


class _Build:
    def __init__(self, builder, network, config, options):
        self.voice, self.network, self.options = builder._voice, network, options
        self.max_batch = builder.max_batch_size if network._implicit_batch else None
        self.setting = lambda name: getattr(config, name, None)
        self.layers = [layer for layer in network._layers if layer._operator]
        self.on_dla = str(self.setting("default_device_type")) == "DeviceType.DLA"
        self.profile = options.profiles[0] if options.profiles else {}
        self.scaled = set()
        self.facts = {
            "version": identity()[0],
            "flags": sorted(options.flags),
            "workspace": options.workspace or self.setting("max_workspace_size"),
            "optimization_level": self.setting("builder_optimization_level"),
            "tactic_sources": options.tactic_sources,
            "dla_core": self.setting("DLA_core") if self.on_dla else None,
            "dla_sram": options.dla_sram,
            "calibration_profile": options.calibration_profile,
            "qdq": self.quantised(),
            "on_gpu": sorted(layer.name for layer in options.devices),
            "fp32": [each.name for each in network._layers if self.held(each) == DataType.FLOAT],
            "fp16": [each.name for each in network._layers if self.held(each) == DataType.HALF],
            "int8": [each.name for each in network._layers if self.held(each) == DataType.INT8],
            "fp32_outputs": [each.name for each in network._layers if each._output_types],
        }

    def run(self):
        try:
            self.check()
            if "INT8" in self.options.flags and not self.quantised():
                if _settings.get("check_links"):
                    raise Refusal(CHECK_LINKS)
                profile = self.options.calibration_profile or self.profile
                self.scaled, self.facts["calibration_batches"] = calibrate(
                    self.network, self.setting("int8_calibrator"), profile, self.voice
                )
            self.time_kernels()
        finally:
            _settings.record("build", **self.facts)
        runs = [(False, self.layers)]
        if self.on_dla:
            runs = place_on_dla(self.layers, self.options, self.voice)
        if (self.options.dla_sram or 0) > (_settings.get("max_dla_sram") or float("inf")):
            raise Refusal("The DLA loadable could not be compiled.")
        self.take_time()
        if _settings.get("build_error"):
            raise Refusal(_settings.get("build_error"))
        return self.plan(inspect(runs, self.type_of))

    def quantised(self):
        return "DequantizeLinear" in self.network._graph.operators

    def held(self, layer):
        return getattr(layer, "precision", None) if self.options.flags & CONSTRAINTS else None

    def check(self):
        network, flags = self.network, self.options.flags
        if not network._outputs:
            raise Refusal("Network must have at least one output")
        if network._parser() is None:
            raise Refusal("The weights were freed with their parser.")
        if not within("8.4") and not self.facts["workspace"]:
            raise Refusal("Could not find any implementation for node. Increase the workspace.")
        if self.quantised() and "INT8" not in flags and not within("11"):
            raise Refusal("Int8 precision has been set for a layer, but int8 is not configured.")
        if self.quantised() and self.on_dla:
            raise Refusal("DLA does not support explicit quantization.")
        if "FP16" in flags and not within("8") and network._graph.overflows_half():
            raise Refusal("Misc Error in operator(): 1 (Weights are outside of fp16 range.)")
        for tensor in network._inputs:
            if -1 in tensor.shape and tensor.name not in self.profile:
                raise Refusal("Network has dynamic inputs, but no optimization profile is defined.")
        for layer in network._layers:
            inputs, outputs = layer._inputs, layer._outputs
            floats = [any(t.dtype in FLOATS for t in side) for side in (inputs or outputs, outputs)]
            if self.held(layer) and (not all(floats) or outputs[0]._holds_shape):
                raise Refusal(f"{layer.name}: cannot use precision Float with type Int32")
            asked = [(outputs[index].dtype, kind) for index, kind in layer._output_types.items()]
            if any(found not in (*FLOATS, kind) for found, kind in asked):
                raise Refusal(f"{layer.name}: cannot change the type of an integer output")
            # As 8.5.2.2 does, for a plugin that has integer outputs too.
            is_loose = len(layer._output_types) < len(outputs)
            if self.held(layer) and layer.type == LayerType.PLUGIN_V2 and is_loose:
                self.voice.warning(
                    f"No implementation of layer {layer.name} obeys the constraints."
                )
        if self.on_dla and not 0 <= self.facts["dla_core"] < dla_cores():
            raise Refusal("Default device is DLA, but that DLA core is not available.")
        if self.on_dla and not flags & {"FP16", "INT8"} and not within("11"):
            raise Refusal("DLA only supports FP16 and Int8 precision type.")

    def time_kernels(self):
        cache = self.options.timing_cache
        if cache:
            kernels = {f"{each._operator}{each._outputs[0].shape}" for each in self.layers}
            self.facts["kernels_timed"] = len(kernels - cache._entries)
            cache._entries |= kernels

    def take_time(self):
        monitor, steps = self.setting("progress_monitor"), 4
        if monitor:
            monitor.phase_start("Building engine", None, steps)
        for step in range(steps):
            time.sleep((_settings.get("build_seconds") or 0) / steps)
            if monitor and not monitor.step_complete("Building engine", step):
                raise Refusal("The build was cancelled.")
        while os.path.exists(_settings.get("hold") or ""):
            time.sleep(0.05)
        if monitor:
            monitor.phase_finish("Building engine")

    def type_of(self, layer):
        if self.held(layer) or layer in self.network._tail:
            return (self.held(layer) or DataType.FLOAT).name.title()
        source = layer._inputs[0] if layer._inputs else layer._outputs[0]
        dequantised = any(
            source in each._outputs for each in self.layers if each._operator == "DequantizeLinear"
        )
        if source._key in self.scaled or dequantised:
            return "Int8"
        return "Half" if "FP16" in self.options.flags or source.dtype == DataType.HALF else "Float"

    def plan(self, layers):
        network, graph = self.network, self.network._graph
        tail = [
            [
                each._operator,
                each._attributes,
                [t._key for t in each._inputs],
                each._outputs[0]._key,
            ]
            for each in network._tail
        ]
        graph.expose(tensor._key for tensor in network._outputs if tensor._key in graph.dtypes)
        plugins = [step[0] for step in tail if step[0] != "Concat"]
        plugins += sorted(network._node_plugins)
        if "InstanceNormalization" in graph.operators and not within("10"):
            plugins.append(_plugins.INSTANCE_NORM)
        detailed = str(self.setting("profiling_verbosity")) == "ProfilingVerbosity.DETAILED"
        description = {
            "made_on": identity(),
            "tensors": [
                [
                    tensor.name,
                    tensor._key,
                    tensor in network._inputs,
                    tensor.dtype.name,
                    tensor.shape,
                ]
                for tensor in network._inputs + network._outputs
            ],
            "max_batch": self.max_batch,
            "profile": self.profile,
            "tail": tail,
            "plugins": plugins,
            "uses_dla": self.on_dla,
            "layers": layers if detailed else [layer["Name"] for layer in layers],
        }
        return pack(description, graph.model.SerializeToString())
