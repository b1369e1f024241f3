"""Pin chosen nodes to a precision, where TensorRT would otherwise pick the fastest type."""

import mmap
from pathlib import Path
from typing import Any, Dict, Iterator, List, NamedTuple, Set, Tuple

from builders.adapters import Adapter

# A node that is in several lists gets the first of these.
PRECISIONS = ("fp32", "fp16", "int8")

# ONNX's field numbers, and protobuf's wire types.
_MODEL_GRAPH, _GRAPH_NODE, _NODE_OUTPUT = 7, 1, 2
_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Pin(NamedTuple):
    layer: Any
    precision: str
    reads_floats: bool
    float_outputs: List[int]


def pin_precisions(adapter: Adapter, network: Any, spec: Dict[str, Any]) -> List[Pin]:
    """Apply `fp32_tensors`, `fp16_tensors` and `int8_tensors`."""
    # Choose them all before changing any: setting a type changes those that TensorRT infers.
    pins = list(_choose(adapter, network, spec))
    trt = adapter.trt
    types = {"fp32": trt.float32, "fp16": trt.float16, "int8": trt.int8}
    read_in_fp32 = {
        tensor.name for pin in pins if pin.precision == "fp32" for tensor in _inputs(pin.layer)
    }
    for layer, precision, reads_floats, float_outputs in pins:
        if reads_floats:  # A cast from integers cannot be given a floating-point precision.
            layer.precision = types[precision]
        # A layer stores its result in a type of TensorRT's choosing, unless it is told.
        for index in float_outputs:
            if precision == "fp32" or (
                precision == "int8" and layer.get_output(index).name in read_in_fp32
            ):
                layer.set_output_type(index, trt.float32)
        # Or else TensorRT wants an NMS plugin's count as a float too, and gives up the whole pin.
        for index, tensor in enumerate(_outputs(layer)):
            if layer.type == trt.LayerType.PLUGIN_V2 and tensor.dtype == trt.int32:
                layer.set_output_type(index, trt.int32)
    return pins


def _choose(adapter: Adapter, network: Any, spec: Dict[str, Any]) -> Iterator[Pin]:
    wanted = {name: set(spec.get(f"{name}_tensors") or ()) for name in PRECISIONS}
    if spec["precision"] != "int8":
        wanted["int8"] = set()
    if not any(wanted.values()):
        return
    trt = adapter.trt
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    names = _tensor_names(spec["source"], layers)
    unknown = sorted(set.union(*wanted.values()) - names)
    if unknown:
        adapter.log.warn(f"No node makes these tensors, so none is held: {', '.join(unknown)}")
    for made, members in group_by_node(trt, layers, names):
        precision = next((name for name in PRECISIONS if made & wanted[name]), None)
        if precision is None:
            continue
        for layer in members:
            outputs = _float_outputs(adapter, layer)
            # A node's helper layers have no INT8 scales of their own.
            if outputs and (precision != "int8" or layer.type == trt.LayerType.CONVOLUTION):
                types = [tensor.dtype for tensor in _inputs(layer)]
                yield Pin(layer, precision, not types or trt.float32 in types, outputs)


def _tensor_names(source: Dict[str, Any], layers: List[Any]) -> Set[str]:
    if source["format"] == "onnx":
        # The parser's own names cannot be told from an exporter's: both use `<node>_output`.
        return node_outputs(Path(source["file"]))
    names = {tensor.name for layer in layers for tensor in _outputs(layer)}
    return {name for name in names if not name.startswith("(Unnamed")}


def group_by_node(
    trt: Any, layers: List[Any], names: Set[str]
) -> Iterator[Tuple[Set[str], List[Any]]]:
    """Yield each node's tensors and layers. A parser names only the last layer of a node."""
    members = []
    for layer in layers:
        members.append(layer)
        made = {tensor.name for tensor in _outputs(layer)} & names
        # A constant is added by the node that first uses it, whatever it is called.
        if made and layer.type != trt.LayerType.CONSTANT:
            yield made, members
            members = []


def _inputs(layer: Any) -> List[Any]:
    inputs = [layer.get_input(index) for index in range(layer.num_inputs)]
    return [tensor for tensor in inputs if tensor is not None]


def _outputs(layer: Any) -> List[Any]:
    return [layer.get_output(index) for index in range(layer.num_outputs)]


def _float_outputs(adapter: Adapter, layer: Any) -> List[int]:
    return [
        index
        for index, tensor in enumerate(_outputs(layer))
        if tensor.dtype == adapter.trt.float32 and not adapter.is_shape_tensor(tensor)
    ]


def node_outputs(path: Path) -> Set[str]:
    """Name the tensors that an ONNX file's nodes make, without needing onnx or protobuf.

    TensorRT has already accepted the file. The weights are skipped, not read.
    """
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return {
            data[start:end].decode(errors="replace")
            for graph in _fields(data, (0, len(data)), _MODEL_GRAPH)
            for node in _fields(data, graph, _GRAPH_NODE)
            for start, end in _fields(data, node, _NODE_OUTPUT)
        }


def _fields(data: mmap.mmap, message: Tuple[int, int], number: int) -> Iterator[Tuple[int, int]]:
    """Where each value of one length-prefixed field starts and ends."""
    position, end = message
    while position < end:
        key, position = _varint(data, position)
        if key & 7 == _VARINT:
            _, position = _varint(data, position)
        elif key & 7 == _LENGTH_PREFIXED:
            length, start = _varint(data, position)
            position = start + length
            if key >> 3 == number:
                yield start, position
        else:
            position += _FIXED_SIZES[key & 7]


def _varint(data: mmap.mmap, position: int) -> Tuple[int, int]:
    value = shift = 0
    while True:
        byte = data[position]
        value |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if byte < 0x80:
            return value, position
