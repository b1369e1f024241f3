"""The layers that INT8 applies to: weighted nodes, each with the pointwise nodes that follow it."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from onnx import NodeProto

from orchestrator.graph.topology import Topology

MOVING_OPS = frozenset(
    {"Cast", "Concat", "DepthToSpace", "Dropout", "Flatten", "Identity", "MaxPool", "Pad"}
    | {"Reshape", "Resize", "Slice", "SpaceToDepth", "Split", "Squeeze", "Transpose"}
    | {"Unsqueeze", "Upsample"}
)
"""They only move values about, so an output can use its inputs' scale."""

_FUSED_OPS = frozenset({"Add", "BatchNormalization", "Clip", "Relu"})
"""Every TensorRT computes these inside the convolution, before it rounds the result."""

_POINTWISE_OPS = _FUSED_OPS | frozenset(
    {"Div", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Max", "Min", "Mish", "Mul", "PRelu"}
    | {"Selu", "Sigmoid", "Softplus", "Sub", "Sum", "Tanh"}
)
_WIDE_CHANNELS = 16
_WORK_PER_VALUE = 100  # Rounding and activating a value takes about as long as this many products.


@dataclass
class QuantisableLayer:
    node: NodeProto
    tensors: list[str]
    """The outputs of `node` and of the pointwise nodes after it."""
    stored: list[str] = field(default_factory=list)
    """Those that are written to memory, and so are rounded when the layer runs in INT8."""

    @property
    def name(self) -> str:
        return self.tensors[0]

    @property
    def input(self) -> str:
        return str(self.node.input[0])


def find_layers(topology: Topology) -> list[QuantisableLayer]:
    """The layers that can run in INT8, in the graph's order."""
    layers: list[QuantisableLayer] = []
    owners: dict[str, int] = {}
    for node in topology.nodes:
        output, sources = node.output[0], topology.sources(node)
        if output in topology.graph.fp32_tensors:
            continue
        if topology.is_weighted(node) and topology.constants[node.input[1]].dtype == "float32":
            owners[output] = len(layers)
            layers.append(QuantisableLayer(node, [output]))
        elif node.op_type in _POINTWISE_OPS and (known := owners.keys() & sources):
            owners[output] = max(owners[name] for name in known)
            layers[owners[output]].tensors.append(output)
    for layer in layers:
        layer.stored = _stored_tensors(layer, topology)
    return layers


def needed_scales(layers: list[QuantisableLayer]) -> list[str]:
    """The tensors without whose scales some layer could not run in INT8."""
    return list(dict.fromkeys(name for layer in layers for name in (layer.input, *layer.stored)))


def head_layers(topology: Topology) -> list[str]:
    """The layers that feed the decode. One scale would have to span their scores' logits, which
    leaves the box offsets beside them only a few steps."""
    decode = topology.graph.fp32_tensors
    return [
        layer.name
        for layer in find_layers(topology)
        if any(n.output[0] in decode for name in layer.stored for n in topology.consumers[name])
    ]


def pinned_tensors(
    topology: Topology, layers: list[QuantisableLayer], pinned: Collection[str]
) -> list[str]:
    """The tensors to keep in FP16 for the layers named in `pinned`, with the pools and routes that
    only they feed, where TensorRT could otherwise round their results to INT8."""
    tensors = {name for layer in layers if layer.name in pinned for name in layer.tensors}
    for node in topology.nodes:
        sources = topology.sources(node)
        moves = node.op_type in ("Concat", "MaxPool", "Resize", "Slice", "Split", "Upsample")
        if moves and sources and tensors.issuperset(sources):
            tensors.update(set(node.output) - topology.graph.fp32_tensors)
    return [name for name in topology.producers if name in tensors]


def wide_convolutions(
    topology: Topology, layers: list[QuantisableLayer], pinned: Collection[str]
) -> list[str]:
    """The convolutions to demand in INT8. Left to itself TensorRT chooses by timing, which for
    small layers is noise. Narrow and depthwise ones, often faster in FP16, stay its choice."""
    return [
        layer.name
        for layer in layers
        if layer.node.op_type == "Conv"
        and layer.name not in pinned
        and topology.constants[layer.node.input[1]].shape[1] >= _WIDE_CHANNELS
    ]


def work_per_image(topology: Topology, layers: list[QuantisableLayer], input_values: int) -> int:
    """Roughly what simulating one image costs, in multiplications."""
    total = 1
    for layer in layers:
        shape = topology.shapes.get(layer.name, (1, None))[1:]
        values = math.prod(side or 0 for side in shape) or input_values // 16
        kernel = topology.constants[layer.node.input[1]].shape
        total += values * (math.prod(kernel[1:]) + _WORK_PER_VALUE)
    return total


def _stored_tensors(layer: QuantisableLayer, topology: Topology) -> list[str]:
    end = layer.name
    while len(readers := topology.consumers[end]) == 1 and readers[0].output[0] in layer.tensors:
        if readers[0].op_type not in _FUSED_OPS:
            break
        end = readers[0].output[0]
    leaving = [
        name
        for name in layer.tensors
        if any(reader.output[0] not in layer.tensors for reader in topology.consumers[name])
    ]
    return list(dict.fromkeys([end, *leaving]))
