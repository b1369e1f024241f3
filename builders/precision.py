"""Hold chosen nodes at a precision, where TensorRT would otherwise pick the fastest type."""

from pathlib import Path
from typing import Any, Dict, Iterator, List, NamedTuple, Set, Tuple

from builders.adapters import Adapter
from builders.onnx_names import node_outputs

# A node that is in several lists gets the first of these.
PRECISIONS = ("fp32", "fp16", "int8")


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
    return pins


def _choose(adapter: Adapter, network: Any, spec: Dict[str, Any]) -> Iterator[Pin]:
    wanted = {name: set(spec.get(f"{name}_tensors") or ()) for name in PRECISIONS}
    if spec["precision"] != "int8":
        wanted["int8"] = set()
    if not any(wanted.values()):
        return
    trt = adapter.trt
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    names = _node_outputs(spec["source"], layers)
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


def _node_outputs(source: Dict[str, Any], layers: List[Any]) -> Set[str]:
    if source["format"] == "onnx":
        # The parser's own names cannot be told from an exporter's: both use `<node>_output`.
        return node_outputs(Path(source["file"]))
    names = {tensor.name for layer in layers for tensor in _outputs(layer)}
    return {name for name in names if not name.startswith("(Unnamed")}


def group_by_node(
    trt: Any, layers: List[Any], names: Set[str]
) -> Iterator[Tuple[Set[str], List[Any]]]:
    """Each node's tensors and layers. A parser adds layers node by node, and names the last."""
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
