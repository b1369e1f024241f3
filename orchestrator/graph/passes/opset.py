"""Converting a graph to an opset that one TensorRT reads.

ONNX's own converter raises an opset, but cannot lower most operators. Nearly all new opsets only
added data types, or moved an attribute into an input, so lowering is done here.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper, inliner, numpy_helper, version_converter

from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.errors import Blocked
from orchestrator.graph.graph import ONNX_ERRORS, STANDARD_DOMAINS, Graph, copy_of, set_items
from orchestrator.graph.reading import ir_version_for
from orchestrator.graph.topology import attributes_of

# Operators that kept their signature but changed their meaning, and the opset where they did.
_CHANGED_MEANING = {
    "Resize": 11,
    "RoiAlign": 16,
    "GridSample": 20,
    "DFT": 20,
    "GroupNormalization": 21,
}
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")


def fit_opset(graph: Graph, tensorrt: TensorRTCapabilities, name: str) -> Graph:
    """The same computation at an opset that `tensorrt` reads, or `Blocked`."""
    wanted = min(max(graph.opset, tensorrt.min_opset), tensorrt.max_opset)
    if wanted == graph.opset:
        return graph
    try:
        return _raise_opset(graph, wanted) if wanted > graph.opset else _lower_opset(graph, wanted)
    except (CannotLower, version_converter.ConvertError, *ONNX_ERRORS) as error:
        detail = str(error).strip().splitlines()[0].rpartition("failed: ")[2].rstrip(".")
        raise Blocked(
            f"{name} has opset {graph.opset}, and {tensorrt} reads {tensorrt.min_opset} to "
            f"{tensorrt.max_opset}. It cannot be converted: {detail}.",
            f"Export it again with opset {wanted}.",
        ) from error


def _raise_opset(graph: Graph, opset: int) -> Graph:
    model = version_converter.convert_version(graph.without_weights(), opset)
    set_items(model.graph.input, [v for v in model.graph.input if v.name not in graph.weights])
    model.ir_version = ir_version_for(model)
    return replace(graph, proto=model)


class CannotLower(Exception):
    """An operator has no equivalent in the older opset."""


def _lower_opset(graph: Graph, opset: int) -> Graph:
    model = inliner.inline_local_functions(graph.proto) if graph.proto.functions else graph.proto
    model = copy_of(model)
    lowered = replace(graph, proto=model)
    _Lowering(lowered, opset).rewrite(model.graph)
    for imported in model.opset_import:
        if imported.domain in STANDARD_DOMAINS:
            imported.version = opset
    model.ir_version = ir_version_for(model)
    onnx.shape_inference.infer_shapes(lowered.without_weights(), check_type=True)
    return lowered


class _Lowering:
    def __init__(self, graph: Graph, target: int) -> None:
        self.source = graph.opset
        self.target = target
        self.initializers = graph.proto.graph.initializer
        self.constants = {tensor.name: tensor for tensor in self.initializers}
        self.types = {value.name: value.type.tensor_type for value in graph.infer_values()}

    def rewrite(self, graph: onnx.GraphProto) -> None:
        set_items(graph.node, [new for node in graph.node for new in self._lower(node)])

    def _lower(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        op = node.op_type
        if node.domain not in STANDARD_DOMAINS or not defs.has(op):
            return [node]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                self.rewrite(attribute.g)
        if op == "Resize" and self.target < 11 and self._is_plain_upsample(node):
            name = "Resize" if self.target == 10 else "Upsample"
            return [helper.make_node(name, node.input[::2], node.output, node.name, mode="nearest")]
        if not defs.has(op, self.target) and op in _EXPANSIONS:
            expansion = _Expansion(self, node)
            _EXPANSIONS[op](expansion)
            expansion.nodes[-1].output[0] = node.output[0]
            return expansion.nodes
        if (
            not (defs.has(op, self.target) and defs.has(op, self.source))
            or self.target < _CHANGED_MEANING.get(op, 0) <= self.source
        ):
            raise CannotLower(f"{op} has no equal at opset {self.target}")
        old, new = defs.get_schema(op, self.target), defs.get_schema(op, self.source)
        self._move_inputs_to_attributes(node, old, new)
        self._drop_new_attributes(node, old, new)
        if len(node.input) < old.min_input:
            raise CannotLower(f"{op} needs {old.min_input} inputs at opset {self.target}")
        if self.target < 11 and op not in _SOFTMAXES:
            self._make_axes_positive(node)
        if op in _SOFTMAXES and self.target < 13 <= self.source:
            return self._softmax_on_last_axis(node)
        if self.target < 13 and op == "Resize":  # Its unused inputs could not yet be left out.
            for index in (1, 2):
                if not node.input[index]:
                    node.input[index] = self.constant(f"{node.output[0]}.unused{index}", [])
        return [node]

    def _move_inputs_to_attributes(
        self, node: onnx.NodeProto, old: defs.OpSchema, new: defs.OpSchema
    ) -> None:
        if node.op_type == "Dropout":
            del node.input[1:]
        while len(node.input) > old.max_input:
            source = node.input.pop()
            name = new.inputs[min(len(node.input), len(new.inputs) - 1)].name
            if name == "steps" and source in self.constants and set(self._values(source)) == {1}:
                continue
            if source and (name not in old.attributes or source not in self.constants):
                raise CannotLower(f"{node.op_type} cannot take {name} from {source!r}")
            if source and (values := self._values(source)):
                is_list = old.attributes[name].type == defs.OpSchema.AttrType.INTS
                node.attribute.append(helper.make_attribute(name, values if is_list else values[0]))

    def _values(self, constant: str) -> list[Any]:
        return list(numpy_helper.to_array(self.constants[constant]).ravel().tolist())

    def _rank(self, node: onnx.NodeProto, tensor: str) -> int:
        if tensor not in self.types or not self.types[tensor].HasField("shape"):
            raise CannotLower(f"{node.op_type} needs the rank of {tensor!r}, which is unknown")
        return len(self.types[tensor].shape.dim)

    def _is_plain_upsample(self, node: onnx.NodeProto) -> bool:
        """Whether a Resize only repeats each pixel, as every opset can."""
        given = attributes_of(node)
        repeats = (
            given.get("mode", b"nearest") == b"nearest"
            and given.get("coordinate_transformation_mode") == b"asymmetric"
            and given.get("nearest_mode") == b"floor"
            and "axes" not in given
        )
        has_scales = len(node.input) == 3 and node.input[2] in self.constants
        return repeats and has_scales and all(s % 1 == 0 for s in self._values(node.input[2]))

    def _make_axes_positive(self, node: onnx.NodeProto) -> None:
        """Negative axes came with opset 11."""
        indexed = node.output[0] if node.op_type == "Unsqueeze" else next(iter(node.input), "")
        for attribute in node.attribute:
            if attribute.name == "axis" and attribute.i < 0:
                attribute.i += self._rank(node, indexed)
            elif attribute.name == "axes" and min(attribute.ints, default=0) < 0:
                attribute.ints[:] = [axis % self._rank(node, indexed) for axis in attribute.ints]

    def _drop_new_attributes(
        self, node: onnx.NodeProto, old: defs.OpSchema, new: defs.OpSchema
    ) -> None:
        for attribute in list(node.attribute):
            if attribute.name in old.attributes:
                continue
            if attribute.name not in new.attributes:
                raise CannotLower(f"{node.op_type} has the unknown attribute {attribute.name}")
            default = new.attributes[attribute.name].default_value
            value = helper.get_attribute_value(attribute)
            is_default = default.type and helper.get_attribute_value(default) == value
            if not is_default and not self._has_no_effect(node, attribute.name, value):
                raise CannotLower(f"{node.op_type} has no {attribute.name} at opset {self.target}")
            node.attribute.remove(attribute)

    def _has_no_effect(self, node: onnx.NodeProto, name: str, value: Any) -> bool:
        if name == "allowzero" and node.input[1] in self.constants:
            return 0 not in self._values(node.input[1])
        if name == "num_outputs":  # The old Split makes equal parts by itself.
            dims = [self.types[o].shape.dim for o in node.output if o in self.types]
            return len({tuple(dim.dim_value for dim in shape) for shape in dims}) <= 1
        if name == "dilations":
            return set(value) == {1}
        return name == "noop_with_empty_axes" and any(a.name == "axes" for a in node.attribute)

    def _softmax_on_last_axis(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """The old softmax spans every axis from its own onward, so ours must be the last."""
        axis = next((a.i for a in node.attribute if a.name == "axis"), -1)
        rank = self._rank(node, node.input[0])
        if not -rank <= axis < rank:
            raise CannotLower(f"{node.op_type} has no axis {axis}")
        expansion = _Expansion(self, node)
        if axis in (-1, rank - 1):
            expansion(node.op_type, node.input[0], axis=rank - 1)
        else:
            swap = list(range(rank))
            swap[axis], swap[-1] = swap[-1], swap[axis]
            moved = expansion("Transpose", node.input[0], perm=swap)
            expansion("Transpose", expansion(node.op_type, moved, axis=rank - 1), perm=swap)
        expansion.nodes[-1].output[0] = node.output[0]
        return expansion.nodes

    def constant(self, name: str, value: Any, dtype: Any = np.float32) -> str:
        self.initializers.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name


class _Expansion:
    """Collects the nodes that replace one node."""

    def __init__(self, lowering: _Lowering, node: onnx.NodeProto) -> None:
        self.lowering = lowering
        self.node = node
        self.x = node.input[0]
        self.attributes = attributes_of(node)
        self.nodes: list[onnx.NodeProto] = []

    def __call__(self, op: str, *operands: str | float, **attributes: Any) -> str:
        name = f"{self.node.output[0]}.{len(self.nodes)}.{op}"
        known = self.lowering.types.get(self.x)
        is_half = known is not None and known.elem_type == onnx.TensorProto.FLOAT16
        inputs = [
            operand
            if isinstance(operand, str)
            else self.lowering.constant(f"{name}.by", operand, "f2" if is_half else "f4")
            for operand in operands
        ]
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name


def _gelu(f: _Expansion) -> str:
    if f.attributes.get("approximate") == b"tanh":
        cubic = f("Add", f.x, f("Mul", f("Mul", f.x, f("Mul", f.x, f.x)), 0.044715))
        curve = f("Tanh", f("Mul", cubic, (2 / np.pi) ** 0.5))
    else:
        curve = f("Erf", f("Mul", f.x, 0.5**0.5))
    return f("Mul", f("Mul", f.x, 0.5), f("Add", curve, 1.0))


def _layer_normalization(f: _Expansion) -> str:
    axis = f.attributes.get("axis", -1)
    if axis >= 0 or any(f.node.output[1:]):
        raise CannotLower("LayerNormalization needs a negative axis and one output")
    axes = list(range(axis, 0))
    if f.lowering.target < 11:
        raise CannotLower("LayerNormalization needs opset 11")
    centred = f("Sub", f.x, f("ReduceMean", f.x, axes=axes))
    variance = f("ReduceMean", f("Mul", centred, centred), axes=axes)
    deviation = f("Sqrt", f("Add", variance, f.attributes.get("epsilon", 1e-5)))
    scaled = f("Mul", f("Div", centred, deviation), f.node.input[1])
    return f("Add", scaled, f.node.input[2]) if any(f.node.input[2:]) else scaled


_EXPANSIONS: dict[str, Callable[[_Expansion], str]] = {
    "Gelu": _gelu,
    "GreaterOrEqual": lambda f: f("Not", f("Less", *f.node.input)),
    "HardSwish": lambda f: f("Mul", f.x, f("HardSigmoid", f.x, alpha=1 / 6, beta=0.5)),
    "LayerNormalization": _layer_normalization,
    "LessOrEqual": lambda f: f("Not", f("Greater", *f.node.input)),
    "Mish": lambda f: f("Mul", f.x, f("Tanh", f("Softplus", f.x))),
}
