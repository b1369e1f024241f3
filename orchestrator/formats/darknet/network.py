"""Reading a cfg into layers with known shapes, refusing any that would not match darknet."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, suggest
from orchestrator.formats.darknet.cfg import Section, read_sections
from orchestrator.formats.darknet.layers import (
    INPUT,
    Convolution,
    DarknetLayer,
    DarknetNetwork,
    FeatureShape,
    MaxPool,
    RouteLayer,
    Upsample,
    YoloLayer,
)
from orchestrator.options import MAX_TENSOR_VALUES, Size

MAX_ROWS = 10_000_000
MAX_POOL_SIZE = 1024

PLAIN_ACTIVATIONS = frozenset(
    {"linear", "leaky", "revleaky", "relu", "relie", "ramp", "logistic", "loggy", "tanh"}
    | {"elu", "selu", "gelu", "plse", "hardtan", "lhtan", "stair"}
)
SHORTCUT_ACTIVATIONS = PLAIN_ACTIVATIONS | {"relu6", "swish", "mish"}
ACTIVATIONS = SHORTCUT_ACTIVATIONS | {
    "hard_mish",
    "normalize_channels",
    "normalize_channels_softmax",
    "normalize_channels_softmax_maxval",
}

# Switches that change the maths or the layout of the weights file.
_REFUSED_SWITCHES = {
    "convolutional": (
        *("antialiasing", "binary", "xnor", "bin_output", "flipped", "cbn", "coordconv"),
        *("dontload", "dontloadscales"),
    ),
    "maxpool": ("antialiasing", "maxpool_depth", "maxpool_zero_nonmax"),
    "reorg": ("reverse",),
    "reorg3d": ("reverse",),
    "region": ("background", "classfix"),
}
_HEADS = frozenset({"yolo", "region"})
_OTHER_HEADS = frozenset({"Gaussian_yolo", "detection"})
_CLASSIFIER_ENDINGS = frozenset({"softmax", "soft"})
_EXPORT_INSTEAD = "Export the model to ONNX with another tool, and build that file."
_CHECK_SIZE = (
    "Check the layer numbers, and that the input size is a multiple of the largest stride."
)


def read_network(path: Path, size: Size | None = None) -> DarknetNetwork:
    """The network of a cfg, at the cfg's own input size unless `size` is given."""
    net, *sections = read_sections(path)
    _require_detector(path, sections)
    width, height = size or (net.integer("width", None, 1), net.integer("height", None, 1))
    input_shape = FeatureShape(net.integer("channels", None, 1), height, width)
    _check_size(net, input_shape)
    layers: list[DarknetLayer] = []
    for section in sections:
        if section.kind not in _READERS:
            raise section.error("is not a supported layer", _EXPORT_INSTEAD)
        for key in _REFUSED_SWITCHES.get(section.kind, ()):
            if section.real(key, 0):
                raise section.error(f"{key} is not supported", _EXPORT_INSTEAD, key)
        layer = _READERS[section.kind](section, _LayerContext(section, input_shape, layers))
        _check_size(section, layer.shape)
        layers.append(layer)
    network = DarknetNetwork(input_shape, tuple(layers), bool(net.integer("letter_box", 0)))
    if sum(head.rows for head in network.heads) > MAX_ROWS:
        raise InputError(f"{path} gives more than {MAX_ROWS:,} boxes.", "Use a smaller size.")
    return network


def _require_detector(path: Path, sections: list[Section]) -> None:
    """Checked first, since correcting a layer would not help a network of another kind."""
    kinds = {section.kind for section in sections}
    if kinds & _HEADS:
        return
    for section in sections:
        if section.kind in _OTHER_HEADS:
            raise section.error("is not a supported head", _EXPORT_INSTEAD)
    what = "is a classifier: it has" if kinds & _CLASSIFIER_ENDINGS else "has"
    raise InputError(
        f"{path} {what} no [yolo] or [region] layer, and only YOLO detectors can be converted.",
        _EXPORT_INSTEAD,
    )


