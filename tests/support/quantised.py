"""Models that come with Q/DQ nodes."""

import numpy as np
from onnxruntime.quantization import CalibrationDataReader, quantize_static

from tests.support.onnx_models import write_onnx


def write_quantised(path, zero=None, opset=13):
    return write_onnx(
        path,
        """(float[1,3,8,8] x) => (float[1,16,8,8] y) {
            xq = QuantizeLinear(x, step, zero)
            xd = DequantizeLinear(xq, step, zero)
            wq = QuantizeLinear(w, step, zero)
            wd = DequantizeLinear(wq, step, zero)
            y = Conv<kernel_shape=[1,1]>(xd, wd)
        }""",
        opset,
        w=(16, 3, 1, 1),
        step=np.float32(1 / 127),
        zero=np.int8(0) if zero is None else zero,
    )


def quantise(source, path, feeds, **settings):
    """Quantise a file as a user would, with onnxruntime's own tool."""
    remaining = iter(feeds)

    class Reader(CalibrationDataReader):
        def get_next(self):
            return next(remaining, None)

    quantize_static(source, path, Reader(), **settings)
    return path
