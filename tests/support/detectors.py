"""The trained shapes detector, with its rows rewritten as each exporter lays them out."""

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

from tests.support.shapes import shapes_model

SIDE, ROWS, BEST = 128, 640, 50
NAMES = ("circle", "square", "triangle")
ANGLE = 0.3

_CONSTANTS = {
    "by_row": [1, ROWS, 7],
    "columns": [2, 2, 1, 1, 1],
    "last": [2],
    "best": [BEST],
    "side": np.float32(SIDE),
    "half": np.float32(0.5),
    "zero": np.float32(0),
    "one": np.float32(1),
    "tiny": np.float32(1e-4),
    "ids": np.arange(3, dtype=np.float32),
    "angle": np.float32(ANGLE),
    "grey": np.float32(0.5),
    "mix": np.float32([4, -2, 1]),
    "by_rank": [BEST],
}
# Each tensor is 1 x ROWS x values. `picks` are the positions of the best rows.
_FIELDS = """
    rows = Reshape(detections, by_row)
    corner, sides, objectness, class, probability = Split<axis=2>(rows, columns)
    halves = Mul(sides, half)
    centre = Add(corner, halves)
    far = Add(corner, sides)
    fractions = Concat<axis=2>(centre, sides)
    pixels = Mul(fractions, side)
    edges = Concat<axis=2>(corner, far)
    corners = Mul(edges, side)
    score = Mul(objectness, probability)
    gap = Sub(class, ids)
    distance = Abs(gap)
    is_class = Less(distance, half)
    scores = Where(is_class, score, zero)
    chances = Where(is_class, probability, zero)
    zeros = Mul(score, zero)
    angles = Add(zeros, angle)
    coefficients = Add(zeros, mix)
    near_pixels = Mul(corner, side)
    far_pixels = Mul(far, side)
    points = Concat<axis=2>(near_pixels, score, far_pixels, score)
    pooled = AveragePool<kernel_shape=[4,4], strides=[4,4]>(input)
    output1 = Sub(pooled, grey)
    flat = Squeeze(score, last)
    highest, ranks = TopK(flat, best)
    picks = Reshape(ranks, by_rank)
    some = Add(scores, tiny)
    logs = Log(some)
    rest = Sub(one, scores)
    other = Add(rest, tiny)
    other_logs = Log(other)
    none = ReduceMin<axes=[2]>(other_logs)
"""


def _columns(*parts):
    return f"table = Concat<axis=2>({', '.join(parts)}) output0 = Transpose<perm=[0,2,1]>(table)"


def _best_rows(*parts):
    return f"table = Concat<axis=2>({', '.join(parts)}) output0 = Gather<axis=1>(table, picks)"


_ONE, _TWO = ["output0"], ["output0", "output1"]
# By layout: the nodes, the outputs, and the task in the metadata.
TAILS = {
    "yolov5": ("output0 = Concat<axis=2>(pixels, objectness, chances)", _ONE, ""),
    "yolov8": (_columns("pixels", "scores"), _ONE, "detect"),
    "segment": (_columns("pixels", "scores", "coefficients"), _TWO, "segment"),
    "pose": (_columns("pixels", "scores", "points"), _ONE, "pose"),
    "oriented": (_columns("pixels", "scores", "angles"), _ONE, "obb"),
    "end_to_end": (_best_rows("corners", "score", "class"), _ONE, "detect"),
    "end_to_end_segment": (
        _best_rows("corners", "score", "class", "coefficients"),
        _TWO,
        "segment",
    ),
    "end_to_end_pose": (_best_rows("corners", "score", "class", "points"), _ONE, "pose"),
    "end_to_end_oriented": (_best_rows("pixels", "score", "class", "angles"), _ONE, "obb"),
    "rtdetr": (_best_rows("fractions", "score", "class"), _ONE, "detect"),
    "rtdetr_scores": ("output0 = Concat<axis=2>(fractions, scores)", _ONE, "detect"),
    "detr": (
        "logits = Concat<axis=2>(logs, none) pred_boxes = Identity(fractions)",
        ["logits", "pred_boxes"],
        None,
    ),
    "detr_sigmoid": (
        "dets = Identity(fractions) labels = Sub(logs, other_logs)",
        ["dets", "labels"],
        None,
    ),
    "detr_decoded": (
        """sizes = Cast<to=1>(orig_target_sizes)
        both = Concat<axis=1>(sizes, sizes)
        scaled = Mul(edges, both)
        boxes = Gather<axis=1>(scaled, picks)
        classes = Squeeze(class, last)
        chosen = Gather<axis=1>(classes, picks)
        labels = Cast<to=7>(chosen)
        best_scores = Identity(highest)""",
        ["labels", "boxes", "best_scores"],
        None,
    ),
}


