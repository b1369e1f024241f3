import hashlib
import json
import weakref
from collections import namedtuple

import numpy as np

from . import _memory, _plugins, _settings
from ._config import identity
from ._enums import DataType, LayerInformationFormat, TensorIOMode
from ._logger import Voice
from ._strict import Refusal, Strict, dla_cores, expect, only, within

__all__ = [
    "EngineInspector",
    "ICudaEngine",
    "IExecutionContext",
    "IOutputAllocator",
    "IProfiler",
    "Runtime",
]

MAGIC = b"ptrt"
ACTIVATION_BYTES = 3 << 20
Binding = namedtuple("Binding", "name key is_input dtype shape")


def pack(description, model):
    body = json.dumps(description).encode() + b"\n" + model
    return MAGIC + hashlib.sha256(body).digest() + body


def _unpack(plan):
    start = len(MAGIC) + hashlib.sha256().digest_size
    if plan[:start] != MAGIC + hashlib.sha256(plan[start:]).digest():
        raise Refusal("Serialization assertion failed. Magic tag does not match")
    description, _, model = plan[start:].partition(b"\n")
    return json.loads(description.decode()), model


class Runtime(Strict):
    DLA_core = only("8")(0)
    num_DLA_cores = only("8")(property(lambda self: dla_cores()))

    def __init__(self, logger):
        self._voice = Voice(logger)

    def deserialize_cuda_engine(self, serialized_engine):
        core = getattr(self, "DLA_core", 0)
        _settings.record("load", dla_core=core)
        try:
            _memory.need_context()
            engine = ICudaEngine(bytes(memoryview(serialized_engine)), self._voice)
            _check_loadable(engine._description, core)
        except Refusal as refusal:
            self._voice.error(refusal)
            return None
        return engine


def _check_loadable(description, core):
    (version, gpu), (our_version, our_gpu) = description["made_on"], identity()
    if version != our_version:
        raise Refusal(
            "The engine plan file is not compatible with this version of TensorRT, "
            f"expecting library version {our_version} got {version}, please rebuild."
        )
    if gpu != our_gpu:
        raise Refusal(
            "The engine plan file is generated on an incompatible device, "
            f"expecting compute {our_gpu} got compute {gpu}, please rebuild."
        )
    for name in set(description["plugins"]) - set(_plugins.registered()):
        raise Refusal(f"getPluginCreator could not find plugin {name} version 1")
    if description["uses_dla"] and core >= dla_cores():
        raise Refusal("Cannot deserialize serialized engine built with DLA: there is no such core.")
    if _settings.get("load_error"):
        raise Refusal(_settings.get("load_error"))


class ICudaEngine(Strict):
    num_bindings = only(before="10")(property(lambda self: len(self._bindings)))
    num_io_tensors = only("8.5")(property(lambda self: len(self._bindings)))
    max_batch_size = only(before="10")(property(lambda self: self._max_batch or 1))
    has_implicit_batch_dimension = only("7", "11")(property(lambda self: bool(self._max_batch)))
    device_memory_size = only(before="11")(property(lambda self: ACTIVATION_BYTES))
    device_memory_size_v2 = only("10.3")(property(lambda self: ACTIVATION_BYTES))

    def __init__(self, plan, voice):
        self._plan, self._voice = plan, voice
        self._description, self._model = _unpack(plan)
        self._max_batch = self._description["max_batch"]
        self._bindings = [
            Binding(*row[:-1], tuple(row[-1])) for row in self._description["tensors"]
        ]
        self._named = {binding.name: binding for binding in self._bindings}

    def serialize(self):
        return memoryview(self._plan)

    def create_execution_context(self):
        return IExecutionContext(self)

    @only("8.2")
    def create_engine_inspector(self):
        return EngineInspector(self)

    if not within("10"):

        def get_binding_name(self, index):
            return self._bindings[index].name

        def binding_is_input(self, index):
            return self._bindings[index].is_input

        def get_binding_dtype(self, index):
            return DataType[self._bindings[index].dtype]

        def get_binding_shape(self, index):
            return self._bindings[index].shape

    if within("8.5"):

        def get_tensor_name(self, index):
            return self._bindings[index].name

        def get_tensor_mode(self, name):
            return TensorIOMode.INPUT if self._named[name].is_input else TensorIOMode.OUTPUT

        def get_tensor_dtype(self, name):
            return DataType[self._named[name].dtype]

        def get_tensor_shape(self, name):
            return self._named[name].shape


@only("8.2")
class EngineInspector(Strict):
    def __init__(self, engine):
        self._engine = engine

    def get_engine_information(self, format):
        expect(format, LayerInformationFormat)
        tensors = "I/O Tensors" if within("11") else "Bindings"
        layers = self._engine._description["layers"]
        return json.dumps({"Layers": layers, tensors: list(self._engine._named)})


@only("8.5")
class IOutputAllocator:
    def __init__(self):
        self._constructed = True


class IProfiler:
    def __init__(self):
        self._constructed = True


