"""The `uff` task: turn a frozen SSD graph into `out/model.uff`, with no GPU.

It keeps the SSD's network, and replaces the exporter's post-processing with TensorRT's plugins.
"""

from pathlib import Path
from typing import Any, Dict, List, Sequence

from builders.errors import JobError
from builders.report import OUT, write_atomically

try:
    import uff
    from tensorflow.core.framework.graph_pb2 import GraphDef
    from tensorflow.core.framework.node_def_pb2 import NodeDef
    from tensorflow.core.framework.types_pb2 import DT_FLOAT
except ImportError as error:
    raise JobError(
        f"Making a UFF file needs TensorFlow 1 and NVIDIA's uff package: {error}. "
        "Name an x86 Docker host with --via, or use --route onnx."
    ) from None

INPUT, OUTPUT = "Input", "NMS"

# Operators from TensorFlow 1.13 on, which the converter knows by their older names.
_OLDER_NAMES = {
    "AddV2": "Add",
    "FusedBatchNormV2": "FusedBatchNorm",
    "FusedBatchNormV3": "FusedBatchNorm",
}
_STALE_ATTRIBUTES = ("U", "_class", "_output_shapes")


def convert(spec: Dict[str, Any]) -> None:
    original = GraphDef.FromString(Path(spec["graph"]).read_bytes())
    nodes = {node.name: node for node in original.node}
    nodes[spec["input"]["replaces"]] = _placeholder(spec["input"]["shape"])
    boxes = [_source(nodes, name).name for name in spec["box_heads"]]
    scores = [_source(nodes, name).name for name in spec["class_heads"]]

    graph = GraphDef()
    graph.node.extend(_network(nodes, spec["box_heads"] + spec["class_heads"]))
    graph.node.extend(_postprocessing(boxes, scores, spec["plugin_fields"]))
    write_atomically(
        OUT / "model.uff", uff.from_tensorflow(graph, output_nodes=[OUTPUT], quiet=True)
    )


def _source(nodes: Dict[str, Any], tensor: str) -> Any:
    """The node behind a tensor, past any Identity. The host has refused graphs that loop."""
    while True:
        node = nodes.get(tensor.partition(":")[0])
        if node is None:
            raise JobError(f"The graph has no node called {tensor}.")
        if node.op != "Identity":
            return node
        tensor = node.input[0]


def _network(nodes: Dict[str, Any], heads: Sequence[str]) -> List[Any]:
    """The nodes that the heads depend on. Ignoring control edges drops the assertions."""
    kept = {}
    pending = [_source(nodes, name) for name in heads]
    while pending:
        node = pending.pop()
        if node.name not in kept:
            sources = [_source(nodes, name) for name in node.input if not name.startswith("^")]
            kept[node.name] = _adapted(node, [source.name for source in sources])
            pending.extend(sources)
    return [kept[node.name] for node in nodes.values() if node.name in kept]


def _adapted(node: Any, inputs: Sequence[str]) -> Any:
    copy = NodeDef(name=node.name, op=_OLDER_NAMES.get(node.op, node.op), input=inputs)
    for key, value in node.attr.items():
        if key not in _STALE_ATTRIBUTES:
            copy.attr[key].CopyFrom(value)
    return copy


def _placeholder(shape: Sequence[int]) -> Any:
    node = NodeDef(name=INPUT, op="Placeholder")
    node.attr["dtype"].type = DT_FLOAT
    for size in (1, *shape):
        node.attr["shape"].shape.dim.add(size=size)
    return node


def _postprocessing(boxes: List[str], scores: List[str], fields: Dict[str, Any]) -> List[Any]:
    # The anchor plugin reads nothing, but the parser refuses a plugin without an input.
    seed = NodeDef(name="AnchorInput", op="Const")
    seed.attr["dtype"].type = seed.attr["value"].tensor.dtype = DT_FLOAT
    seed.attr["value"].tensor.tensor_shape.dim.add(size=2)
    seed.attr["value"].tensor.float_val.extend([1, 1])
    grids = _plugin("MultipleGridAnchorGenerator", "GridAnchor_TRT", [seed.name], fields)
    # The parser hands this all the plugin's outputs, one for each feature map.
    anchors = NodeDef(name="concat_priorbox", op="ConcatV2", input=[grids.name])
    anchors.attr["axis"].i = 2

    joined = [
        _plugin("concat_box_loc", "FlattenConcat_TRT", boxes, fields),
        _plugin("concat_box_conf", "FlattenConcat_TRT", scores, fields),
        anchors,
    ]
    positions = dict(zip(fields["NMS_TRT"]["inputOrder"], joined))
    inputs = [positions[index].name for index in range(len(joined))]
    return [seed, grids, *joined, _plugin(OUTPUT, "NMS_TRT", inputs, fields)]


def _plugin(name: str, plugin: str, inputs: Sequence[str], fields: Dict[str, Any]) -> Any:
    """The UFF parser learns the type of each field from the end of its name."""
    node = NodeDef(name=name, op=plugin, input=inputs)
    for key, value in fields[plugin].items():
        if isinstance(value, int):
            node.attr[f"{key}_u_int"].i = value
        elif isinstance(value, float):
            node.attr[f"{key}_u_float"].f = value
        elif all(isinstance(item, int) for item in value):
            node.attr[f"{key}_u_ilist"].list.i.extend(value)
        else:
            node.attr[f"{key}_u_flist"].list.f.extend(value)
    return node