@dataclass(frozen=True)
class _LayerContext:
    """A section, and the layers that come before it."""

    section: Section
    input: FeatureShape
    earlier: list[DarknetLayer]

    @property
    def previous(self) -> FeatureShape:
        return self.shape_of(len(self.earlier) - 1)

    def shape_of(self, index: int) -> FeatureShape:
        if index == INPUT:
            return self.input
        if isinstance(head := self.earlier[index], YoloLayer):
            raise self.section.error(
                f"reads the output of the [{head.kind}] layer at line {head.line}",
                "Route from a layer before that head.",
            )
        return self.earlier[index].shape

    def resolve(self, key: str) -> list[int]:
        written = self.section.references(key)
        indices = [number + len(self.earlier) if number < 0 else number for number in written]
        if not all(0 <= index < len(self.earlier) for index in indices):
            raise self.section.error(
                f"{key}={self.section.values[key]} names a layer that does not come before it",
                f"This is layer {len(self.earlier)}, counting from 0.",
                key,
            )
        return indices

    def fields(self, shape: FeatureShape, *others: int) -> dict[str, Any]:
        index = len(self.earlier)
        return {
            "index": index,
            "kind": self.section.kind,
            "line": self.section.line,
            "sources": others if self.section.kind == "route" else (index - 1, *others),
            "shape": shape,
        }


def _check_size(section: Section, shape: FeatureShape) -> None:
    if min(shape) < 1:
        raise section.error(f"would give {shape}", "Use a larger input size.")
    if math.prod(shape) > MAX_TENSOR_VALUES:
        raise section.error(f"would give {shape}, more than TensorRT can hold", "Make it smaller.")


def _activation(section: Section, default: str, allowed: frozenset[str]) -> str:
    name = section.values.get("activation", default)
    if name in allowed:
        return name
    if name in ACTIVATIONS:
        cause, remedy = f"cannot take activation={name}", "darknet itself does not compute it."
    else:
        # darknet falls back to ReLU, so only the user knows which one the weights expect.
        cause = f"has activation={name:.40}, which darknet does not know and replaces with ReLU"
        is_comment = "#" in name or ";" in name
        fix = "move the comment to its own line." if is_comment else suggest(name, allowed)
        remedy = f"If the model was trained with this very line, write relu. Otherwise: {fix}"
    raise section.error(cause, remedy, "activation")


def _strides(section: Section) -> tuple[int, int]:
    stride = section.integer("stride", 1, 1)
    return section.integer("stride_y", stride, 1), section.integer("stride_x", stride, 1)