def options_for(layout):
    """What a build of `write_detector`'s file needs. The network takes RGB / 255, stretched."""
    unscaled = {"preprocessing": {"mean": 0.0, "scale": 1 / 255}}
    return {"detr": {"preset": "detr", **unscaled}, "detr_sigmoid": unscaled}.get(layout, {})


def write_detector(path, layout, **metadata):
    """`metadata` amends what Ultralytics would write, and `None` leaves an entry out."""
    nodes, outputs, task = TAILS[layout]
    model = shapes_model().reference().to_proto()
    graph = model.graph
    tail = parser.parse_graph(f"tail (float[] detections) => (float[] y) {{ {_FIELDS} {nodes} }}")
    for node in graph.node:  # So that no name of the network's is also one of the tail's.
        for names in (node.input, node.output):
            names[:] = [n if n in ("input", "detections", "") else f"net/{n}" for n in names]
    for tensor in graph.initializer:
        tensor.name = f"net/{tensor.name}"
    needed, kept = set(outputs), []
    for node in reversed(tail.node):
        if needed.intersection(node.output):
            kept.insert(0, node)
            needed.update(node.input)
    graph.node.extend(kept)
    graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name)
        for name, value in _CONSTANTS.items()
        if name in needed
    )
    if "orig_target_sizes" in needed:
        graph.input.append(helper.make_tensor_value_info("orig_target_sizes", 7, [1, 2]))
    if layout != "detr_sigmoid":
        _rename(graph, "input", "images")
    _rename(graph, "best_scores", "scores")
    del graph.output[:], graph.value_info[:]
    inferred = {v.name: v for v in onnx.shape_inference.infer_shapes(model).graph.value_info}
    graph.output.extend(inferred[name.removeprefix("best_")] for name in outputs)
    entries = {} if task is None else _metadata(layout, task)
    helper.set_model_props(model, {k: str(v) for k, v in (entries | metadata).items() if v})
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def write_yolox(path):
    """The same detections as YOLOX's undecoded rows. Its last 336 rows fill three grids."""
    cells = np.array(
        [(x, y, s) for s in (8, 16, 32) for y in range(SIDE // s) for x in range(SIDE // s)], "f"
    )
    model = onnx.load(write_detector(path, "yolov5"))
    _rename(model.graph, "output0", "decoded")
    constants = {
        "y_split": np.array([2, 2, 4]),
        "y_rows": np.arange(ROWS - len(cells), ROWS),
        "y_cells": cells[:, :2],
        "y_strides": cells[:, 2:],
    }
    tail = parser.parse_graph("""tail (float[] decoded) => (float[] output0) {
        y_some = Gather<axis=1>(decoded, y_rows)
        y_centre, y_sides, y_rest = Split<axis=2>(y_some, y_split)
        y_in_cells = Div(y_centre, y_strides)
        y_offset = Sub(y_in_cells, y_cells)
        y_growth = Div(y_sides, y_strides)
        y_log = Log(y_growth)
        output0 = Concat<axis=2>(y_offset, y_log, y_rest)
    }""")
    model.graph.node.extend(tail.node)
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = len(cells)
    del model.metadata_props[:]
    onnx.save(model, path)
    return path


def _metadata(layout, task):
    return {
        "stride": 16,
        "task": task,
        "head": "RTDETRDecoder" if layout.startswith("rtdetr") else task and "Detect",
        "imgsz": task and [SIDE, SIDE],
        "names": dict(enumerate(NAMES)),
        "kpt_shape": task == "pose" and [2, 3],
    }


def _rename(graph, old, new):
    for value in graph.input:
        value.name = new if value.name == old else value.name
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
