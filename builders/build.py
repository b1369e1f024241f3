"""Parse a job's `source`, and build `out/engine` from it."""

from pathlib import Path
from typing import Any, Dict, List, Optional

from builders import plugins
from builders.adapters import Adapter
from builders.calibration import CalibrationSession
from builders.errors import JobError
from builders.precision import pin_precisions
from builders.report import OUT, Report, progress_monitor, write_atomically
from builders.tensors import describe, load_tensors
from builders.timing import TimingCache
from orchestrate_runtime.cuda import Gpu
from orchestrate_runtime.execution import Binding, is_dynamic, make_binding

ENGINE = OUT / "engine"
# Of one DLA core on Orin. An engine of several subgraphs can use twice its pool, so half of this is
# the most that it may have, and is TensorRT's default.
DLA_SRAM_BYTES = 1 << 20


def build_engine(
    adapter: Adapter, spec: Dict[str, Any], gpu: Optional[Gpu], report: Report
) -> None:
    with report.stage("parsing"):
        build = _Build(adapter, spec, gpu, report)
        build.parse()
    with report.stage("configuring"):
        build.configure()
    with report.stage("building"):
        build.run()
        build.close()


class _Build:
    def __init__(
        self, adapter: Adapter, spec: Dict[str, Any], gpu: Optional[Gpu], report: Report
    ) -> None:
        self._adapter, self._spec, self._gpu, self._report = adapter, spec, gpu, report
        self._implicit_batch = adapter.has_implicit_batch(spec["source"]["format"])
        self._builder = adapter.create_builder()
        self._network = adapter.create_network(self._builder, self._implicit_batch)
        self._config = adapter.create_config(self._builder)
        self._calibration: Optional[CalibrationSession] = None
        self._timing_cache: Optional[TimingCache] = None
        self._tail: List[Any] = []
        self._keep_alive: List[Any] = []
        """Objects that TensorRT points to during the build, but does not own."""

    def parse(self) -> None:
        source = self._spec["source"]
        parse = {"onnx": _parse_onnx, "caffe": _parse_caffe, "uff": _parse_uff}[source["format"]]
        # The parser owns the weights, so it must outlive the build.
        self._keep_alive.append(parse(self._adapter, self._network, source))
        if source.get("tail"):
            tail = source["tail"]
            self._tail = plugins.append_tail(self._adapter, self._network, tail, self._keep_alive)
        self._report.result["tensors"] = [describe(tensor) for tensor in self._tensors()]
        if self._implicit_batch:
            self._report.result["implicit_batch"] = self._builder.max_batch_size = self._max_batch()

    def configure(self) -> None:
        adapter, config, spec = self._adapter, self._config, self._spec
        self._report.result["compute_capabilities"] = adapter.choose_gpus(config, bool(self._gpu))
        adapter.set_workspace(config, spec.get("workspace_mib"))
        adapter.keep_layer_details(config)
        if spec.get("optimization_level") is not None:
            adapter.set_optimization_level(config, spec["optimization_level"])
        if spec.get("tactic_sources") is not None:
            adapter.set_tactic_sources(config, spec["tactic_sources"])
        if spec.get("profile"):
            config.add_optimization_profile(self._profile("min", "opt", "max"))
        if spec.get("dla"):
            adapter.use_dla(self._builder, config, spec["dla"])
        if spec.get("has_qdq") and not adapter.strongly_typed:
            adapter.set_flag(config, "INT8")  # With no calibrator, as the graph has the scales.
        if spec["precision"] != "fp32" and not adapter.strongly_typed:
            self._lower_precision()
        if adapter.has_timing_cache:
            self._timing_cache = TimingCache(config, spec, adapter.log)
            self._report.result["timing_caches"] = self._timing_cache.read
        if adapter.has_progress_monitor:
            config.progress_monitor = monitor = progress_monitor(adapter.trt, self._report.progress)
            self._keep_alive.append(monitor)

    def run(self) -> None:
        wants_sram = (self._spec.get("dla") or {}).get("whole_sram")
        if wants_sram and self._adapter.set_dla_sram(self._config, DLA_SRAM_BYTES):
            plan = self._build_with_whole_sram()
        else:
            plan = self._build()
        if self._timing_cache:
            self._timing_cache.save()
        if self._calibration:
            self._calibration.finish()
        if plan is None:
            raise JobError(f"{self._adapter.title} could not build the engine.")
        write_atomically(ENGINE, plan)

    def close(self) -> None:
        """Free memory before the engine is loaded. The builder goes last: it made the rest."""
        self._tail.clear()
        self._config = self._network = self._timing_cache = None
        self._keep_alive.clear()
        self._builder = None

    def _build(self) -> Any:
        return self._adapter.build(self._builder, self._network, self._config)

    def _build_with_whole_sram(self) -> Any:
        """Build again with the default pool, unless this gives an engine of one subgraph."""
        plan, log = self._build(), self._adapter.log
        if self._calibration and self._calibration.cache is None:
            return plan  # Calibration failed, which no pool mends, and its images are used up.
        subgraphs = log.count_dla_subgraphs()
        if plan is not None and subgraphs == 1:
            self._report.result["dla_whole_sram"] = True
            return plan
        problem = "could not build it" if plan is None else f"reported {subgraphs} subgraphs"
        log.warn(
            f"The engine has half of the DLA's SRAM. With all of it, {self._adapter.title} "
            f"{problem}. {' '.join(log.take_errors())}".strip()
        )
        del plan  # A board has little memory.
        log.dla_lines.clear()
        self._adapter.set_dla_sram(self._config, DLA_SRAM_BYTES // 2)
        return self._build()

    def _tensors(self) -> List[Binding]:
        network = self._network
        inputs = [network.get_input(index) for index in range(network.num_inputs)]
        outputs = [network.get_output(index) for index in range(network.num_outputs)]
        return [
            make_binding(tensor.name, is_input, tensor.dtype, tensor.shape)
            for is_input, tensors in ((True, inputs), (False, outputs))
            for tensor in tensors
        ]

    def _max_batch(self) -> int:
        if self._spec["source"].get("max_batch"):
            return int(self._spec["source"]["max_batch"])
        # The parser has dropped an ONNX model's batch axis, but a feed still has it.
        feeds = self._spec.get("feeds")
        return max(map(len, load_tensors(feeds[0]).values())) if feeds else 1

    def _profile(self, *bounds: str) -> Any:
        if self._implicit_batch:
            raise self._adapter.lacks("shape ranges for this model")
        profile = self._builder.create_optimization_profile()
        for name, shapes in self._spec["profile"].items():
            profile.set_shape(name, *(tuple(shapes[bound]) for bound in bounds))
        return profile

    def _lower_precision(self) -> None:
        adapter, config, dla = self._adapter, self._config, self._spec.get("dla")
        adapter.set_flag(config, "FP16")
        if self._spec["precision"] == "int8":
            adapter.set_flag(config, "INT8")
            if self._spec.get("calibration"):
                self._calibrate()
        pins = pin_precisions(adapter, self._network, self._spec)
        if pins:
            adapter.respect_precisions(config)
        if dla and not dla.get("strict"):
            # A DLA has no FP32, and would round these layers to FP16.
            for layer in [pin.layer for pin in pins if pin.precision == "fp32"] + self._tail:
                config.set_device_type(layer, adapter.trt.DeviceType.GPU)

    def _calibrate(self) -> None:
        if not self._gpu:
            raise JobError("INT8 calibration needs a GPU.")
        profile = self._spec.get("profile") or {}
        inputs = []
        for tensor in self._tensors():
            if tensor.is_input:
                shape = (1, *tensor.shape) if self._implicit_batch else tensor.shape
                if is_dynamic(shape) and tensor.name in profile:
                    shape = tuple(profile[tensor.name]["opt"])
                inputs.append(tensor._replace(shape=shape))
        self._calibration = CalibrationSession(
            self._adapter, self._spec["calibration"], inputs, self._gpu, self._report
        )
        self._config.int8_calibrator = self._calibration.calibrator
        if profile:
            self._adapter.set_calibration_profile(self._config, self._profile("opt", "opt", "opt"))


def _parse_onnx(adapter: Adapter, network: Any, source: Dict[str, Any]) -> Any:
    parser = adapter.trt.OnnxParser(network, adapter.logger)
    if not adapter.parse_onnx(parser, Path(source["file"])):
        errors = [parser.get_error(index) for index in range(parser.num_errors)]
        lines = [f"Node {error.node()} ({error.func()}): {error.desc()}" for error in errors]
        raise JobError("\n".join([f"{adapter.title} could not read the ONNX model.", *lines]))
    return parser


def _parse_caffe(adapter: Adapter, network: Any, source: Dict[str, Any]) -> Any:
    parser = adapter.trt.CaffeParser()
    # FP32 weights at any precision: the builder converts them, and calibration needs them.
    blobs = parser.parse(source["prototxt"], source["caffemodel"], network, adapter.trt.float32)
    if blobs is None:
        raise JobError(f"{adapter.title} could not read the Caffe model.")
    for name in source["outputs"]:
        tensor = blobs.find(name)
        if tensor is None:
            raise JobError(f"The Caffe model has no blob called {name}.")
        network.mark_output(tensor)
    return parser


def _parse_uff(adapter: Adapter, network: Any, source: Dict[str, Any]) -> Any:
    parser = adapter.trt.UffParser()
    for name, shape in source["inputs"].items():
        parser.register_input(name, tuple(shape))
    for name in source["outputs"]:
        parser.register_output(name)
    if not parser.parse(source["file"], network):
        raise JobError(f"{adapter.title} could not read the UFF model.")
    return parser
