"""INT8 entropy calibration, from images or from an earlier calibration's cache."""

import re
from pathlib import Path
from typing import Any, Dict, Iterator, List, Optional, Tuple

import numpy as np

from builders.adapters import Adapter
from builders.errors import JobError
from builders.report import OUT, Report, write_atomically
from builders.tensors import load_tensors
from orchestrate_runtime.arrays import Tensors
from orchestrate_runtime.cuda import Buffer, CudaStream, Gpu
from orchestrate_runtime.execution import Binding

CACHE = OUT / "calibration.cache"


def restamp(cache: bytes, version: Tuple[int, ...]) -> bytes:
    """Put this TensorRT's version in a cache's header. The scales depend only on the model."""
    major, minor, patch = version[:3]
    number = major * (10000 if major >= 10 else 1000) + minor * 100 + patch
    return re.sub(rb"\ATRT-\d+-", b"TRT-%d-" % number, cache.replace(b"\r\n", b"\n"))


class CalibrationSession:
    """`inputs` are the network's, with a batch axis and at the shapes to calibrate with."""

    def __init__(
        self,
        adapter: Adapter,
        spec: Dict[str, Any],
        inputs: List[Binding],
        gpu: Gpu,
        report: Report,
    ) -> None:
        if not hasattr(adapter.trt, "IInt8EntropyCalibrator2"):
            raise adapter.lacks("entropy calibration 2, which came with 5.1")
        self._report, self._stream = report, CudaStream(gpu)
        self._buffers = {tensor.name: Buffer(gpu) for tensor in inputs}
        self._failure: Optional[Exception] = None
        self.cache: Optional[bytes] = None
        self._batches: Iterator[Tensors] = iter(())
        if spec.get("cache"):
            self.cache = restamp(Path(spec["cache"]).read_bytes(), adapter.version)
        else:
            pixels = np.load(spec["pixels"], mmap_mode="r")
            given = load_tensors(spec["constants"]) if spec.get("constants") else {}
            constants = {t.name: _fitted(given[t.name], t) for t in inputs if t.name in given}
            image = _input_for(pixels, [t for t in inputs if t.name not in constants])
            self._batches = (
                {image.name: batch, **constants} for batch in self._read(pixels, spec, image)
            )
        self.calibrator = _calibrator(adapter.trt, self)

    def next_batch(self, names: List[str]) -> Optional[List[int]]:
        """The address of each input, in the order of `names`."""
        try:
            batch = next(self._batches, None)
            return None if batch is None else [self._upload(n, batch[n]) for n in names]
        except Exception as error:
            # TensorRT would swallow it, and go on with the images that it had so far.
            self._failure = error
            return None

    def write_cache(self, cache: Any) -> None:
        """Called before the long search for kernels, so the cache outlives a failure there."""
        if not self._failure:
            self.cache = bytes(cache)
            write_atomically(CACHE, self.cache)

    def finish(self) -> None:
        if self._failure:
            raise self._failure
        for buffer in self._buffers.values():
            buffer.release()

    def _upload(self, name: str, values: np.ndarray) -> int:
        values = np.ascontiguousarray(values)
        address = self._buffers[name].reserve(values.nbytes)
        self._stream.upload(address, values.ctypes.data, values.nbytes)
        self._stream.synchronize()
        return address

    def _read(
        self, pixels: np.ndarray, spec: Dict[str, Any], tensor: Binding
    ) -> Iterator[np.ndarray]:
        mean, scale = (np.asarray(spec[key], np.float32) for key in ("mean", "scale"))
        count, batch = len(pixels), tensor.shape[0]
        self._report.announce("calibrating")
        for start in range(0, count, batch):
            rows = np.arange(start, start + batch) % count  # The last batch is filled up.
            yield ((pixels[rows].astype(np.float32) - mean) * scale).astype(tensor.numpy_dtype())
            self._report.progress((start + batch) / count)
        self._report.announce("building")


def _fitted(constant: np.ndarray, tensor: Binding) -> np.ndarray:
    """In the network's own type, since parsers before TensorRT 10 turn int64 into int32."""
    if constant.ndim and tensor.shape:  # An implicit batch is calibrated an image at a time.
        constant = constant[: tensor.shape[0]]
    if constant.size != np.prod(tensor.shape):
        raise JobError(
            f"The constant for {tensor.name} is {list(constant.shape)}, "
            f"but that input takes {list(tensor.shape)}."
        )
    return constant.astype(tensor.numpy_dtype())


def _input_for(pixels: np.ndarray, inputs: List[Binding]) -> Binding:
    """The image input: the only one of `inputs`, which are those that have no constant."""
    if len(inputs) != 1:
        names = ", ".join(tensor.name for tensor in inputs) or "none"
        raise JobError(f"Pictures can calibrate one input, but those with no constant are {names}.")
    if not len(pixels):
        raise JobError("There are no pictures to calibrate with.")
    tensor = inputs[0]
    if pixels[0].size != np.prod(tensor.shape[1:]):
        raise JobError(
            f"The calibration pictures are {list(pixels.shape[1:])}, "
            f"but {tensor.name} takes {list(tensor.shape[1:])}."
        )
    return tensor


def _calibrator(trt: Any, calibration: CalibrationSession) -> Any:
    class Calibrator(trt.IInt8EntropyCalibrator2):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IInt8EntropyCalibrator2.__init__(self)

        def get_batch_size(self) -> int:
            # This multiplies the input's shape, which already has a batch axis.
            return 1

        def get_batch(self, names: List[str]) -> Optional[List[int]]:
            return calibration.next_batch(names)

        def read_calibration_cache(self) -> Optional[bytes]:
            return calibration.cache

        def write_calibration_cache(self, cache: Any) -> None:
            calibration.write_cache(cache)

    return Calibrator()
