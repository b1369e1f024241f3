"""A darknet network as an ONNX graph: its layers, then the decode or the plugin's description."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.arrays import Array
from orchestrator.formats.darknet.activations import FORMULAS, Formula
from orchestrator.formats.darknet.layers import (
    INPUT,
    Convolution,
    DarknetLayer,
    DarknetNetwork,
    MaxPool,
    RouteLayer,
    Upsample,
    YoloLayer,
)
from orchestrator.formats.darknet.weights import WeightsFile
from orchestrator.graph.builder import GraphBuilder
from orchestrator.graph.graph import Graph

INPUT_NAME = "input"
OUTPUT_NAME = "detections"
ROW_LENGTH = 7


def to_onnx(
    network: DarknetNetwork, weights: Path, batch: int, opset: int, *, plugin: bool, fused: bool
) -> Graph:
    """`fused` uses a Where, which makes TensorRT 8.5 compile the whole decode as one layer."""
    graph = GraphBuilder("darknet", opset)
    image = graph.input(INPUT_NAME, (batch, *network.input))
    body = _Body(graph, network, WeightsFile(weights, network), batch, {INPUT: image})
    for layer in _needed_layers(network):
        body.add(layer)
    heads = {head: body.tensors[head.index] for head in network.heads}
    if plugin:
        return graph.finish(_add_plugin_outputs(graph, network, heads, batch))
    with graph.in_fp32():
        _add_decode(graph, network, heads, batch, fused)
    return graph.finish()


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
        activate = FORMULAS[layer.activation]
        self.tensors[layer.index] = activate(Formula(self.graph, layer.name), result)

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
        return inputs[0]  # [dropout] does nothing at inference, and a head is decoded later.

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


def _add_decode(
    graph: GraphBuilder,
    network: DarknetNetwork,
    inputs: dict[YoloLayer, str],
    batch: int,
    fused: bool,
) -> None:
    """Add `detections`, whose rows are ordered by head, anchor, cell row and cell column.

    A row is left, top, width, height, objectness, class and class probability.
    """
    tables = {head: _as_table(graph, head, source, batch) for head, source in inputs.items()}
    # Launching a kernel costs more than its work here, so similar heads are decoded together.
    decoded = []
    for _, group in groupby(network.heads, lambda h: (h.classes, h.new_coords, h.softmax)):
        heads = list(group)
        table = _join(graph, [tables[head] for head in heads], f"{heads[0].name}_joined")
        decoded.append(_decode(graph, table, heads, network, fused))
    columns = _join(graph, decoded, "decode_columns")
    rows = graph.node("Transpose", [columns], "decode_rows", perm=[0, 2, 1])
    shape = (batch, ROW_LENGTH * sum(head.rows for head in network.heads), 1, 1)
    graph.output(graph.reshape(rows, shape, OUTPUT_NAME), shape)


def _add_plugin_outputs(
    graph: GraphBuilder, network: DarknetNetwork, inputs: dict[YoloLayer, str], batch: int
) -> dict[str, Any]:
    """End the graph at the heads, and describe the plugin layers for the builder to append."""
    layers = []
    for head, source in inputs.items():
        graph.output(source, (batch, *head.shape))
        integers = {
            "yoloWidth": head.shape.width,
            "yoloHeight": head.shape.height,
            "inputMultiplier": network.input.width // head.shape.width,
            "newCoords": int(head.new_coords),
            "numClasses": head.classes,
            "numAnchors": len(head.anchors),
        }
        anchors = [side for anchor in head.anchors for side in anchor]
        layers.append(
            {
                "plugin": "YoloLayer_TRT",
                "version": "1",
                "input": source,
                "int32": {name: [value] for name, value in integers.items()},
                "float32": {"anchors": anchors, "scaleXY": [head.scale_xy]},
            }
        )
    return {"output": OUTPUT_NAME, "layers": layers}


def _as_table(graph: GraphBuilder, head: YoloLayer, source: str, batch: int) -> str:
    """A head's output as (batch, 5 + classes, rows)."""
    fields = 5 + head.classes
    by_anchor = (batch, len(head.anchors), fields, head.shape.height * head.shape.width)
    split = graph.reshape(source, by_anchor, f"{head.name}_by_anchor")
    by_field = graph.node("Transpose", [split], f"{head.name}_by_field", perm=[0, 2, 1, 3])
    return graph.reshape(by_field, (batch, fields, head.rows), f"{head.name}_table")


