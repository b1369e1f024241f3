"""Converting a graph to another opset.

ONNX's own converter raises an opset, but cannot lower most operators. Nearly all new opsets only
added data types, or moved an attribute into an input, so lowering is done here.
"""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper, version_converter

from orchestrator.graph.graph import STANDARD_DOMAINS, Graph, copy_of, set_items
from orchestrator.graph.operators import ParserSupport
from orchestrator.graph.reading import ir_version_for
from orchestrator.graph.refusals import NOT_CONSTANT, ParserRefusal
from orchestrator.graph.scopes import Scope, scopes_of
from orchestrator.graph.topology import attributes_of

# Operators that kept their signature but changed their meaning, and the opset where they did.
_CHANGED_MEANING = {"Resize": 11, "RoiAlign": 16, "DFT": 20, "GroupNormalization": 21}
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_GRID_SAMPLE_MODES_BEFORE_20 = {b"linear": b"bilinear", b"cubic": b"bicubic"}


def raise_opset(graph: Graph, opset: int) -> Graph:
    model = version_converter.convert_version(graph.without_weights(), opset)
    set_items(model.graph.input, [v for v in model.graph.input if v.name not in graph.weights])
    model.ir_version = ir_version_for(model)
    return replace(graph, proto=model)


def lower_opset(
    graph: Graph, opset: int, support: ParserSupport
) -> tuple[Graph, list[ParserRefusal]]:
    """The graph at that opset, and the nodes that were left as they are for want of an equal.

    An operator that the parser does not import is also left, since only a plugin can read it.
    """
    model, refusals = copy_of(graph.proto), []
    lowered = replace(graph, proto=model)
    for scope in scopes_of(lowered):
        lowering, nodes = _Lowering(scope, graph.opset, opset, support), []
        for node in scope.body.node:
            try:
                nodes += lowering.lower(deepcopy(node))
            except _CannotLower as reason:
                refusals.append(ParserRefusal.of("opset", node, str(reason)))
                nodes.append(node)
        set_items(scope.body.node, nodes)
    for imported in model.opset_import:
        if imported.domain in STANDARD_DOMAINS:
            imported.version = opset
    model.ir_version = ir_version_for(model)
    if not refusals:  # An older opset may allow fewer types.
        onnx.shape_inference.infer_shapes(lowered.without_weights(), check_type=True)
    return lowered, refusals


def is_in_both_opsets(op: str, source: int, target: int) -> bool:
    """Whether an operator keeps its name and its meaning from one opset to the other."""
    has_changed = target < _CHANGED_MEANING.get(op, 0) <= source
    return defs.has(op, source) and defs.has(op, target) and not has_changed


class _CannotLower(Exception):
    """A node has no equal in the older opset. The text follows the operator's name."""


