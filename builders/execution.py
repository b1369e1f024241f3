"""TensorRT's three ways of running an engine, behind one interface."""

from abc import ABC, abstractmethod
from typing import Any, Dict, List, Optional

import numpy as np

from builders.cuda import Buffer, Gpu
from builders.errors import JobError
from builders.tensors import Binding, Shape, make_binding


def is_dynamic(shape: Shape) -> bool:
    return any(size < 0 for size in shape)


def indexed_bindings(engine: Any) -> List[Binding]:
    return [
        make_binding(
            engine.get_binding_name(index),
            engine.binding_is_input(index),
            engine.get_binding_dtype(index),
            engine.get_binding_shape(index),
        )
        for index in range(engine.num_bindings)
    ]


def named_bindings(trt: Any, engine: Any) -> List[Binding]:
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    return [
        make_binding(
            name,
            engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT,
            engine.get_tensor_dtype(name),
            engine.get_tensor_shape(name),
        )
        for name in names
    ]


class Execution(ABC):
    """An execution context, with a device buffer for each tensor. Shapes have a batch axis."""

    implicit_batch: Optional[int] = None

    def __init__(self, engine: Any, tensors: List[Binding], gpu: Gpu) -> None:
        self.tensors = tensors
        self.buffers = {tensor.name: Buffer(gpu) for tensor in tensors}
        self._stream = gpu.stream
        self._context = engine.create_execution_context()
        if self._context is None:
            raise JobError("TensorRT could not make an execution context for the engine.")

    def accept(self, tensor: Binding, shape: Shape) -> bool:
        """Set an input's shape, if the engine takes it."""
        if len(shape) != len(tensor.shape):
            return False
        if not is_dynamic(tensor.shape):
            return shape == tensor.shape
        return self._resize(tensor, shape)

    def bind(self) -> None:
        """Allocate the outputs. Call it once every input is in its buffer."""
        for tensor in self.tensors:
            if not tensor.is_input:
                self._bind_output(tensor)
        self._addresses = [self.buffers[tensor.name].address for tensor in self.tensors]

    def _bind_output(self, tensor: Binding) -> None:
        shape = self.output_shape(tensor)
        if is_dynamic(shape):
            raise JobError(f"TensorRT cannot tell the shape of the output {tensor.name}.")
        self.buffers[tensor.name].reserve(int(np.prod(shape)) * tensor.numpy_dtype().itemsize)

    @abstractmethod
    def _resize(self, tensor: Binding, shape: Shape) -> bool: ...

    @abstractmethod
    def output_shape(self, tensor: Binding) -> Shape: ...

    @abstractmethod
    def enqueue(self) -> bool: ...

    def close(self) -> None:
        self._context = None
        for buffer in self.buffers.values():
            buffer.release()


class IndexedExecution(Execution):
    """Bindings by position, with an explicit batch: TensorRT 7 and 8."""

    def __init__(self, engine: Any, gpu: Gpu) -> None:
        super().__init__(engine, indexed_bindings(engine), gpu)

    def _resize(self, tensor: Binding, shape: Shape) -> bool:
        return bool(self._context.set_binding_shape(self.tensors.index(tensor), shape))

    def output_shape(self, tensor: Binding) -> Shape:
        return tuple(self._context.get_binding_shape(self.tensors.index(tensor)))

    def enqueue(self) -> bool:
        return bool(self._context.execute_async_v2(self._addresses, self._stream))


class ImplicitBatchExecution(IndexedExecution):
    """Shapes with no batch axis: Caffe and UFF engines, and all from TensorRT 5 and 6."""

    def __init__(self, engine: Any, gpu: Gpu) -> None:
        super().__init__(engine, gpu)
        self.implicit_batch = self._max_batch = engine.max_batch_size
        self._batch = 1

    def accept(self, tensor: Binding, shape: Shape) -> bool:
        # The old parsers pad shapes with ones, so only the sizes can be compared.
        if not shape or np.prod(shape[1:]) != np.prod(tensor.shape):
            return False
        self._batch = shape[0]
        return bool(1 <= self._batch <= self._max_batch)

    def output_shape(self, tensor: Binding) -> Shape:
        return (self._batch, *tensor.shape)

    def enqueue(self) -> bool:
        return bool(self._context.execute_async(self._batch, self._addresses, self._stream))


class NamedExecution(Execution):
    """Tensors by name: TensorRT 8.5 and later."""

    def __init__(self, trt: Any, engine: Any, gpu: Gpu) -> None:
        super().__init__(engine, named_bindings(trt, engine), gpu)
        self._trt = trt
        self._allocators: Dict[str, Any] = {}

    def bind(self) -> None:
        super().bind()
        for tensor, address in zip(self.tensors, self._addresses):
            if tensor.name not in self._allocators:
                self._context.set_tensor_address(tensor.name, address)

    def _bind_output(self, tensor: Binding) -> None:
        if tensor.name in self._allocators:
            return
        if not is_dynamic(self.output_shape(tensor)):
            super()._bind_output(tensor)
            return
        # The shape depends on the data, as NonMaxSuppression's does.
        allocator = _output_allocator(self._trt, self.buffers[tensor.name])
        self._allocators[tensor.name] = allocator
        self._context.set_output_allocator(tensor.name, allocator)

    def _resize(self, tensor: Binding, shape: Shape) -> bool:
        return bool(self._context.set_input_shape(tensor.name, shape))

    def output_shape(self, tensor: Binding) -> Shape:
        if tensor.name in self._allocators:
            return tuple(self._allocators[tensor.name].shape)
        return tuple(self._context.get_tensor_shape(tensor.name))

    def enqueue(self) -> bool:
        return bool(self._context.execute_async_v3(self._stream))


def _output_allocator(trt: Any, buffer: Buffer) -> Any:
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.shape: Shape = ()

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            return buffer.reserve(size)

        # What TensorRT 10 and later call instead.
        def reallocate_output_async(
            self, name: str, memory: int, size: int, alignment: int, stream: int
        ) -> int:
            return buffer.reserve(size)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return Allocator()