def _join(graph: GraphBuilder, tables: list[str], name: str) -> str:
    return tables[0] if len(tables) == 1 else graph.node("Concat", tables, name, axis=2)


def _decode(
    graph: GraphBuilder, table: str, heads: list[YoloLayer], network: DarknetNetwork, fused: bool
) -> str:
    prefix, classes, new_coords = heads[0].name, heads[0].classes, heads[0].new_coords

    def node(op: str, name: str, *operands: str | Array, **attributes: Any) -> str:
        name = f"{prefix}_{name}"
        inputs = [
            o if isinstance(o, str) else graph.constant(f"{name}.{n}", o)
            for n, o in enumerate(operands)
        ]
        return graph.node(op, inputs, name, **attributes)

    def field(name: str, start: int, stop: int) -> str:
        return graph.slice(table, 1, start, stop, f"{prefix}_raw_{name}")

    def probability(name: str, source: str) -> str:
        return source if new_coords else node("Sigmoid", name, source)

    cell, corner, anchor = np.concatenate([_geometry(head, network) for head in heads], axis=-1)
    raw_size = field("size", 2, 4)
    if new_coords:
        size = node("Mul", "size", node("Mul", "growth", raw_size, raw_size), 4 * anchor)
    else:
        size = node("Mul", "size", node("Exp", "growth", raw_size), anchor)
    shift = node("Mul", "shift", probability("position", field("position", 0, 2)), cell)
    half_size = node("Mul", "half_size", size, np.full((1, 1, 1), 0.5))
    left_top = node("Sub", "left_top", node("Add", "centre", shift, corner), half_size)
    objectness = probability("objectness", field("objectness", 4, 5))

    # TensorRT's ArgMax may pick any of several equal classes, and FP16 makes ties common.
    scores = field("classes", 5, 5 + classes)
    best = node("ReduceMax", "best", scores, axes=[1])
    ids = np.arange(classes).reshape(1, -1, 1)
    if fused:
        is_best = node("Equal", "is_best", scores, best)
        ranks = node("Where", "ranks", is_best, ids, np.full((1, 1, 1), classes - 1))
        class_id = node("ReduceMin", "class", ranks, axes=[1])
    else:  # The same with no booleans: every class but the best is pushed below them all.
        # No huge factor can do it: TensorRT 7 fails on a weight that FP16 cannot represent.
        behind = node("Floor", "behind", node("Sub", "gap", scores, best))
        penalty = node("Mul", "penalty", behind, np.full((1, 1, 1), classes))
        top_rank = node("ReduceMax", "top_rank", node("Sub", "ranks", penalty, ids), axes=[1])
        class_id = node("Abs", "class", top_rank)

    if heads[0].softmax:  # Only the best class's share is needed, and its own power is 1.
        powers = node("Exp", "powers", node("Sub", "exponents", scores, best))
        total = graph.reduce_sum(powers, [1], f"{prefix}_total")
        class_probability = node("Div", "class_probability", np.ones((1, 1, 1)), total)
    else:
        class_probability = probability("class_probability", best)

    fields = (left_top, size, objectness, class_id, class_probability)
    return node("Concat", "columns", *fields, axis=1)


def _geometry(head: YoloLayer, network: DarknetNetwork) -> Array:
    """For each row's x and y, as fractions of the input: its cell's size, corner and anchor."""
    _, height, width = head.shape
    anchor_index, row, column = np.indices((len(head.anchors), height, width)).reshape(3, -1)
    grid = np.array([[width], [height]])
    cell = np.broadcast_to(head.scale_xy / grid, (2, head.rows))
    corner = (np.array([column, row]) - (head.scale_xy - 1) / 2) / grid
    anchor = (np.array(head.anchors) / (network.input.width, network.input.height))[anchor_index].T
    return np.array([cell, corner, anchor])[:, np.newaxis]
