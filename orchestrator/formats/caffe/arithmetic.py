"""The layers that compute on values, wherever in the image they lie."""

import math

from orchestrator.formats.caffe.operation import Operation, Shape, format_shape, read_axis
from orchestrator.formats.prototxt import Block


def unchanged(block: Block, bottoms: list[Shape]) -> Operation:
    return Operation(bottoms)


def relu(block: Block, bottoms: list[Shape]) -> Operation:
    return Operation(bottoms, {"negative_slope": block.number("negative_slope", 0.0)})


def prelu(block: Block, bottoms: list[Shape]) -> Operation:
    shared = block.flag("channel_shared", False)
    return Operation(bottoms, {"channel_shared": shared}, ((1 if shared else bottoms[0][1],),))


def softmax(block: Block, bottoms: list[Shape]) -> Operation:
    return Operation(bottoms, {"axis": read_axis(block, bottoms[0], 1)})


def inner_product(block: Block, bottoms: list[Shape]) -> Operation:
    shape = bottoms[0]
    axis = read_axis(block, shape, 1)
    outputs, inputs = block.integer("num_output", least=1), math.prod(shape[axis:])
    has_bias, transpose = block.flag("bias_term", True), block.flag("transpose", False)
    weights = (inputs, outputs) if transpose else (outputs, inputs)
    return Operation(
        [(*shape[:axis], outputs)],
        {"num_output": outputs, "bias_term": has_bias, "axis": axis, "transpose": transpose},
        (weights, (outputs,)) if has_bias else (weights,),
    )


def batch_norm(block: Block, bottoms: list[Shape]) -> Operation:
    if not block.flag("use_global_stats", True):
        raise block.error(
            "`use_global_stats: false` normalises by each batch, as in training",
            "Set it to true, or remove it.",
            "use_global_stats",
        )
    channels = (bottoms[0][1],)
    return Operation(bottoms, {"eps": block.number("eps", 1e-5)}, (channels, channels, (1,)))


def scale(block: Block, bottoms: list[Shape]) -> Operation:
    """The factors are learned, or are a second bottom, as in a squeeze-and-excite block."""
    shape = bottoms[0]
    axis, count = read_axis(block, shape, 1, least=0), block.integer("num_axes", 1, least=-1)
    has_bias = block.flag("bias_term", False)
    if len(bottoms) == 2:
        if has_bias or axis != 0 or bottoms[1] != shape[: len(bottoms[1])]:
            raise block.error(
                "a Scale with two bottoms needs `axis: 0`, no bias, and a second bottom whose "
                f"shape starts the first's, but they are {_both(bottoms)}"
            )
        return Operation([shape])
    factors = shape[axis:] if count == -1 else shape[axis : axis + count]
    if len(factors) < count or (axis == 0 and factors):
        raise block.error(f"the scaled axes must lie after the batch of {format_shape(shape)}")
    return Operation(
        [shape],
        {"axis": axis, "num_axes": len(factors), "bias_term": has_bias},
        (factors, factors) if has_bias else (factors,),
    )


def eltwise(block: Block, bottoms: list[Shape]) -> Operation:
    for other in bottoms:
        if other != bottoms[0]:
            raise block.error(f"the bottoms differ in shape: {_both([bottoms[0], other])}")
    operation = block.choice("operation", ("PROD", "SUM", "MAX"), "SUM")
    coefficients = block.numbers("coeff")
    if coefficients and (operation != "SUM" or len(coefficients) != len(bottoms)):
        raise block.error("`coeff` is for a SUM, with one value for each bottom", key="coeff")
    coefficients = coefficients or [1.0] * len(bottoms)
    return Operation(bottoms[:1], {"operation": operation, "coeff": coefficients})


def _both(shapes: list[Shape]) -> str:
    return " and ".join(map(format_shape, shapes))