class _Lowering:
    def __init__(self, scope: Scope, source: int, target: int, support: ParserSupport) -> None:
        self.scope = scope
        self.source = source
        self.target = target
        self.support = support

    def lower(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        op = node.op_type
        if node.domain not in STANDARD_DOMAINS or not defs.has(op):
            return [node]
        if op == "Resize" and self.target < 11 and self._is_plain_upsample(node):
            name = "Resize" if self.target == 10 else "Upsample"
            return [helper.make_node(name, node.input[::2], node.output, node.name, mode="nearest")]
        if op not in self.support.operators:
            return [node]
        if not is_in_both_opsets(op, self.source, self.target):
            raise _CannotLower(f"of opset {self.source}")
        old, new = defs.get_schema(op, self.target), defs.get_schema(op, self.source)
        if op == "GridSample" and self.target < 20:
            self._rename_grid_sample_mode(node)
        if op == "Split" and self.target < 18:
            self._list_uneven_parts(node)
        self._move_inputs_to_attributes(node, old, new)
        self._drop_new_attributes(node, old, new)
        if len(node.input) < old.min_input:
            raise _CannotLower(f"with fewer than {old.min_input} inputs")
        if op in _SOFTMAXES and self.target < 13 <= self.source:
            return self._softmax_on_last_axis(node)
        if self.target < 11:
            self._make_axes_positive(node)
        if self.target < 13 and op == "Resize":  # Its unused inputs could not yet be left out.
            for index in (1, 2):
                if not node.input[index]:
                    node.input[index] = self._constant(f"{node.output[0]}.unused{index}", [])
        return [node]

    def _move_inputs_to_attributes(
        self, node: onnx.NodeProto, old: defs.OpSchema, new: defs.OpSchema
    ) -> None:
        if node.op_type == "Dropout" and not any(self._values("".join(node.input[2:])) or ()):
            del node.input[1:]
        while len(node.input) > old.max_input:
            if not (source := node.input.pop()):
                continue
            name = new.inputs[min(len(node.input), len(new.inputs) - 1)].name
            values = self._values(source)
            if name == "steps" and values and set(values) == {1}:
                continue
            if name not in old.attributes:
                raise _CannotLower(f"with the input {name}")
            if values is None:
                raise _CannotLower(f"whose input {name} {NOT_CONSTANT}")
            if values:
                is_list = old.attributes[name].type == defs.OpSchema.AttrType.INTS
                node.attribute.append(helper.make_attribute(name, values if is_list else values[0]))

    def _values(self, constant: str) -> list[Any] | None:
        array = self.scope.value(constant)
        return None if array is None else list(array.ravel().tolist())

    def _rank(self, tensor: str) -> int:
        if (shape := self.scope.shape(tensor)) is None:
            raise _CannotLower("on a tensor of unknown rank")
        return len(shape)

    def _is_plain_upsample(self, node: onnx.NodeProto) -> bool:
        """Whether a Resize only repeats each pixel, as every opset can."""
        given = attributes_of(node)
        repeats = (
            given.get("mode", b"nearest") == b"nearest"
            and given.get("coordinate_transformation_mode") == b"asymmetric"
            and given.get("nearest_mode") == b"floor"
            and "axes" not in given
        )
        scales = self._values(node.input[2]) if len(node.input) == 3 else None
        return repeats and scales is not None and all(scale % 1 == 0 for scale in scales)

    def _rename_grid_sample_mode(self, node: onnx.NodeProto) -> None:
        for attribute in node.attribute:
            if attribute.name == "mode":
                attribute.s = _GRID_SAMPLE_MODES_BEFORE_20.get(attribute.s, attribute.s)

    def _list_uneven_parts(self, node: onnx.NodeProto) -> None:
        """The old Split makes equal parts by itself, but must be given any others."""
        given = attributes_of(node)
        if "num_outputs" not in given:
            return
        set_items(node.attribute, [a for a in node.attribute if a.name != "num_outputs"])
        shapes = [self.scope.shape(name) for name in node.output]
        sizes = [shape[given.get("axis", 0)] if shape else None for shape in shapes]
        if None not in sizes and len(set(sizes)) > 1:
            parts = self._constant(f"{node.output[0]}.parts", sizes, np.int64)
            node.input[1:] = [parts]

    def _make_axes_positive(self, node: onnx.NodeProto) -> None:
        """Negative axes came with opset 11."""
        indexed = node.output[0] if node.op_type == "Unsqueeze" else next(iter(node.input), "")
        for attribute in node.attribute:
            if attribute.name == "axis" and attribute.i < 0:
                attribute.i += self._rank(indexed)
            elif attribute.name == "axes" and min(attribute.ints, default=0) < 0:
                attribute.ints[:] = [axis % self._rank(indexed) for axis in attribute.ints]

    def _drop_new_attributes(
        self, node: onnx.NodeProto, old: defs.OpSchema, new: defs.OpSchema
    ) -> None:
        for attribute in list(node.attribute):
            if attribute.name in old.attributes:
                continue
            if attribute.name not in new.attributes:
                raise _CannotLower(f"with the unknown attribute {attribute.name}")
            default = new.attributes[attribute.name].default_value
            value = helper.get_attribute_value(attribute)
            is_default = default.type and helper.get_attribute_value(default) == value
            if not is_default and not self._has_no_effect(node, attribute.name, value):
                raise _CannotLower(f"with {attribute.name}")
            node.attribute.remove(attribute)

    def _has_no_effect(self, node: onnx.NodeProto, name: str, value: Any) -> bool:
        if name == "allowzero":  # With it, a 0 in the shape fits only an empty tensor.
            shape = self._values(node.input[1]) or ()
            return 0 not in (*shape, *(self.scope.shape(node.input[0]) or ()))
        if name == "dilations":
            return set(value) == {1}
        return name == "noop_with_empty_axes" and any(a.name == "axes" for a in node.attribute)

    def _softmax_on_last_axis(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """The old softmax spans every axis from its own onward, so ours must be the last."""
        op, (x,), (y,) = node.op_type, node.input, node.output
        axis = attributes_of(node).get("axis", -1)
        if axis == -1 and self.target >= 11 and self.scope.shape(x) is None:
            return [helper.make_node(op, [x], [y], f"{y}.0.{op}", axis=-1)]
        rank = self._rank(x)
        if not -rank <= axis < rank:
            raise _CannotLower(f"on a tensor with no axis {axis}")
        if axis in (-1, rank - 1):
            return [helper.make_node(op, [x], [y], f"{y}.0.{op}", axis=rank - 1)]
        swap = list(range(rank))
        swap[axis], swap[-1] = swap[-1], swap[axis]
        moved, result = f"{y}.0.Transpose", f"{y}.1.{op}"
        return [
            helper.make_node("Transpose", [x], [moved], moved, perm=swap),
            helper.make_node(op, [moved], [result], result, axis=rank - 1),
            helper.make_node("Transpose", [result], [y], f"{y}.2.Transpose", perm=swap),
        ]

    def _constant(self, name: str, value: Any, dtype: Any = np.float32) -> str:
        return self.scope.add_constant(name, np.asarray(value, dtype))
