"""TensorFlow's NHWC network as NCHW layers, with batch norm folded into the convolutions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from orchestrator.arrays import Array
from orchestrator.formats.ssd.evaluator import Evaluator
from orchestrator.formats.ssd.frozen_graph import Endpoints, FrozenGraph, Node, Value
from orchestrator.options import MAX_SIDE, Size

MAX_LAYERS = 10_000
MAX_CHANNELS = 1 << 15
ARITHMETIC = ("Add", "AddV2", "BiasAdd", "Sub", "Mul", "RealDiv")


@dataclass(frozen=True, eq=False, repr=False)
class SsdLayer:
    name: str
    op: str
    """An ONNX operator, or `Input`, `Relu6` or `Affine`."""
    shape: tuple[int, ...]
    """Channels, height and width of its output."""
    inputs: tuple["SsdLayer", ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    kernel: Array | None = None
    affine: tuple[Array, Array] | None = None
    """For `Conv` and `Affine`: the scale and the shift of each output channel."""


def read_layers(graph: FrozenGraph, endpoints: Endpoints, size: Size) -> dict[str, SsdLayer]:
    """The layer that gives each tensor of the network, inputs first."""
    layers = {endpoints.image: SsdLayer(endpoints.image, "Input", (3, size.height, size.width))}
    constant = Evaluator(graph)
    maps = endpoints.boxes.maps + endpoints.classes.maps
    for node in graph.upstream(maps, lambda node: node.name == endpoints.image):
        if node.name in layers or not any(tensor in layers for tensor in node.inputs):
            continue
        if node.op not in _READERS:
            raise graph.error(
                f"the operator {node.op}, of the node {node.name!r}, is not supported",
                "Use a float export of a MobileNet v1 or v2, SSDLite or Inception v2 SSD, "
                "or convert the model to ONNX with tf2onnx.",
            )
        inputs = [layers.get(tensor) or constant(tensor) for tensor in node.inputs]
        with graph.reading(node), np.errstate(all="ignore"):
            if node.attribute("data_format").s not in (b"", b"NHWC"):
                raise ValueError("only the NHWC format is supported")
            layer = layers[node.name] = _READERS[node.op](node, *inputs)
            _check_limits(layer, len(layers))
            if layer.affine and not np.isfinite(layer.affine).all():
                raise ValueError("its weights are not finite")
    if missing := [tensor for tensor in maps if tensor not in layers]:
        raise graph.error(f"the prediction {missing[0]!r} does not depend on the picture")
    return layers


def _check_limits(layer: SsdLayer, count: int) -> None:
    if count > MAX_LAYERS:
        raise ValueError(f"the network passes the limit of {MAX_LAYERS:,} layers")
    if layer.shape[0] > MAX_CHANNELS or max(layer.shape[1:]) > MAX_SIDE:
        raise ValueError(
            f"its shape {layer.shape} passes the limit of {MAX_CHANNELS:,} channels "
            f"or {MAX_SIDE:,} pixels a side"
        )


def affine_of(node: Node, first: SsdLayer | Array, second: SsdLayer | Array) -> SsdLayer:
    """Arithmetic between a layer and a constant."""
    if isinstance(first, SsdLayer) and not isinstance(second, SsdLayer):
        value = _per_channel(second, first)
        terms = {"Sub": (1, -value), "Mul": (value, 0), "RealDiv": (1 / value, 0)}
        return _fold(node, first, *terms.get(node.op, (1, value)))
    if isinstance(second, SsdLayer) and not isinstance(first, SsdLayer) and node.op != "RealDiv":
        value = _per_channel(first, second)
        terms = {"Sub": (-1, value), "Mul": (value, 0)}
        return _fold(node, second, *terms.get(node.op, (1, value)))
    raise ValueError("it does not scale or shift a feature map by a constant")


def _feature_map(value: SsdLayer | Array) -> SsdLayer:
    if not isinstance(value, SsdLayer):
        raise TypeError("it has a constant where a feature map is expected")
    return value


def _array(value: SsdLayer | Array) -> Array:
    if isinstance(value, SsdLayer):
        raise TypeError("it has a feature map where a constant is expected")
    return value


def _per_channel(value: SsdLayer | Array, layer: SsdLayer) -> Array:
    channels = layer.shape[0]
    return np.broadcast_to(_array(value), (1, 1, 1, channels)).reshape(channels).astype(float)


def _fold(node: Node, source: SsdLayer, scale: Any, shift: Any) -> SsdLayer:
    factor, offset = source.affine or (np.ones(source.shape[0]), np.zeros(source.shape[0]))
    if source.affine is None:
        source = SsdLayer(node.name, "Affine", source.shape, (source,))
    return replace(source, name=node.name, affine=(factor * scale, offset * scale + shift))


def _arithmetic(node: Node, first: SsdLayer | Array, second: SsdLayer | Array) -> SsdLayer:
    if not (isinstance(first, SsdLayer) and isinstance(second, SsdLayer)):
        return affine_of(node, first, second)
    op = {"Sub": "Sub", "Mul": "Mul", "RealDiv": "Div"}.get(node.op, "Add")
    return SsdLayer(node.name, op, np.broadcast_shapes(first.shape, second.shape), (first, second))


def _batch_norm(node: Node, source: SsdLayer, *statistics: Array) -> SsdLayer:
    if node.attribute("is_training", Value(b=True)).b:
        raise ValueError("it is in training mode")
    gamma, beta, mean, variance = (_per_channel(v, _feature_map(source)) for v in statistics)
    scale = gamma / np.sqrt(variance + node.attribute("epsilon", Value(f=1e-4)).f)
    return _fold(node, source, scale, beta - mean * scale)


def _spatial(node: Node, key: str) -> list[int]:
    batch, height, width, channels = node.attribute(key).list.i or (1, 1, 1, 1)
    if (batch, channels) != (1, 1) or not 0 < min(height, width) <= max(height, width) < 1024:
        raise ValueError(f"its {key} are not supported")
    return [height, width]


def _sliding_window(
    node: Node, source: SsdLayer, window: Sequence[int]
) -> tuple[tuple[int, ...], dict[str, Any]]:
    """The height and width that a sliding window leaves, and its ONNX attributes."""
    if (padding := node.attribute("padding").s) not in (b"SAME", b"VALID"):
        raise ValueError("only SAME and VALID padding are supported")
    strides, dilations = _spatial(node, "strides"), _spatial(node, "dilations")
    sides, before, after = [], [], []
    for side, taps, stride, dilation in zip(
        _feature_map(source).shape[1:], window, strides, dilations, strict=True
    ):
        reach = (taps - 1) * dilation + 1
        pad = max(reach - (side % stride or stride), 0) if padding == b"SAME" else 0
        sides.append((side + pad - reach) // stride + 1)
        before.append(pad // 2)
        after.append(pad - pad // 2)
    if min(*sides, *window) < 1:
        raise ValueError("its window does not fit the feature map")
    attributes = {"kernel_shape": list(window), "strides": strides, "pads": before + after}
    return tuple(sides), attributes | ({"dilations": dilations} if dilations != [1, 1] else {})


def _convolution(node: Node, source: SsdLayer, kernel: Array) -> SsdLayer:
    height, width, channels, filters = _array(kernel).shape
    sides, attributes = _sliding_window(node, source, (height, width))
    if channels != source.shape[0] or not filters:
        raise ValueError(f"its kernel {kernel.shape} does not fit {source.shape[0]} channels")
    if node.op == "DepthwiseConv2dNative":
        filters *= channels
        kernel = kernel.reshape(height, width, 1, filters)
        attributes["group"] = channels
    affine = (np.ones(filters), np.zeros(filters))
    kernel = kernel.transpose(3, 2, 0, 1)
    return SsdLayer(node.name, "Conv", (filters, *sides), (source,), attributes, kernel, affine)


def _pool(node: Node, source: SsdLayer) -> SsdLayer:
    sides, attributes = _sliding_window(node, source, _spatial(node, "ksize"))
    op = "MaxPool" if node.op == "MaxPool" else "AveragePool"
    return SsdLayer(node.name, op, (source.shape[0], *sides), (source,), attributes)


def _pad(node: Node, source: SsdLayer, amounts: Array) -> SsdLayer:
    batch, (top, bottom), (left, right), depth = _array(amounts).astype(int).tolist()
    if any(batch + depth) or amounts.min() < 0:
        raise ValueError("only height and width can be padded")
    channels, height, width = _feature_map(source).shape
    shape = (channels, top + height + bottom, left + width + right)
    pads = [0, 0, top, left, 0, 0, bottom, right]
    return SsdLayer(node.name, "Pad", shape, (source,), {"pads": pads})


def _concat(node: Node, *inputs: SsdLayer | Array) -> SsdLayer:
    parts = tuple(map(_feature_map, inputs[:-1]))
    if _array(inputs[-1]).item() not in (3, -1) or len({part.shape[1:] for part in parts}) != 1:
        raise ValueError("only maps of one size can be joined, and on their channels")
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return SsdLayer(node.name, "Concat", shape, parts, {"axis": 1})


def _activation(node: Node, source: SsdLayer) -> SsdLayer:
    return SsdLayer(node.name, node.op, source.shape, (source,))


_READERS: dict[str, Callable[..., SsdLayer]] = {
    "Identity": lambda _, source: source,
    "Pad": _pad,
    "ConcatV2": _concat,
    **dict.fromkeys(ARITHMETIC, _arithmetic),
    **dict.fromkeys(("Conv2D", "DepthwiseConv2dNative"), _convolution),
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _batch_norm),
    **dict.fromkeys(("MaxPool", "AvgPool"), _pool),
    **dict.fromkeys(("Relu", "Relu6", "Sigmoid"), _activation),
}
