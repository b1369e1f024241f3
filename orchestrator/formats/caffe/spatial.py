"""The layers that move a window over an image, with Caffe's rules for their sizes."""

from orchestrator.formats.caffe.operation import Operation, Shape, format_shape, read_axis
from orchestrator.formats.prototxt import Block

MAX_LRN_SIZE = 15  # TensorRT's limit


def convolution(block: Block, bottoms: list[Shape], *, transposed: bool = False) -> Operation:
    batch, channels, *sides = _image(block, bottoms[0])
    if read_axis(block, bottoms[0], 1) != 1:
        raise block.error("a convolution's `axis` must be 1", key="axis")
    filters, group = block.integer("num_output", least=1), block.integer("group", 1, least=1)
    if channels % group or filters % group:
        cause = f"`group: {group}` must divide the {channels} inputs and the {filters} outputs"
        raise block.error(cause, key="group")
    kernel, stride, pad = _window(block)
    dilation = _pair(block, "dilation", default=1, least=1)
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True)]
    axes = list(zip(sides, spans, stride, pad, strict=True))
    if transposed:
        new_sides = [(side - 1) * step + span - 2 * edge for side, span, step, edge in axes]
        weights = (channels, filters // group, *kernel)
    else:
        new_sides = [(side + 2 * edge - span) // step + 1 for side, span, step, edge in axes]
        weights = (filters, channels // group, *kernel)
    has_bias = block.flag("bias_term", True)
    return Operation(
        [(batch, filters, *new_sides)],
        {
            "num_output": filters,
            "group": group,
            "bias_term": has_bias,
            "dilation": list(dilation),
            **_window_parameters(kernel, stride, pad),
        },
        (weights, (filters,)) if has_bias else (weights,),
    )


def deconvolution(block: Block, bottoms: list[Shape]) -> Operation:
    return convolution(block, bottoms, transposed=True)


def pooling(block: Block, bottoms: list[Shape]) -> Operation:
    batch, channels, *sides = _image(block, bottoms[0])
    method = block.choice("pool", ("MAX", "AVE"), "MAX")
    is_global = block.flag("global_pooling", False)
    kernel, stride, pad = _window(block, tuple(sides) if is_global else None)
    if is_global and (kernel, stride, pad) != (tuple(sides), (1, 1), (0, 0)):
        raise block.error("global pooling takes no kernel, stride or padding", "Remove them.")
    if any(edge >= size for edge, size in zip(pad, kernel, strict=True)):
        raise block.error("a pooling's padding must be smaller than its kernel", key="pad")
    # BVLC's Caffe, and two widespread forks, each have their own word for this.
    rounds_down = any(
        [
            block.choice("round_mode", ("CEIL", "FLOOR"), "CEIL") == "FLOOR",
            not block.flag("ceil_mode", True),
            block.flag("torch_pooling", False),
        ]
    )
    new_sides = []
    for side, size, step, edge in zip(sides, kernel, stride, pad, strict=True):
        last = (side + 2 * edge - size + (0 if rounds_down else step - 1)) // step
        if last * step >= side + edge:
            # Caffe drops a last window that starts past the image, but only if it is padded.
            if not any(pad):
                raise block.error(
                    f"the last window lies wholly outside the {format_shape(bottoms[0])} input",
                    "Use another --size, or `round_mode: FLOOR`.",
                )
            last -= 1
        new_sides.append(last + 1)
    parameters = {"pool": method, "torch_pooling": rounds_down}
    return Operation(
        [(batch, channels, *new_sides)], parameters | _window_parameters(kernel, stride, pad)
    )


def lrn(block: Block, bottoms: list[Shape]) -> Operation:
    block.choice("norm_region", ("ACROSS_CHANNELS",), "ACROSS_CHANNELS")
    size = block.integer("local_size", 5, least=1)
    if size % 2 == 0 or size > MAX_LRN_SIZE:
        raise block.error(f"`local_size` must be odd, and {MAX_LRN_SIZE} at most", key="local_size")
    parameters: dict[str, float] = {"local_size": size}
    for key, default in (("alpha", 1.0), ("beta", 0.75), ("k", 1.0)):
        parameters[key] = block.number(key, default)
        if parameters[key] <= 0:
            raise block.error(f"`{key}` must be above 0", key=key)
    return Operation([_image(block, bottoms[0])], parameters)


def _image(block: Block, shape: Shape) -> Shape:
    if len(shape) != 4:
        raise block.error(
            f"this layer needs an input of 4 dimensions, not {format_shape(shape)}",
            "Reshape it first.",
        )
    return shape


def _window(block: Block, whole: Shape | None = None) -> tuple[Shape, Shape, Shape]:
    kernel = _pair(block, "kernel_size", default=0, least=1)
    if kernel == (0, 0):
        if whole is None:
            raise block.error("`kernel_size` is missing", "Add it.")
        kernel = whole
    return kernel, _pair(block, "stride", default=1, least=1), _pair(block, "pad", 0, least=0)


def _pair(block: Block, key: str, default: int, least: int) -> Shape:
    """Height and width, from one value, two, or the fields that end in `_h` and `_w`."""
    values = block.integers(key, least)
    apart = [] if key == "dilation" else [key.removesuffix("_size") + end for end in ("_h", "_w")]
    if any(name in block for name in apart):
        if values:
            raise block.error(f"give `{key}`, or `{apart[0]}` and `{apart[1]}`, not both", key=key)
        return tuple(block.integer(name, 0 if key == "pad" else None, least) for name in apart)
    if len(values) > 2:
        raise block.error(f"`{key}` has more than 2 values, for height and width", key=key)
    return tuple(((values or [default]) * 2)[:2])


def _window_parameters(kernel: Shape, stride: Shape, pad: Shape) -> dict[str, int]:
    pairs = {"kernel": kernel, "stride": stride, "pad": pad}
    return {f"{key}_{end}": pair[i] for key, pair in pairs.items() for i, end in enumerate("hw")}
