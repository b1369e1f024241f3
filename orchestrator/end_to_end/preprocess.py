"""The nodes from a BGR frame to the network's input. They do what the runtime's `frames` does."""

import numpy as np
from onnx import TensorProto

from orchestrate_runtime.frames import GREY_WEIGHTS, InputFormat, Region
from orchestrator.end_to_end.nodes import Nodes
from orchestrator.graph.graph import TensorSpec
from orchestrator.options import Size

# OpenCV's fixed-point resize loses an eighth of a grey level. With this, 19 pixels of 20 agree.
_RESIZE_ROUNDING = 0.375


def preprocess(n: Nodes, source: TensorSpec, frame: Size | None, form: InputFormat) -> str:
    """With no `frame`, the source has the network's size already."""
    pixels = source.name
    if source.dtype == "uint8":
        pixels = n("Cast", pixels, to=TensorProto.FLOAT)
    region = form.region(frame) if frame else Region(0, 0, *form.size)
    # The resize comes first, so that only the Cast reads and writes a whole frame.
    if frame and (region.width, region.height) != frame:
        pixels = _resize(n, pixels, source.shape[0] or 0, frame, Size(*region[2:]))
    pixels = n("Transpose", pixels, perm=[0, 3, 1, 2])
    if (region.width, region.height) != form.size:
        pixels = _pad_or_crop(n, pixels, region, form)
    if form.channels == 1:
        weighted = n("Mul", pixels, np.reshape(GREY_WEIGHTS, (1, 3, 1, 1)))
        pixels = _rounded(n, n.reduce("ReduceSum", weighted, axis=1))
    elif form.color == "rgb":
        pixels = n("Gather", pixels, n.integers([2, 1, 0]), axis=1)
    mean, scale = (np.reshape(values, (1, -1, 1, 1)) for values in (form.mean, form.scale))
    if mean.any():
        pixels = n("Sub", pixels, mean)
    if (scale != 1).any():
        pixels = n("Mul", pixels, scale)
    return n("Transpose", pixels, perm=[0, 2, 3, 1]) if form.axes == "nhwc" else pixels


def _resize(n: Nodes, pixels: str, batch: int, frame: Size, size: Size) -> str:
    """Down, then across, since a bilinear Resize acts on the last two axes."""
    unused = "" if n.builder.opset >= 13 else n.builder.constant(n.name("constant"), [])
    steps = (
        ((batch, 1, frame.height, 3 * frame.width), size.height),
        ((batch, size.height, frame.width, 3), size.width),
    )
    for shape, length in steps:
        inputs = (
            n.reshape(pixels, *shape),
            unused,
            unused,
            n.integers([*shape[:2], length, shape[3]]),
        )
        pixels = n("Resize", *inputs, mode="linear", coordinate_transformation_mode="half_pixel")
    return _rounded(n, pixels, _RESIZE_ROUNDING)


def _pad_or_crop(n: Nodes, pixels: str, region: Region, form: InputFormat) -> str:
    left, top, width, height = region
    if form.resize == "crop":
        rows = n.slice(pixels, -top, form.height - top, axis=2)
        return n.slice(rows, -left, form.width - left, axis=3)
    # Before 8.2, a Pad can only add zeros.
    borders = [0, 0, top, left, 0, 0, form.height - height - top, form.width - width - left]
    return n("Add", n("Pad", n("Sub", pixels, form.fill), n.integers(borders)), form.fill)


def _rounded(n: Nodes, pixels: str, offset: float = 0.5) -> str:
    """To whole grey levels, as OpenCV leaves them."""
    return n("Floor", n("Add", pixels, offset))
