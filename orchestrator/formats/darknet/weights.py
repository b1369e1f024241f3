"""Reading a .weights file one convolution at a time, with batch norm folded in."""

import math
import struct
from functools import partial
from pathlib import Path

import numpy as np

from orchestrator.arrays import Array
from orchestrator.errors import InputError
from orchestrator.formats.darknet.layers import Convolution, DarknetNetwork
from orchestrator.graph.graph import Weight
from orchestrator.text import require_file

BATCH_NORM_EPSILON = 1e-5
_FLOAT_BYTES = 4


def _statistics_count(layer: Convolution) -> int:
    """Biases, then with batch norm also scales, means and variances."""
    return layer.shape.channels * (4 if layer.batch_normalize else 1)


class WeightsFile:
    """A file whose size has been checked against the network."""

    def __init__(self, path: Path, network: DarknetNetwork) -> None:
        self._path = path
        size = require_file(path)
        self._offsets: dict[int, int] = {}
        runs_out_in = None
        end = self._header_bytes()
        for layer in network.layers:
            if isinstance(layer, Convolution):
                self._offsets[layer.index] = end
                end += (_statistics_count(layer) + math.prod(layer.kernel_shape)) * _FLOAT_BYTES
                if end > size and runs_out_in is None:
                    runs_out_in = layer
        if size != end:
            detail = (
                f"it runs out in {_describe(runs_out_in)}"
                if runs_out_in
                else f"{size - end:,} are left over after the last layer"
            )
            raise InputError(
                f"{path} has {size:,} bytes, but the cfg needs {end:,}: {detail}.",
                "Check that the download is whole, and that the weights belong to this cfg "
                "(classes and filters).",
            )

    def kernel(self, layer: Convolution) -> Weight:
        return Weight(layer.kernel_shape, partial(self._read_kernel, layer))

    def bias(self, layer: Convolution) -> Weight:
        return Weight((layer.shape.channels,), lambda: self._fold(layer)[1])

    def _header_bytes(self) -> int:
        with self._path.open("rb") as stream:
            major, minor = struct.unpack("<2i", stream.read(8).ljust(8, b"\0"))
        return 20 if major * 10 + minor >= 2 else 16

    def _read_kernel(self, layer: Convolution) -> Array:
        kernel = self._read(layer, _statistics_count(layer), math.prod(layer.kernel_shape))
        kernel = kernel.reshape(layer.kernel_shape)
        with np.errstate(all="ignore"):
            kernel *= self._fold(layer)[0].reshape(-1, 1, 1, 1)
        self._require_finite(kernel, layer)
        return kernel

    def _fold(self, layer: Convolution) -> tuple[Array, Array]:
        """The factor for each filter, and the bias."""
        statistics = self._read(layer, 0, _statistics_count(layer))
        if not layer.batch_normalize:
            self._require_finite(statistics, layer)
            return np.ones_like(statistics), statistics
        with np.errstate(all="ignore"):
            bias, scale, mean, variance = statistics.astype(np.float64).reshape(4, -1)
            factor = scale / np.sqrt(variance + BATCH_NORM_EPSILON)
            folded = np.array([factor, bias - mean * factor], np.float32)
        self._require_finite(folded, layer)
        return folded[0], folded[1]

    def _read(self, layer: Convolution, start: int, count: int) -> Array:
        offset = self._offsets[layer.index] + start * _FLOAT_BYTES
        values = np.fromfile(self._path, "<f4", count, offset=offset)
        if len(values) < count:
            raise InputError(f"{self._path} shrank while it was read.", "Run the command again.")
        return values

    def _require_finite(self, values: Array, layer: Convolution) -> None:
        if not np.isfinite(values).all():
            raise InputError(
                f"{self._path} gives NaN or infinite values in {_describe(layer)}.",
                "The training diverged or the file is damaged: use an earlier checkpoint.",
            )


def _describe(layer: Convolution) -> str:
    return f"layer {layer.index} (the [convolutional] at line {layer.line} of the cfg)"
