"""A loaded engine: tensors in, tensors out.

engine = Engine(tensorrt, logger, plan)
outputs = engine.infer({"input": images})
"""

from contextlib import suppress
from typing import Any, Dict, List, Mapping, Optional

from orchestrate_runtime.arrays import Shape, Tensors, np
from orchestrate_runtime.cuda import Buffer, CudaGraph, CudaStream, open_gpu
from orchestrate_runtime.errors import EngineError
from orchestrate_runtime.execution import Binding, is_dynamic, start_execution
from orchestrate_runtime.memory import Packing, Slot

# The layer at which an engine waits for a size that depends on the data, as an NMS's does.
_WAITING_LAYER = "DeviceToShapeHost"


class Engine:
    """`prepare` a slot, fill its inputs, `start` it and `finish` it. `infer` does all four."""

    def __init__(
        self,
        trt: Any,
        logger: Any,
        plan: bytes,
        dla_core: Optional[int] = None,
        cuda_graph: bool = True,
        has_plugin_libraries: bool = False,
    ) -> None:
        self.gpu = gpu = open_gpu()
        self._trt, self._plan_bytes = trt, len(plan)
        self._has_plugin_libraries = has_plugin_libraries
        product = "TensorRT-RTX" if trt.__name__.endswith("_rtx") else "TensorRT"
        self._title = f"{product} {trt.__version__}"
        with gpu:
            try:
                self._runtime = trt.Runtime(logger)
            except TypeError:  # The bindings raise this for a null pointer.
                raise EngineError(f"{self._title} could not start.") from None
            self.dla_core_selected = None if dla_core is None else self._select_core(dla_core)
            self._engine = self._runtime.deserialize_cuda_engine(plan)
            if self._engine is None:
                raise EngineError(f"{self._title} could not load the engine.")
            self.execution = start_execution(trt, self._engine)
            self.stream, self._upload_stream = CudaStream(gpu), CudaStream(gpu)
            # CUDA graphs are reported not to work with a DLA (NVIDIA/TensorRT #3524).
            self._may_capture = (
                cuda_graph and dla_core is None and _WAITING_LAYER not in (self.inspect() or "")
            )
        self.tensors, self.implicit_batch = self.execution.tensors, self.execution.implicit_batch
        self.slot = Slot(gpu)
        self._inputs = self._outputs = Packing(())
        self._device_inputs, self._device_outputs = Buffer(gpu), Buffer(gpu)
        self._sized_by_data: Dict[Binding, Buffer] = {}
        self._shapes: Optional[Mapping[str, Shape]] = None
        self._graph: Optional[CudaGraph] = None
        self._has_run = False

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the context before its engine, and the engine before its runtime."""
        if self._runtime is None:
            return
        with self.gpu:
            with suppress(EngineError):  # A kernel's fault must not keep the memory.
                self.stream.synchronize()
            for buffer in self._buffers():
                buffer.release()
            del self.slot, self.stream, self._upload_stream
            self._graph = None
            self.execution.context = None
            self._engine = None
            self._runtime = None

    @property
    def uses_cuda_graph(self) -> bool:
        return self._graph is not None

    @property
    def device_bytes(self) -> int:
        """The plan, the activations and the buffers. CUDA's own code comes on top."""
        newer = hasattr(self._engine, "device_memory_size_v2")
        scratch = self._engine.device_memory_size_v2 if newer else self._engine.device_memory_size
        return self._plan_bytes + int(scratch) + sum(buffer.size for buffer in self._buffers())

    def inspect(self) -> Optional[str]:
        """The engine's layers as JSON, from TensorRT 8.2."""
        if not hasattr(self._engine, "create_engine_inspector"):
            return None
        inspector = self._engine.create_engine_inspector()
        if inspector is None:
            return None
        return str(inspector.get_engine_information(self._trt.LayerInformationFormat.JSON))

    def infer(self, feed: Tensors) -> Tensors:
        self.load(self.slot, feed)
        self.start(self.slot)
        return {name: array.copy() for name, array in self.finish(self.slot).items()}

    def load(self, slot: Slot, feed: Tensors) -> None:
        """Prepare the slot for these inputs, and copy them into it."""
        shapes = {name: array.shape for name, array in feed.items()}
        for name, array in self.prepare(slot, shapes).items():
            if not np.can_cast(feed[name].dtype, array.dtype, "same_kind"):
                raise EngineError(
                    f"The engine takes {name} as {array.dtype}, not {feed[name].dtype}."
                )
            array[...] = feed[name]

    def prepare(self, slot: Slot, shapes: Mapping[str, Shape]) -> Tensors:
        """Set the inputs' shapes, and return the slot's arrays for their values."""
        if shapes != self._shapes:
            with self.gpu:
                self._reshape(shapes)
        slot.inputs.lay_out(self._inputs)
        slot.outputs.lay_out(self._outputs)
        return slot.inputs.tensors

    def start(self, slot: Slot, overlap: bool = False) -> None:
        """With `overlap`, the inputs are copied while the GPU is still busy with another slot."""
        stream, inputs, size = self.stream, self._device_inputs.address, self._inputs.size
        with self.gpu:
            if overlap:
                self._upload_stream.upload(slot.staging.reserve(size), slot.inputs.address, size)
                self._upload_stream.record(slot.uploaded)
                stream.wait_for(slot.uploaded)
                stream.copy(inputs, slot.staging.address, size)
            else:
                stream.upload(inputs, slot.inputs.address, size)
            self.launch()
            if self._outputs.size:
                outputs = self._device_outputs.address
                stream.download(slot.outputs.address, outputs, self._outputs.size)
            if self._sized_by_data:
                self._download_sized_by_data(slot)
            stream.record(slot.finished)

    def finish(self, slot: Slot) -> Tensors:
        """Wait for the outputs. They are the slot's own arrays, which its next run overwrites."""
        with self.gpu:
            slot.finished.synchronize()
        if not self._sized_by_data:
            return slot.outputs.tensors
        found = {**slot.outputs.tensors, **slot.sized_by_data.tensors}
        return {tensor.name: found[tensor.name] for tensor in self.tensors if not tensor.is_input}

    def launch(self) -> None:
        """Run on the inputs that the device has, as a CUDA graph if it can. Needs `with gpu:`."""
        # The first run with new shapes sets things up, which a graph must not repeat.
        if self._may_capture and self._has_run and not self._graph:
            self.stream.synchronize()
            # Recording on a blocking stream fails any work on the default stream. That would hit
            # the program's other threads, but it is how a plugin that uses that stream is noticed.
            recorder = CudaStream(self.gpu, blocking=self._has_plugin_libraries)
            self._graph = recorder.capture(self.execution.enqueue)
            self._may_capture = self._graph is not None
        if self._graph:
            self.stream.launch(self._graph)
        else:
            self.enqueue()
            self._has_run = True

    def enqueue(self) -> None:
        """As `launch`, but kernel by kernel."""
        if not self.execution.enqueue(self.stream.handle):
            raise EngineError("TensorRT could not run the engine.")

    def _select_core(self, core: int) -> bool:
        if not hasattr(self._runtime, "DLA_core"):  # Before TensorRT 8.
            return False
        cores = self._runtime.num_DLA_cores
        if core >= cores:
            raise EngineError(f"There is no DLA core {core}: {self._title} finds {cores} here.")
        self._runtime.DLA_core = core
        return True

    def _reshape(self, shapes: Mapping[str, Shape]) -> None:
        self.stream.synchronize()
        self._shapes, self._graph, self._has_run = None, None, False
        inputs = [self._resized(tensor, shapes) for tensor in self.tensors if tensor.is_input]
        outputs = []
        for tensor in self.tensors:
            if tensor.is_input or tensor in self._sized_by_data:
                continue
            shape = self.execution.output_shape(tensor)
            if is_dynamic(shape):
                self._sized_by_data[tensor], self._may_capture = Buffer(self.gpu), False
                self.execution.size_by_data(tensor, self._sized_by_data[tensor])
            else:
                outputs.append(tensor._replace(shape=shape))
        self._inputs, self._outputs = Packing(inputs), Packing(outputs)
        addresses = self._inputs.addresses(self._device_inputs)
        self.execution.bind({**addresses, **self._outputs.addresses(self._device_outputs)})
        self._shapes = dict(shapes)

    def _resized(self, tensor: Binding, shapes: Mapping[str, Shape]) -> Binding:
        if tensor.name not in shapes:
            raise EngineError(f"The engine's input {tensor.name} is not among {sorted(shapes)}.")
        if not self.execution.accept(tensor, shapes[tensor.name]):
            batch = f" in batches of up to {self.implicit_batch}" if self.implicit_batch else ""
            raise EngineError(
                f"The engine takes {tensor.name} as {list(tensor.shape)}{batch}, "
                f"and refuses {list(shapes[tensor.name])}."
            )
        return tensor._replace(shape=shapes[tensor.name])

    def _download_sized_by_data(self, slot: Slot) -> None:
        self.stream.synchronize()
        shape_of, block = self.execution.output_shape, slot.sized_by_data
        packing = Packing(tensor._replace(shape=shape_of(tensor)) for tensor in self._sized_by_data)
        block.lay_out(packing)
        for tensor, buffer in self._sized_by_data.items():
            start, end, _ = packing.places[tensor.name]
            if end > start:
                self.stream.download(block.address + start, buffer.address, end - start)

    def _buffers(self) -> List[Buffer]:
        return [self._device_inputs, self._device_outputs, *self._sized_by_data.values()]