class IExecutionContext(Strict):
    profiler = None

    def __init__(self, engine):
        self._engine, self._graph = engine, None
        self._shapes = {each.name: each.shape for each in engine._bindings if each.is_input}
        self._addresses, self._allocators = {}, {}
        self._last = (None, None)

    @only(before="10")
    def execute_async(self, batch_size, bindings, stream_handle):
        return self._execute(dict(zip(self._engine._named, bindings)), stream_handle, batch_size)

    @only(before="10")
    def execute(self, batch_size, bindings):
        return self._execute(dict(zip(self._engine._named, bindings)), None, batch_size)

    @only("6")
    def execute_v2(self, bindings):
        return self._execute(dict(zip(self._engine._named, bindings)), None)

    @only("6", "10")
    def execute_async_v2(self, bindings, stream_handle):
        return self._execute(dict(zip(self._engine._named, bindings)), stream_handle)

    @only("6", "10")
    def set_binding_shape(self, binding, shape):
        return self._resize(self._engine._bindings[binding], shape)

    @only("6", "10")
    def get_binding_shape(self, binding):
        return self._shape(self._engine._bindings[binding])

    if within("8.5"):

        def execute_async_v3(self, stream_handle):
            return self._execute(self._addresses, stream_handle)

        def set_input_shape(self, name, shape):
            return self._resize(self._engine._named[name], shape)

        def get_tensor_shape(self, name):
            return self._shape(self._engine._named[name])

        def set_tensor_address(self, name, memory):
            self._addresses[name] = expect(memory, int)
            return True

        def set_output_allocator(self, name, output_allocator):
            self._allocators[name] = expect(output_allocator, IOutputAllocator)
            return True

    def _resize(self, binding, shape):
        low, _, high = self._engine._description["profile"].get(binding.name, [binding.shape] * 3)
        if not all(least <= size <= most for least, size, most in zip(low, shape, high)):
            self._engine._voice.error(f"{list(shape)} is outside the profile, {low} to {high}.")
            return False
        self._shapes[binding.name] = tuple(shape)
        return True

    def _shape(self, binding):
        if binding.is_input:
            return self._shapes[binding.name]
        unknown = any(-1 in shape for shape in self._shapes.values())
        if -1 not in binding.shape or unknown or self._open().sized_by_data(binding.key):
            return binding.shape
        feed = {self._engine._named[name].key: np.zeros(s) for name, s in self._shapes.items()}
        return self._compute(feed)[binding.key].shape

    def _execute(self, addresses, stream, batch=None):
        try:
            self._enqueue(dict(addresses), stream, batch)
        except Refusal as refusal:
            self._engine._voice.error(refusal)
            return False
        return True

    def _enqueue(self, addresses, stream, batch):
        """With no stream, it runs at once."""
        engine = self._engine
        _memory.need_context()
        if (batch is None) != (engine._max_batch is None) or (batch and batch > engine._max_batch):
            raise Refusal("Parameter check failed: this call does not suit the engine's batch.")
        if any(-1 in shape for shape in self._shapes.values()):
            raise Refusal("Parameter check failed: allInputDimensionsSpecified()")
        if _settings.get("run_error"):
            raise Refusal(_settings.get("run_error"))
        leading = (batch,) if batch else ()
        shapes = {name: leading + shape for name, shape in self._shapes.items()}
        # A graph keeps the kernel, but neither the context nor its memory.
        context = weakref.proxy(self)
        # These wait for the GPU, which is also what a capture cannot record.
        waits = self._allocators or self._open().operators & {"NonMaxSuppression", "NonZero"}
        if stream is not None and not waits and not self.profiler:
            _memory.launch(stream, lambda: context._run(addresses, shapes))
            return
        if stream is not None:
            _memory.synchronize(stream)
        self._run(addresses, shapes)
        if self.profiler and (stream is None or within("8")):
            for number, layer in enumerate(engine._description["layers"], 1):
                name = layer["Name"] if isinstance(layer, dict) else layer
                expect(self.profiler, IProfiler).report_layer_time(name, number / 1000)

    def _run(self, addresses, shapes):
        engine = self._engine
        results = self._compute(
            {
                each.key: _memory.read(addresses[each.name], shapes[each.name], each.dtype)
                for each in engine._bindings
                if each.is_input
            }
        )
        error = _settings.get("wrong_outputs") or 0
        for binding in engine._bindings:
            if binding.is_input:
                continue
            array = results[binding.key].astype(_memory.numpy_type(binding.dtype))
            if array.dtype.kind == "f":
                array += error
            address, allocator = addresses.get(binding.name, 0), self._allocators.get(binding.name)
            if allocator:
                address = allocator.reallocate_output(binding.name, address, array.nbytes, 256)
                allocator.notify_shape(binding.name, array.shape)
            elif address % 256:
                raise Refusal("Parameter check failed: an address is not aligned to 256 bytes.")
            _memory.write(address, array)

    def _open(self):
        if self._graph is None:
            import onnx

            from ._graph import Graph

            self._graph = Graph(onnx.ModelProto.FromString(self._engine._model))
        return self._graph

    def _compute(self, feed):
        # Timing repeats one input hundreds of times.
        key = [(array.shape, array.tobytes()) for array in feed.values()]
        if key != self._last[0]:
            implicit = bool(self._engine._max_batch)
            results = self._open().run_items(feed) if implicit else self._open().run(feed)
            for operator, attributes, inputs, output in self._engine._description["tail"]:
                arrays = [results[name] for name in inputs]
                if operator == "Concat":
                    results[output] = np.concatenate(arrays, attributes["axis"] + implicit)
                else:
                    results[output] = _plugins.decode_yolo(arrays[0], attributes)
            self._last = (key, results)
        return self._last[1]
