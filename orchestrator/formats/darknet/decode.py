"""Turning the heads' raw outputs into `detections`, with plain operators or with the plugin.

A row is left, top, width, height, objectness, class and class probability. Rows are ordered by
head, anchor, cell row and cell column.
"""

from itertools import groupby
from typing import Any

import numpy as np

from orchestrator.arrays import Array
from orchestrator.formats.darknet.layers import DarknetNetwork, YoloLayer
from orchestrator.graph.builder import GraphBuilder

OUTPUT_NAME = "detections"
ROW_LENGTH = 7


def add_decode(
    graph: GraphBuilder, network: DarknetNetwork, inputs: list[str], batch: int, *, fused: bool
) -> None:
    """`fused` uses a Where, which makes TensorRT 8.5 compile the whole decode as one layer."""
    with graph.in_fp32():
        tables = {
            head: _as_table(graph, head, source, batch)
            for head, source in zip(network.heads, inputs, strict=True)
        }
        # Launching a kernel costs more than its work here, so similar heads are decoded together.
        decoded = []
        for _, group in groupby(network.heads, lambda head: (head.classes, head.new_coords)):
            heads = list(group)
            table = _join(graph, [tables[head] for head in heads], f"{heads[0].name}_joined")
            decoded.append(_decode(graph, table, heads, network, fused))
        columns = _join(graph, decoded, "decode_columns")
        rows = graph.node("Transpose", [columns], "decode_rows", perm=[0, 2, 1])
        shape = (batch, ROW_LENGTH * sum(head.rows for head in network.heads), 1, 1)
        graph.output(graph.reshape(rows, shape, OUTPUT_NAME), shape)


def add_plugin_outputs(
    graph: GraphBuilder, network: DarknetNetwork, inputs: list[str], batch: int
) -> dict[str, Any]:
    """End the graph at the heads, and describe the plugin layers for the builder to append."""
    layers = []
    for head, source in zip(network.heads, inputs, strict=True):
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

    fields = (left_top, size, objectness, class_id, probability("class_probability", best))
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
