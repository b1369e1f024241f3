"""TensorRT's three ways of running an engine, behind one interface."""

from abc import ABC, abstractmethod
from typing import Any, Dict, List, NamedTuple, Optional

from orchestrate_runtime.arrays import Shape, np
from orchestrate_runtime.cuda import Buffer
from orchestrate_runtime.errors import EngineError

# `trt.nptype` is no use: up to 8.5 it needs `np.bool`, which numpy 1.24 dropped.
_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}


class Binding(NamedTuple):
    name: str
    is_input: bool
    dtype: str
    shape: Shape

    def numpy_dtype(self) -> "np.dtype[Any]":
        try:
            return np.dtype(self.dtype)
        except TypeError:
            raise EngineError(f"{self.name} is {self.dtype}, which numpy cannot hold.") from None


def make_binding(name: str, is_input: bool, dtype: Any, dims: Any) -> Binding:
    """Convert from TensorRT's own DataType and Dims."""
    kind = str(dtype).rpartition(".")[2]  # The oldest bindings' enums have no `name`.
    return Binding(name, is_input, _DTYPES.get(kind, kind.lower()), tuple(dims))


def is_dynamic(shape: Shape) -> bool:
    return any(size < 0 for size in shape)


class Execution(ABC):
    """An execution context. Shapes have a batch axis."""

    implicit_batch: Optional[int] = None

    def __init__(self, engine: Any, tensors: List[Binding]) -> None:
        self.tensors = tensors
        self.context = engine.create_execution_context()
        if self.context is None:
            raise EngineError("TensorRT could not make an execution context for the engine.")

    def accept(self, tensor: Binding, shape: Shape) -> bool:
        """Set an input's shape, if the engine takes it."""
        if len(shape) != len(tensor.shape):
            return False
        if not is_dynamic(tensor.shape):
            return shape == tensor.shape
        return self._resize(tensor, shape)

    def size_by_data(self, tensor: Binding, buffer: Buffer) -> None:
        """Have each run put an output into `buffer`, and tell `output_shape` its shape."""
        raise EngineError(f"TensorRT cannot tell the shape of the output {tensor.name}.")

    def run_profiled(self, stream: int) -> bool:
        """Run in a way that reports to the context's profiler."""
        return self.enqueue(stream)

    @abstractmethod
    def _resize(self, tensor: Binding, shape: Shape) -> bool: ...

    @abstractmethod
    def output_shape(self, tensor: Binding) -> Shape: ...

    @abstractmethod
    def bind(self, addresses: Dict[str, int]) -> None: ...

    @abstractmethod
    def enqueue(self, stream: int) -> bool: ...


class IndexedExecution(Execution):
    """Bindings by position, with an explicit batch: TensorRT 7 and 8."""

    def _resize(self, tensor: Binding, shape: Shape) -> bool:
        return bool(self.context.set_binding_shape(self.tensors.index(tensor), shape))

    def output_shape(self, tensor: Binding) -> Shape:
        return tuple(self.context.get_binding_shape(self.tensors.index(tensor)))

    def bind(self, addresses: Dict[str, int]) -> None:
        self._addresses = [addresses[tensor.name] for tensor in self.tensors]

    def enqueue(self, stream: int) -> bool:
        return bool(self.context.execute_async_v2(self._addresses, stream))

    def run_profiled(self, stream: int) -> bool:
        """Before TensorRT 8, only the synchronous calls report."""
        return bool(self.context.execute_v2(self._addresses))


class ImplicitBatchExecution(IndexedExecution):
    """Shapes with no batch axis: Caffe and UFF engines, and all from TensorRT 5 and 6."""

    def __init__(self, engine: Any, tensors: List[Binding]) -> None:
        super().__init__(engine, tensors)
        self.implicit_batch = self._max_batch = engine.max_batch_size
        self._batch = 1

    def accept(self, tensor: Binding, shape: Shape) -> bool:
        # The old parsers pad shapes with ones, so only the other lengths can be compared.
        if not shape or [n for n in shape[1:] if n != 1] != [n for n in tensor.shape if n != 1]:
            return False
        self._batch = shape[0]
        return bool(1 <= self._batch <= self._max_batch)

    def output_shape(self, tensor: Binding) -> Shape:
        return (self._batch, *tensor.shape)

    def enqueue(self, stream: int) -> bool:
        return bool(self.context.execute_async(self._batch, self._addresses, stream))

    def run_profiled(self, stream: int) -> bool:
        return bool(self.context.execute(self._batch, self._addresses))


class NamedExecution(Execution):
    """Tensors by name: TensorRT 8.5 and later."""

    def __init__(self, trt: Any, engine: Any) -> None:
        tensors = [
            make_binding(
                name,
                engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT,
                engine.get_tensor_dtype(name),
                engine.get_tensor_shape(name),
            )
            for name in map(engine.get_tensor_name, range(engine.num_io_tensors))
        ]
        super().__init__(engine, tensors)
        self._trt = trt
        self._allocators: Dict[str, Any] = {}

    def size_by_data(self, tensor: Binding, buffer: Buffer) -> None:
        allocator = self._allocators[tensor.name] = _output_allocator(self._trt, buffer)
        self.context.set_output_allocator(tensor.name, allocator)

    def _resize(self, tensor: Binding, shape: Shape) -> bool:
        return bool(self.context.set_input_shape(tensor.name, shape))

    def output_shape(self, tensor: Binding) -> Shape:
        if tensor.name in self._allocators:
            return tuple(self._allocators[tensor.name].shape)
        return tuple(self.context.get_tensor_shape(tensor.name))

    def bind(self, addresses: Dict[str, int]) -> None:
        for name, address in addresses.items():
            self.context.set_tensor_address(name, address)

    def enqueue(self, stream: int) -> bool:
        return bool(self.context.execute_async_v3(stream))


def start_execution(trt: Any, engine: Any) -> Execution:
    if not hasattr(engine, "num_bindings"):
        return NamedExecution(trt, engine)
    tensors = [
        make_binding(
            engine.get_binding_name(index),
            engine.binding_is_input(index),
            engine.get_binding_dtype(index),
            engine.get_binding_shape(index),
        )
        for index in range(engine.num_bindings)
    ]
    if getattr(engine, "has_implicit_batch_dimension", True):
        return ImplicitBatchExecution(engine, tensors)
    # Only the newer calls can size an output by its data. Otherwise run the engine the way that
    # other programs of this generation do, since verification stands for them too.
    if hasattr(engine, "num_io_tensors") and any(is_dynamic(tensor.shape) for tensor in tensors):
        return NamedExecution(trt, engine)
    return IndexedExecution(engine, tensors)


def _output_allocator(trt: Any, buffer: Buffer) -> Any:
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.shape: Shape = ()
            self.buffer = buffer

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            return self.buffer.reserve(size)

        # What TensorRT 10 and later call instead.
        def reallocate_output_async(
            self, name: str, memory: int, size: int, alignment: int, stream: int
        ) -> int:
            return self.buffer.reserve(size)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return Allocator()
