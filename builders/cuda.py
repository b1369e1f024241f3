"""Device memory and timing, through pycuda where it is installed, else the CUDA driver's C API."""

import atexit
import ctypes
from abc import ABC, abstractmethod
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, Callable, Dict, List, Tuple

import numpy as np

from builders.errors import JobError

# The symbols without _v2 take 32-bit addresses and sizes; cuda.h hides them behind macros.
_SIGNATURES: Dict[str, List[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemcpyHtoD_v2": [c_uint64, c_void_p, c_size_t],
    "cuMemcpyDtoH_v2": [c_void_p, c_uint64, c_size_t],
    "cuStreamCreate": [POINTER(c_void_p), c_uint],
    "cuStreamSynchronize": [c_void_p],
    "cuEventCreate": [POINTER(c_void_p), c_uint],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventSynchronize": [c_void_p],
    "cuEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
}
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class Gpu(ABC):
    """One device, with one stream. Addresses and the stream are plain integers."""

    stream: int
    compute_capability: Tuple[int, int]

    @abstractmethod
    def allocate(self, size: int) -> int: ...

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, array: np.ndarray) -> None:
        """Copy a contiguous array to the device."""

    @abstractmethod
    def download(self, array: np.ndarray, address: int) -> None:
        """Fill a contiguous array from the device."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the work on the stream."""

    @abstractmethod
    def time(self, enqueue: Callable[[], None]) -> float:
        """The milliseconds that the GPU spends on what `enqueue` puts on the stream."""


class Buffer:
    """Device memory that grows as needed."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._size = 0
        self.address = 0

    def reserve(self, size: int) -> int:
        size = max(size, 1)  # TensorRT wants an address even for an empty tensor.
        if size > self._size:
            self.release()
            self.address, self._size = self._gpu.allocate(size), size
        return self.address

    def write(self, array: np.ndarray) -> int:
        self.reserve(array.nbytes)
        if array.size:
            self._gpu.upload(self.address, np.ascontiguousarray(array))
        return self.address

    def read(self, shape: Tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        array = np.empty(shape, dtype)
        if array.size:
            self._gpu.download(array.reshape(-1), self.address)
        return array

    def release(self) -> None:
        if self.address:
            self._gpu.free(self.address)
        self.address = self._size = 0


class CtypesGpu(Gpu):
    def __init__(self) -> None:
        try:
            self._driver = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise JobError(f"The NVIDIA driver cannot be loaded: {error}") from None
        for name, arguments in _SIGNATURES.items():
            getattr(self._driver, name).argtypes = arguments
        self._call("cuInit", 0)
        device = self._get(c_int, "cuDeviceGet", 0)
        self._call("cuCtxSetCurrent", self._get(c_void_p, "cuDevicePrimaryCtxRetain", device))
        # With no flags, the stream waits for the copies, which use the default stream.
        self.stream = self._get(c_void_p, "cuStreamCreate", 0)
        self._start = self._get(c_void_p, "cuEventCreate", 0)
        self._end = self._get(c_void_p, "cuEventCreate", 0)
        self.compute_capability = (
            self._get(c_int, "cuDeviceGetAttribute", _CAPABILITY_MAJOR, device),
            self._get(c_int, "cuDeviceGetAttribute", _CAPABILITY_MINOR, device),
        )

    def allocate(self, size: int) -> int:
        return int(self._get(c_uint64, "cuMemAlloc_v2", size))

    def free(self, address: int) -> None:
        self._call("cuMemFree_v2", address)

    def upload(self, address: int, array: np.ndarray) -> None:
        self._call("cuMemcpyHtoD_v2", address, array.ctypes.data, array.nbytes)

    def download(self, array: np.ndarray, address: int) -> None:
        self._call("cuMemcpyDtoH_v2", array.ctypes.data, address, array.nbytes)

    def synchronize(self) -> None:
        self._call("cuStreamSynchronize", self.stream)

    def time(self, enqueue: Callable[[], None]) -> float:
        self._call("cuEventRecord", self._start, self.stream)
        enqueue()
        self._call("cuEventRecord", self._end, self.stream)
        self._call("cuEventSynchronize", self._end)
        return float(self._get(c_float, "cuEventElapsedTime", self._start, self._end))

    def _get(self, kind: Any, name: str, *arguments: Any) -> Any:
        """Call a function that returns its result through its first argument."""
        result = kind()
        self._call(name, byref(result), *arguments)
        return result.value

    def _call(self, name: str, *arguments: Any) -> None:
        status = getattr(self._driver, name)(*arguments)
        if status:
            text = c_char_p()
            self._driver.cuGetErrorString(status, byref(text))
            reason = (text.value or b"unknown error").decode()
            raise JobError(f"{name} failed: {reason} (CUDA error {status})")


class PycudaGpu(Gpu):
    def __init__(self, driver: Any) -> None:
        self._driver = driver
        try:
            driver.init()
            device = driver.Device(0)
            self._context = device.retain_primary_context()
        except driver.Error as error:
            raise JobError(f"The GPU cannot be opened: {error}") from None
        self._context.push()
        atexit.register(self._context.pop)  # pycuda aborts if a context is left on its stack.
        self._stream = driver.Stream()
        self._start, self._end = driver.Event(), driver.Event()
        self._allocations: Dict[int, Any] = {}
        self.stream = self._stream.handle
        self.compute_capability = device.compute_capability()

    def allocate(self, size: int) -> int:
        allocation = self._driver.mem_alloc(size)
        self._allocations[int(allocation)] = allocation
        return int(allocation)

    def free(self, address: int) -> None:
        self._allocations.pop(address).free()

    def upload(self, address: int, array: np.ndarray) -> None:
        self._driver.memcpy_htod(self._allocations[address], array)

    def download(self, array: np.ndarray, address: int) -> None:
        self._driver.memcpy_dtoh(array, self._allocations[address])

    def synchronize(self) -> None:
        self._stream.synchronize()

    def time(self, enqueue: Callable[[], None]) -> float:
        self._start.record(self._stream)
        enqueue()
        self._end.record(self._stream)
        self._end.synchronize()
        return float(self._start.time_till(self._end))


def open_gpu() -> Gpu:
    """Activate the first visible GPU's primary context, which TensorRT also uses."""
    try:
        from pycuda import driver
    except ImportError:
        return CtypesGpu()
    if not hasattr(driver.Device, "retain_primary_context"):
        return CtypesGpu()
    return PycudaGpu(driver)
