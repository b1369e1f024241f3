"""Device memory and streams, through the double of the CUDA driver."""

import ctypes
import itertools

import numpy as np

from . import _settings
from ._strict import Refusal, expect

# As with the real pair, a later `CDLL("libcuda.so.1")` finds the one that is loaded.
driver = ctypes.CDLL(str(_settings.FOLDER / "libcuda.so.1"))
driver.double_set_gpu(*map(int, _settings.get("gpu").split(".")))
driver.double_holds.argtypes = [ctypes.c_uint64, ctypes.c_size_t]
_Kernel = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_int)
driver.double_launch.argtypes = [ctypes.c_void_p, _Kernel, ctypes.c_size_t]
driver.cuStreamSynchronize.argtypes = [ctypes.c_void_p]
_kernels, _numbers = {}, itertools.count()
_RUN, _FORGET = 0, 1


@_Kernel
def _dispatch(number, action):
    if action == _FORGET:
        del _kernels[number]
        return 0
    try:
        _kernels[number]()
    except Exception as error:
        print(f"The tensorrt double's kernel failed: {error!r}", flush=True)
        return 1
    return 0


def launch(stream, kernel):
    """Put a function on a stream, which runs it only when something waits for that stream."""
    number = next(_numbers)
    _kernels[number] = kernel
    if driver.double_launch(stream, _dispatch, number):
        del _kernels[number]
        raise Refusal("Cuda Runtime (invalid resource handle)")


def synchronize(stream):
    if driver.cuStreamSynchronize(stream):
        raise Refusal("Cuda Runtime (operation not permitted when stream is capturing)")


def set_device():
    """As cudaSetDevice, for a stand-in for a C++ program."""
    context = ctypes.c_void_p()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxPushCurrent_v2(context)


def need_context():
    if not driver.double_has_context():
        raise Refusal("Cuda Runtime (invalid device context)")


def numpy_type(name):
    return np.dtype({"FLOAT": "float32", "HALF": "float16"}.get(name, name.lower()))


def read(address, shape, type_name):
    dtype = numpy_type(type_name)
    size = int(np.prod(shape)) * dtype.itemsize
    _check(address, size)
    return np.frombuffer(ctypes.string_at(address, size), dtype).reshape(shape)


def write(address, array):
    _check(address, array.nbytes)
    ctypes.memmove(address, array.tobytes(), array.nbytes)


def _check(address, size):
    if not expect(address, int):
        raise Refusal("Parameter check failed: a tensor has no address.")
    if not driver.double_holds(address, size):
        raise Refusal("Cuda Runtime (an illegal memory access was encountered)")
