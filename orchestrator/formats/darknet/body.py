"""The layers of a darknet network as ONNX nodes that every TensorRT reads, up to its heads."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from orchestrator.formats.darknet.layers import (
    INPUT,
    Convolution,
    DarknetLayer,
    DarknetNetwork,
    MaxPool,
    RouteLayer,
    Upsample,
)
from orchestrator.formats.darknet.weights import WeightsFile
from orchestrator.graph.builder import GraphBuilder

INPUT_NAME = "input"


def add_body(graph: GraphBuilder, network: DarknetNetwork, weights: Path, batch: int) -> list[str]:
    """Add the input and every layer that a head needs, and return each head's input."""
    image = graph.input(INPUT_NAME, (batch, *network.input))
    body = _Body(graph, network, WeightsFile(weights, network), batch, {INPUT: image})
    for layer in _needed_layers(network):
        body.add(layer)
    return [body.tensors[head.index] for head in network.heads]


def _needed_layers(network: DarknetNetwork) -> list[DarknetLayer]:
    needed = {head.index for head in network.heads}
    for layer in reversed(network.layers):
        if layer.index in needed:
            needed.update(layer.sources)
    return [layer for layer in network.layers if layer.index in needed]


@dataclass
class _Body:
    graph: GraphBuilder
    network: DarknetNetwork
    weights: WeightsFile
    batch: int
    tensors: dict[int, str]
    """The output of each layer added so far, by the layer's index."""

    def add(self, layer: DarknetLayer) -> None:
        result = self._compute(layer, [self.tensors[index] for index in layer.sources])
        activate = _ACTIVATIONS[layer.activation]
        self.tensors[layer.index] = activate(_Formula(self.graph, layer.name), result)

    def _compute(self, layer: DarknetLayer, inputs: list[str]) -> str:
        match layer:
            case Convolution():
                return self._convolution(layer, inputs[0])
            case MaxPool(size=size, strides=strides, pads=pads):
                window = {"kernel_shape": [size, size], "strides": strides, "pads": pads}
                return self.graph.node("MaxPool", inputs, layer.name, **window)
            case RouteLayer():
                return self._route(layer, inputs)
            case Upsample():
                return self._upsample(layer, inputs[0])
            case DarknetLayer(kind="reorg" | "reorg3d"):
                return self._reorg(layer, inputs[0])
            case DarknetLayer(kind="shortcut"):
                return self._shortcut(layer, inputs)
            case DarknetLayer(kind="sam" | "scale_channels"):
                return self.graph.node("Mul", inputs, layer.name)
            case DarknetLayer(kind="avgpool"):
                return self.graph.node("GlobalAveragePool", inputs, layer.name)
        return inputs[0]  # [dropout] does nothing at inference, and [yolo] is decoded later.

    def _convolution(self, layer: Convolution, source: str) -> str:
        kernel = self.graph.weight(f"{layer.name}.kernel", self.weights.kernel(layer))
        bias = self.graph.weight(f"{layer.name}.bias", self.weights.bias(layer))
        return self.graph.node(
            "Conv",
            [source, kernel, bias],
            layer.name,
            kernel_shape=layer.kernel_shape[2:],
            strides=layer.strides,
            pads=[layer.padding] * 4,
            dilations=[layer.dilation] * 2,
            group=layer.groups,
        )

    def _route(self, layer: RouteLayer, inputs: list[str]) -> str:
        if layer.groups > 1:
            for number, index in enumerate(layer.sources):
                share = self.network.shape_of(index).channels // layer.groups
                start = share * layer.group_id
                name = layer.name if len(inputs) == 1 else f"{layer.name}_group{number}"
                inputs[number] = self.graph.slice(inputs[number], 1, start, start + share, name)
        if len(inputs) == 1:
            return inputs[0]
        return self.graph.node("Concat", inputs, layer.name, axis=1)

    def _shortcut(self, layer: DarknetLayer, inputs: list[str]) -> str:
        total, channels = inputs[0], layer.shape.channels
        for number in range(1, len(inputs)):
            name = layer.name if number == len(inputs) - 1 else f"{layer.name}_sum{number}"
            addend = inputs[number]
            available = self.network.shape_of(layer.sources[number]).channels
            if available > channels:
                addend = self.graph.slice(addend, 1, 0, channels, f"{name}_overlap")
            if available >= channels:
                total = self.graph.node("Add", [total, addend], name)
            else:
                overlap = self.graph.slice(total, 1, 0, available, f"{name}_overlap")
                rest = self.graph.slice(total, 1, available, channels, f"{name}_rest")
                added = self.graph.node("Add", [overlap, addend], f"{name}_added")
                total = self.graph.node("Concat", [added, rest], name, axis=1)
        return total

    def _upsample(self, layer: Upsample, source: str) -> str:
        if layer.scale != 1:
            scale = self.graph.constant(f"{layer.name}.scale", [[[[layer.scale]]]])
            source = self.graph.node("Mul", [source, scale], f"{layer.name}_scaled")
        return self.graph.upsample_nearest(source, layer.stride, layer.name)

    def _reorg(self, layer: DarknetLayer, source: str) -> str:
        channels, height, width = self.network.shape_of(layer.sources[0])
        step = height // layer.shape.height
        if layer.kind == "reorg":
            # YOLOv2's reorg reads its input as if it had fewer, larger planes. Weights rely on it.
            blocks = (channels // step**2, height, step, width, step)
        else:
            blocks = (channels, height // step, step, width // step, step)
        split = self.graph.reshape(source, (self.batch, *blocks), f"{layer.name}_blocks")
        moved = self.graph.node(
            "Transpose", [split], f"{layer.name}_moved", perm=[0, 3, 5, 1, 2, 4]
        )
        return self.graph.reshape(moved, (self.batch, *layer.shape), layer.name)


@dataclass
class _Formula:
    """Adds nodes named `<layer>_<suffix>`, as existing calibration caches name them."""

    graph: GraphBuilder
    layer: str

    def __call__(self, op: str, suffix: str, *operands: str | float, **attributes: object) -> str:
        name = f"{self.layer}_{suffix}"
        inputs = [
            operand
            if isinstance(operand, str)
            # Old parsers broadcast only between tensors of one rank.
            else self.graph.constant(f"{name}.constant", [[[[operand]]]])
            for operand in operands
        ]
        return self.graph.node(op, inputs, name, **attributes)

    def clip(self, x: str, low: float, high: float) -> str:
        return self.graph.clip(x, low, high, f"{self.layer}_clip")


def _leaky(f: _Formula, x: str, slope: float = 0.1) -> str:
    return f("LeakyRelu", "lrelu", x, alpha=slope)


def _mish(f: _Formula, x: str) -> str:
    return f("Mul", "mish", x, f("Tanh", "tanh", f("Softplus", "softplus", x)))


def _hard_mish(f: _Formula, x: str) -> str:
    return f("Mul", "mish", x, f("Add", "gate", f("Mul", "half", f.clip(x, -2, 0), 0.5), 1.0))


def _gelu(f: _Formula, x: str) -> str:
    square = f("Mul", "cubic", f("Mul", "square", x, x), 2 * 0.035677)
    inner = f("Mul", "inner", x, f("Add", "factor", square, 2 * 0.797885))
    return f("Mul", "gelu", x, f("Sigmoid", "sigmoid", inner))  # (1 + tanh(y)) / 2 = sigmoid(2y)


def _soft_clip(f: _Formula, x: str, low: float, high: float, inside: float, outside: float) -> str:
    """A line through the origin, of slope `inside` from `low` to `high` and `outside` beyond."""
    steep = f("Mul", "steep", f.clip(x, low, high), inside - outside)
    return f("Add", "line", steep, f("Mul", "shallow", x, outside))


def _stair(f: _Formula, x: str) -> str:
    step = f("Floor", "step", f("Mul", "half", x, 0.5))
    beyond = f("Sub", "beyond", f("Sub", "rest", x, f("Mul", "even", step, 2.0)), 1.0)
    return f("Add", "stair", step, f("Relu", "rise", beyond))


def _normalise_channels(f: _Formula, parts: str) -> str:
    if f.graph.opset < 13:
        total = f("ReduceSum", "sum", parts, axes=[1])
    else:
        total = f("ReduceSum", "sum", parts, f.graph.constant(f"{f.layer}_sum.axes", [1], "int64"))
    return f("Div", "share", parts, f("Add", "total", total, 1e-4))


def _stable_softmax(f: _Formula, x: str) -> str:
    lowered = f("Sub", "lowered", x, f("ReduceMax", "max", x, axes=[1]))
    return _normalise_channels(f, f("Exp", "exp", lowered))


_ACTIVATIONS: dict[str, Callable[[_Formula, str], str]] = {
    "linear": lambda f, x: x,
    "leaky": _leaky,
    "revleaky": _leaky,
    "relie": lambda f, x: _leaky(f, x, 0.01),
    "ramp": lambda f, x: f("Mul", "ramp", _leaky(f, x, 0.1 / 1.1), 1.1),
    "relu": lambda f, x: f("Relu", "relu", x),
    "relu6": lambda f, x: f.clip(x, 0, 6),
    "hardtan": lambda f, x: f.clip(x, -1, 1),
    "logistic": lambda f, x: f("Sigmoid", "lgx", x),
    "loggy": lambda f, x: f("Tanh", "tanh", f("Mul", "half", x, 0.5)),
    "tanh": lambda f, x: f("Tanh", "tanh", x),
    "elu": lambda f, x: f("Elu", "elu", x),
    "selu": lambda f, x: f("Selu", "selu", x, alpha=1.6732, gamma=1.0507),
    "gelu": _gelu,
    "swish": lambda f, x: f("Mul", "swish", x, f("Sigmoid", "sigmoid", x)),
    "mish": _mish,
    "hard_mish": _hard_mish,
    "plse": lambda f, x: f("Add", "plse", _soft_clip(f, x, -4, 4, 0.125, 0.01), 0.5),
    "lhtan": lambda f, x: _soft_clip(f, x, 0, 1, 1, 0.001),
    "stair": _stair,
    "normalize_channels": lambda f, x: _normalise_channels(f, f("Relu", "relu", x)),
    "normalize_channels_softmax": lambda f, x: _normalise_channels(f, f("Exp", "exp", x)),
    "normalize_channels_softmax_maxval": _stable_softmax,
}
