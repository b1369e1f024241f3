"""Tensors packed into one block of memory, so that one copy moves them all."""

from typing import Dict, Iterable, Optional, Tuple

from orchestrate_runtime.arrays import Array, Tensors, np
from orchestrate_runtime.cuda import Buffer, CudaEvent, Gpu
from orchestrate_runtime.execution import Binding

ALIGNMENT = 256  # TensorRT's, for a tensor's address.


class Packing:
    """Where each tensor lies in a block. The bindings have their actual shapes."""

    def __init__(self, tensors: Iterable[Binding]) -> None:
        self.size = 0
        self.places: Dict[str, Tuple[int, int, Binding]] = {}
        for tensor in tensors:
            start = -(-self.size // ALIGNMENT) * ALIGNMENT
            self.size = start + int(np.prod(tensor.shape)) * tensor.numpy_dtype().itemsize
            self.places[tensor.name] = (start, self.size, tensor)

    def addresses(self, block: Buffer) -> Dict[str, int]:
        base = block.reserve(self.size)
        return {name: base + start for name, (start, _, _) in self.places.items()}


class HostBlock:
    """Pinned memory that grows as needed, seen as named arrays."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._bytes: Array = np.empty(0, np.uint8)
        self._packing: Optional[Packing] = None
        self.address = 0
        self.tensors: Tensors = {}

    def lay_out(self, packing: Packing) -> None:
        if packing is self._packing:
            return
        if packing.size > self._bytes.size:
            with self._gpu:
                self._bytes = self._gpu.pinned_bytes(packing.size)
            self._bytes.fill(0)
            self.address = self._bytes.ctypes.data
        self._packing = packing
        self.tensors = {
            name: self._bytes[start:end].view(tensor.dtype).reshape(tensor.shape)
            for name, (start, end, tensor) in packing.places.items()
        }


class Slot:
    """The memory of one run in flight."""

    def __init__(self, gpu: Gpu) -> None:
        self.inputs, self.outputs = HostBlock(gpu), HostBlock(gpu)
        self.sized_by_data = HostBlock(gpu)
        self.staging = Buffer(gpu)
        """Where the inputs wait on the device while an earlier run still reads its own."""
        with gpu:
            self.uploaded, self.finished = CudaEvent(gpu), CudaEvent(gpu)
