"""The CUDA driver's C API: memory, streams, events and graphs.

Each object frees what it holds when its last reference goes. Calls need `with gpu:` around them.
"""

import ctypes
import weakref
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import lru_cache
from typing import Any, Callable, Dict, List, Optional

from orchestrate_runtime.arrays import Array, np
from orchestrate_runtime.errors import EngineError

_HANDLE = POINTER(c_void_p)
# The symbols without _v2 are older forms, which cuda.h hides behind macros.
_SIGNATURES: Dict[str, List[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [_HANDLE, c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [_HANDLE],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemHostAlloc": [_HANDLE, c_size_t, c_uint],
    "cuMemFreeHost": [c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_size_t, c_void_p],
    "cuMemcpyDtoDAsync_v2": [c_uint64, c_uint64, c_size_t, c_void_p],
    "cuStreamCreate": [_HANDLE, c_uint],
    "cuStreamDestroy_v2": [c_void_p],
    "cuStreamSynchronize": [c_void_p],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
    "cuEventCreate": [_HANDLE, c_uint],
    "cuEventDestroy_v2": [c_void_p],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventSynchronize": [c_void_p],
    "cuEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
    # From CUDA 10.1.
    "cuStreamBeginCapture_v2": [c_void_p, c_int],
    "cuStreamEndCapture": [c_void_p, _HANDLE],
    "cuGraphInstantiate": [_HANDLE, c_void_p, c_void_p, c_void_p, c_size_t],
    "cuGraphLaunch": [c_void_p, c_void_p],
    "cuGraphDestroy": [c_void_p],
    "cuGraphExecDestroy": [c_void_p],
    # From CUDA 11.4.
    "cuGraphInstantiateWithFlags": [_HANDLE, c_void_p, c_uint64],
}
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_EVENT_DISABLE_TIMING = 2
_CAPTURE_THREAD_LOCAL = 1
_NON_BLOCKING = 1


class Gpu:
    """The first visible GPU's primary context, which TensorRT also uses.

    It is current only inside `with gpu:`, so any thread may use it, and so that an application
    keeps a context of its own, as pycuda makes one.
    """

    def __init__(self) -> None:
        try:
            self._driver = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise EngineError(f"The NVIDIA driver cannot be loaded: {error}") from None
        for name in filter(self.has, _SIGNATURES):
            getattr(self._driver, name).argtypes = _SIGNATURES[name]
        self.call("cuInit", 0)
        device = self.get(c_int, "cuDeviceGet", 0)
        self._context = self.get(c_void_p, "cuDevicePrimaryCtxRetain", device)
        self._popped = byref(c_void_p())
        self.compute_capability = (
            self.get(c_int, "cuDeviceGetAttribute", _CAPABILITY_MAJOR, device),
            self.get(c_int, "cuDeviceGetAttribute", _CAPABILITY_MINOR, device),
        )

    def __enter__(self) -> "Gpu":
        self.call("cuCtxPushCurrent_v2", self._context)
        return self

    def __exit__(self, *exception: object) -> None:
        self._driver.cuCtxPopCurrent_v2(self._popped)

    def has(self, name: str) -> bool:
        return hasattr(self._driver, name)

    def call(self, name: str, *arguments: Any) -> None:
        status = getattr(self._driver, name)(*arguments)
        if status:
            text = c_char_p()
            self._driver.cuGetErrorString(status, byref(text))
            reason = (text.value or b"unknown error").decode()
            raise EngineError(f"{name} failed: {reason} (CUDA error {status})")

    def get(self, kind: Any, name: str, *arguments: Any) -> Any:
        """Call a function that returns its result through its first argument."""
        result = kind()
        self.call(name, byref(result), *arguments)
        return result.value

    def free_with(self, owner: object, name: str, handle: int) -> Callable[[], object]:
        """Call `name` on the handle when `owner` goes, or when the result is called."""
        finalizer = weakref.finalize(owner, self._free, name, handle)
        finalizer.atexit = False
        return finalizer

    def pinned_bytes(self, size: int) -> Array:
        """Page-locked memory, which lasts as long as any view of it."""
        address = self.get(c_void_p, "cuMemHostAlloc", max(size, 1), 0)
        memory = memoryview((ctypes.c_char * max(size, 1)).from_address(address))
        self.free_with(memory.obj, "cuMemFreeHost", address)
        return np.frombuffer(memory, np.uint8)

    def _free(self, name: str, handle: int) -> None:
        # After a fault in a kernel every call fails, and that fault has been raised already.
        if not self._driver.cuCtxPushCurrent_v2(self._context):
            getattr(self._driver, name)(handle)
            self.__exit__()


@lru_cache(maxsize=None)
def open_gpu() -> Gpu:
    return Gpu()


class Buffer:
    """Device memory that grows as needed."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._free: Callable[[], object] = lambda: None
        self.address = self.size = 0

    def reserve(self, size: int) -> int:
        size = max(size, 1)  # TensorRT wants an address even for an empty tensor.
        if size > self.size:
            self.release()
            self.address, self.size = self._gpu.get(c_uint64, "cuMemAlloc_v2", size), size
            self._free = self._gpu.free_with(self, "cuMemFree_v2", self.address)
        return self.address

    def release(self) -> None:
        self._free()
        self.address = self.size = 0


class CudaEvent:
    def __init__(self, gpu: Gpu, timed: bool = False) -> None:
        self._gpu = gpu
        self.handle = gpu.get(c_void_p, "cuEventCreate", 0 if timed else _EVENT_DISABLE_TIMING)
        gpu.free_with(self, "cuEventDestroy_v2", self.handle)

    def synchronize(self) -> None:
        self._gpu.call("cuEventSynchronize", self.handle)

    def milliseconds_since(self, start: "CudaEvent") -> float:
        self.synchronize()
        return float(self._gpu.get(c_float, "cuEventElapsedTime", start.handle, self.handle))


class CudaGraph:
    """Kernels that were recorded once, and that one call launches again."""

    def __init__(self, gpu: Gpu, recording: int) -> None:
        if gpu.has("cuGraphInstantiateWithFlags"):
            self.handle = gpu.get(c_void_p, "cuGraphInstantiateWithFlags", recording, 0)
        else:
            self.handle = gpu.get(c_void_p, "cuGraphInstantiate", recording, None, None, 0)
        gpu.free_with(self, "cuGraphExecDestroy", self.handle)


class CudaStream:
    """Work that the GPU does in order. Only `synchronize` waits for it."""

    def __init__(self, gpu: Gpu, blocking: bool = True) -> None:
        """A blocking stream keeps in step with the default stream, which a plugin may use."""
        self._gpu = gpu
        self.handle: int = gpu.get(c_void_p, "cuStreamCreate", 0 if blocking else _NON_BLOCKING)
        gpu.free_with(self, "cuStreamDestroy_v2", self.handle)

    def upload(self, device: int, host: int, size: int) -> None:
        self._gpu.call("cuMemcpyHtoDAsync_v2", device, host, size, self.handle)

    def download(self, host: int, device: int, size: int) -> None:
        self._gpu.call("cuMemcpyDtoHAsync_v2", host, device, size, self.handle)

    def copy(self, destination: int, source: int, size: int) -> None:
        self._gpu.call("cuMemcpyDtoDAsync_v2", destination, source, size, self.handle)

    def record(self, event: CudaEvent) -> None:
        self._gpu.call("cuEventRecord", event.handle, self.handle)

    def wait_for(self, event: CudaEvent) -> None:
        self._gpu.call("cuStreamWaitEvent", self.handle, event.handle, 0)

    def launch(self, graph: CudaGraph) -> None:
        self._gpu.call("cuGraphLaunch", graph.handle, self.handle)

    def synchronize(self) -> None:
        self._gpu.call("cuStreamSynchronize", self.handle)

    def capture(self, enqueue: Callable[[int], bool]) -> Optional[CudaGraph]:
        """Record what `enqueue` would run. None if it cannot be, as when it waits for a result."""
        gpu, recording = self._gpu, c_void_p()
        if not gpu.has("cuStreamBeginCapture_v2"):
            return None
        try:
            gpu.call("cuStreamBeginCapture_v2", self.handle, _CAPTURE_THREAD_LOCAL)
            try:
                is_whole = enqueue(self.handle)
            finally:
                gpu.call("cuStreamEndCapture", self.handle, byref(recording))
            return CudaGraph(gpu, recording.value) if is_whole and recording.value else None
        except EngineError:
            return None
        finally:
            if recording:
                gpu.call("cuGraphDestroy", recording)
