"""The nodes from a network's outputs to scored boxes. They do what the runtime's `Decoder` does."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from onnx import TensorProto

from orchestrate_runtime.decoding import MAX_LOG_SIZE, Decoder, yolox_cells
from orchestrate_runtime.detections import Box
from orchestrator.arrays import Array
from orchestrator.end_to_end.nodes import Nodes
from orchestrator.graph.graph import TensorSpec
from orchestrator.options import Size


@dataclass(frozen=True)
class Candidates:
    """Tensors of (batch, rows, values). Places are in the pixels of the engine's input."""

    batch: int
    rows: int
    boxes: str
    scores: str
    classes: str
    extras: str | None = None
    """Mask coefficients, keypoints, or the corners of an oriented box."""
    extra_values: int = 0


def decode(
    n: Nodes,
    decoder: Decoder,
    outputs: Sequence[TensorSpec],
    batch: int,
    size: Size,
    network_box: Box,
) -> Candidates:
    """`outputs` make the decoder's table. `network_box` is where the network's input lies."""
    table, rows, width = _table(n, decoder, outputs, batch)
    task, end = decoder.task, width - decoder.task.values
    factors = [n.slice(table, column, column + 1) for column in decoder.score_columns]
    if decoder.class_column is None:
        best, classes = _best_class(n, decoder, table, end)
        factors.append(best)
    else:
        classes = n.slice(table, decoder.class_column, decoder.class_column + 1)
    scores = reduce(lambda a, b: n("Mul", a, b), factors)

    corner = np.array(network_box[:2])
    scale = (np.array(network_box[2:]) - corner) / (size if decoder.in_pixels else 1)

    def moved(source: str, factor: Array, shift: Array) -> str:
        source = n("Mul", source, factor) if (factor != 1).any() else source
        return n("Add", source, shift) if shift.any() else source

    if task.kind == "angle":
        corners = moved(_corners(n, table, width), np.tile(scale, 4), np.tile(corner, 4))
        points = n.reshape(corners, batch, rows, 4, 2)
        ends = n("Concat", n.reduce("ReduceMin", points), n.reduce("ReduceMax", points), axis=2)
        return Candidates(batch, rows, n.reshape(ends, batch, rows, 4), scores, classes, corners, 8)
    boxes = moved(_boxes(n, decoder, table, rows, size), np.tile(scale, 2), np.tile(corner, 2))
    found = Candidates(batch, rows, boxes, scores, classes)
    if not task.kind:
        return found
    extras = n.slice(table, end, width)
    if task.kind == "keypoints":
        extras = moved(
            extras,
            np.resize([*scale, 1][: task.per_keypoint], task.values),
            np.resize([*corner, 0][: task.per_keypoint], task.values),
        )
    return replace(found, extras=extras, extra_values=task.values)


def table_shape(decoder: Decoder, shapes: Sequence[Sequence[int]]) -> tuple[int, int]:
    """The rows and columns for outputs of these shapes, which have no batch axis."""
    if decoder.row_length:
        return math.prod(shapes[0]) // decoder.row_length, decoder.row_length
    rows = shapes[0][decoder.is_transposed]
    return rows, sum(math.prod(shape) // rows for shape in shapes)


def item_shapes(outputs: Sequence[TensorSpec]) -> Mapping[str, list[int]]:
    return {spec.name: [side or 0 for side in spec.shape[1:]] for spec in outputs}


def as_float(n: Nodes, spec: TensorSpec) -> str:
    return spec.name if spec.dtype == "float32" else n("Cast", spec.name, to=TensorProto.FLOAT)


def _table(
    n: Nodes, decoder: Decoder, outputs: Sequence[TensorSpec], batch: int
) -> tuple[str, int, int]:
    rows, width = table_shape(decoder, list(item_shapes(outputs).values()))
    parts = [as_float(n, spec) for spec in outputs]
    if decoder.is_transposed:
        return n("Transpose", parts[0], perm=[0, 2, 1]), rows, width
    return n.join([n.reshape(part, batch, rows, -1) for part in parts]), rows, width


def _best_class(n: Nodes, decoder: Decoder, table: str, end: int) -> tuple[str, str]:
    scores, classes = n.slice(table, decoder.first_class, end), end - decoder.first_class
    if decoder.activation == "softmax":
        classes -= 1
        scores = n.slice(n("Softmax", scores, axis=2), 0, classes)
    best = n.reduce("ReduceMax", scores)
    # TensorRT's ArgMax may pick any of several equal classes. This gives the first, as numpy does.
    penalty = n("Mul", n("Floor", n("Sub", scores, best)), classes)
    first = n("Abs", n.reduce("ReduceMax", n("Sub", penalty, np.arange(classes))))
    return n("Sigmoid", best) if decoder.activation == "sigmoid" else best, first


def _boxes(n: Nodes, decoder: Decoder, table: str, rows: int, size: Size) -> str:
    start, form = decoder.box_column, decoder.box_form
    if form == "corners":
        boxes = n.slice(table, start, start + 4)
        return n.clip(boxes, 0, 1) if decoder.clips else boxes
    first, second = n.slice(table, start, start + 2), n.slice(table, start + 2, start + 4)
    if form == "corner":
        return n.join([first, n("Add", first, second)])
    if form == "cell":
        cells = yolox_cells(rows, size)[None]
        first = n("Mul", n("Add", first, cells[..., :2]), cells[..., 2:])
        second = n("Mul", n("Exp", n("Min", second, MAX_LOG_SIZE)), cells[..., 2:])
    half = n("Mul", second, 0.5)
    return n.join([n("Sub", first, half), n("Add", first, half)])


def _corners(n: Nodes, table: str, width: int) -> str:
    angle, centre = n.slice(table, width - 1, width), n.slice(table, 0, 2)
    cos, sin = n("Mul", n("Cos", angle), 0.5), n("Mul", n("Sin", angle), 0.5)
    along = n("Mul", n.join([cos, sin]), n.slice(table, 2, 3))
    across = n("Mul", n.join([n("Neg", sin), cos]), n.slice(table, 3, 4))
    front, back = n("Add", centre, along), n("Sub", centre, along)
    ends = (("Add", front), ("Sub", front), ("Sub", back), ("Add", back))
    return n.join([n(op, end, across) for op, end in ends])