def _convolution(section: Section, at: _LayerContext) -> DarknetLayer:
    if "share_index" in section.values:
        raise section.error("share_index is not supported", _EXPORT_INSTEAD, "share_index")
    filters, size = section.integer("filters", 1, 1), section.integer("size", 1, 1)
    groups = max(section.integer("groups", 1), 1)
    dilation = 1 if size == 1 else section.integer("dilation", 1, 1)
    padding = size // 2 if section.integer("pad", 0) else section.integer("padding", 0)
    channels, *sides = at.previous
    if channels % groups or filters % groups:
        raise section.error(
            f"groups={groups} does not divide its {channels} inputs and {filters} filters",
            "Correct groups or filters.",
            "groups",
        )
    if dilation > 1 and 2 * padding != size - 1:
        raise section.error(
            "darknet gives a dilated convolution the wrong size unless it is fully padded",
            "Use an odd size and pad=1.",
            "dilation",
        )
    kernel_shape = (filters, channels // groups, size, size)
    if math.prod(kernel_shape) > MAX_TENSOR_VALUES:
        raise section.error("has more weights than TensorRT can hold", "Check filters and size.")
    strides = _strides(section)
    height, width = (
        (side + 2 * padding - size) // step + 1 for side, step in zip(sides, strides, strict=True)
    )
    return Convolution(
        **at.fields(FeatureShape(filters, height, width)),
        activation=_activation(section, "logistic", ACTIVATIONS),
        kernel_shape=kernel_shape,
        strides=strides,
        padding=padding * dilation,
        dilation=dilation,
        groups=groups,
        batch_normalize=bool(section.integer("batch_normalize", 0)),
    )


def _maxpool(section: Section, at: _LayerContext) -> DarknetLayer:
    size = section.integer("size", section.integer("stride", 1, 1), 1)
    if size > MAX_POOL_SIZE:
        raise section.error(f"has a window of over {MAX_POOL_SIZE:,}", "Reduce size.", "size")
    padding = section.integer("padding", size - 1)
    before, after = padding // 2, padding - padding // 2
    if after >= size:
        raise section.error("has windows that hold only padding", "Reduce padding.", "padding")
    strides = _strides(section)
    sides, ends = [], []
    for side, step in zip(at.previous[1:], strides, strict=True):
        sides.append((side + padding - size) // step + 1)
        # Even padding is faster, and gives the same windows unless the last one needs more.
        ends.append(before if (side + 2 * before - size) // step + 1 == sides[-1] else after)
    return MaxPool(
        **at.fields(FeatureShape(at.previous.channels, *sides)),
        size=size,
        strides=strides,
        pads=(before, before, ends[0], ends[1]),
    )


def _route(section: Section, at: _LayerContext) -> DarknetLayer:
    sources = at.resolve("layers")
    shapes = [at.shape_of(index) for index in sources]
    _require_same_grid(section, shapes, "layers")
    groups, group_id = section.integer("groups", 1, 1), section.integer("group_id", 0)
    if group_id >= groups or any(shape.channels % groups for shape in shapes):
        raise section.error(
            f"cannot take group {group_id} of {groups} from {shapes[0].channels} channels",
            "groups must divide each source's channels, and group_id counts from 0.",
            "groups",
        )
    shape = shapes[0]._replace(channels=sum(shape.channels for shape in shapes) // groups)
    return RouteLayer(**at.fields(shape, *sources), groups=groups, group_id=group_id)


def _shortcut(section: Section, at: _LayerContext) -> DarknetLayer:
    if section.values.get("weights_type", "none") != "none":
        raise section.error("weights_type is not supported", _EXPORT_INSTEAD, "weights_type")
    sources = at.resolve("from")
    shapes = [at.shape_of(index) for index in sources]
    for shape in shapes:
        # The original darknet samples the larger grid. AlexeyAB's adds the values as they lie.
        if _is_strided(shape, at.previous):
            raise section.error(
                f"is strided, as it adds {shape} to {at.previous}. That is not supported, "
                "because darknet's forks compute it differently",
                _EXPORT_INSTEAD,
                "from",
            )
    _require_same_grid(section, [at.previous, *shapes], "from")
    activation = _activation(section, "linear", SHORTCUT_ACTIVATIONS)
    return DarknetLayer(**at.fields(at.previous, *sources), activation=activation)


def _is_strided(first: FeatureShape, second: FeatureShape) -> bool:
    """Whether a stride lies between two grids. A wrong input size parts them by one cell."""
    sides = map(sorted, zip(first[1:], second[1:], strict=True))
    return any(large > small + 1 and large >= 2 * small - 1 for small, large in sides)


def _multiply(section: Section, at: _LayerContext) -> DarknetLayer:
    """[sam] and [scale_channels]: the previous layer's output scales an earlier one's."""
    source = at.resolve("from")[0]
    shape = factor = at.shape_of(source)
    if section.kind == "scale_channels":
        by_place = section.integer("scale_wh", 0)
        factor = shape._replace(channels=1) if by_place else FeatureShape(shape.channels, 1, 1)
    if at.previous != factor:
        raise section.error(f"needs {factor} before it, not {at.previous}", _CHECK_SIZE, "from")
    activation = _activation(section, "linear", PLAIN_ACTIVATIONS)
    return DarknetLayer(**at.fields(shape, source), activation=activation)


def _upsample(section: Section, at: _LayerContext) -> DarknetLayer:
    stride = section.integer("stride", 2, 1)
    channels, height, width = at.previous
    shape = FeatureShape(channels, height * stride, width * stride)
    return Upsample(**at.fields(shape), stride=stride, scale=section.real("scale", 1))


def _reorg(section: Section, at: _LayerContext) -> DarknetLayer:
    stride = section.integer("stride", 1, 1)
    channels, height, width = at.previous
    if height % stride or width % stride or (section.kind == "reorg" and channels % stride**2):
        raise section.error(f"stride={stride} does not divide {at.previous}", _CHECK_SIZE, "stride")
    shape = FeatureShape(channels * stride**2, height // stride, width // stride)
    return DarknetLayer(**at.fields(shape))


def _yolo(section: Section, at: _LayerContext) -> DarknetLayer:
    anchors = _anchors(section, section.integers("mask") if "mask" in section.values else None)
    return YoloLayer(
        **at.fields(at.previous),
        classes=_classes(section, at, len(anchors)),
        anchors=anchors,
        scale_xy=section.real("scale_x_y", 1),
        new_coords=bool(section.integer("new_coords", 0)),
    )


def _region(section: Section, at: _LayerContext) -> DarknetLayer:
    if "tree" in section.values:
        raise section.error(
            "has a softmax tree, as in YOLO9000, which is not supported", _EXPORT_INSTEAD, "tree"
        )
    if (coords := section.integer("coords", 4)) != 4:
        raise section.error(f"coords={coords} is not supported", _EXPORT_INSTEAD, "coords")
    if not section.integer("softmax", 0):
        raise section.error(
            "is not supported without softmax=1: darknet's forks score its classes differently",
            f"If the model was trained with softmax=1, add that line. Otherwise: {_EXPORT_INSTEAD}",
            "softmax",
        )
    # Its anchors count cells, not pixels.
    cell_width = at.input.width / at.previous.width
    cell_height = at.input.height / at.previous.height
    anchors = tuple((w * cell_width, h * cell_height) for w, h in _anchors(section))
    classes = _classes(section, at, len(anchors))
    return YoloLayer(**at.fields(at.previous), classes=classes, anchors=anchors, softmax=True)


def _anchors(section: Section, mask: list[int] | None = None) -> tuple[tuple[float, float], ...]:
    total, numbers = section.integer("num", 1, 1), section.reals("anchors")
    pairs = list(zip(numbers[::2], numbers[1::2], strict=False))[:total]
    used = mask or range(total)
    if not all(0 <= index < len(pairs) for index in used):
        raise section.error(
            f"uses an anchor that is not among its {len(pairs)} (num={total})",
            f"Make {'mask, ' if mask else ''}num and anchors agree.",
            "mask",
        )
    return tuple(pairs[index] for index in used)


def _classes(section: Section, at: _LayerContext, anchors: int) -> int:
    classes = section.integer("classes", 20, 1)
    if at.previous.channels != (needed := anchors * (5 + classes)):
        raise section.error(
            f"needs {needed} channels for {anchors} anchors and {classes} classes, "
            f"but gets {at.previous.channels}",
            f"Set filters={needed} in the layer before it, or correct classes.",
            "classes",
        )
    return classes


def _require_same_grid(section: Section, shapes: list[FeatureShape], key: str) -> None:
    for shape in shapes:
        if shape[1:] != shapes[0][1:]:
            raise section.error(f"joins {shapes[0]} and {shape}", _CHECK_SIZE, key)


_READERS: dict[str, Callable[[Section, _LayerContext], DarknetLayer]] = {
    "convolutional": _convolution,
    "maxpool": _maxpool,
    "avgpool": lambda _, at: DarknetLayer(**at.fields(FeatureShape(at.previous.channels, 1, 1))),
    "dropout": lambda _, at: DarknetLayer(**at.fields(at.previous)),
    "route": _route,
    "shortcut": _shortcut,
    "sam": _multiply,
    "scale_channels": _multiply,
    "upsample": _upsample,
    "reorg": _reorg,
    "reorg3d": _reorg,
    "yolo": _yolo,
    "region": _region,
}
