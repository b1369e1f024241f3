"""Fixing a graph's input shapes, and folding the constants that follow from them.

In a PyTorch export each Resize reads its size through Shape, Gather, Mul and Concat nodes.
TensorRT 7 needs that size to be a constant.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from orchestrator.errors import InputError
from orchestrator.graph.graph import ONNX_ERRORS, Graph, copy_of, set_items
from orchestrator.graph.topology import attributes_of

_MAX_FOLDED_VALUES = 4096


def fix_shapes(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> Graph:
    """Give the named inputs static shapes, and work out the outputs' where that is possible."""
    if not shapes:
        return graph
    model = copy_of(graph.proto)
    for value in model.graph.input:
        if value.name in shapes:
            for dim, size in zip(value.type.tensor_type.shape.dim, shapes[value.name], strict=True):
                dim.dim_value = size
    del model.graph.value_info[:]
    fixed = replace(graph, proto=model)
    try:
        inferred = onnx.shape_inference.infer_shapes(fixed.without_weights(), data_prop=True)
    except ONNX_ERRORS as error:
        raise InputError(
            f"The model cannot take these shapes: {error}", "Use those that it was exported for."
        ) from error
    set_items(model.graph.output, inferred.graph.output)
    return fixed


def fold_constants(graph: Graph, name: str) -> Graph:
    """The graph without the nodes whose values follow from its inputs' shapes."""
    folding = _Folding(graph)
    kept = []
    for node in graph.proto.graph.node:
        try:
            if not folding.fold(node):
                kept.append(node)
        except Exception as error:  # ONNX's evaluator lets numpy's errors through.
            raise InputError(
                f"{name} cannot run at this size: its {node.op_type} {node.name!r} fails: {error}",
                "Use the size that it was exported for, or export it again.",
            ) from error
    model = copy_of(graph.proto)
    used = {source for node in kept for source in node.input}
    del model.graph.node[:], model.graph.initializer[:], model.graph.value_info[:]
    model.graph.node.extend(kept)
    model.graph.initializer.extend(t for t in folding.constants.values() if t.name in used)
    for output in model.graph.output:
        output.type.CopyFrom(folding.types.get(output.name, output.type))
    weights = {key: weight for key, weight in graph.weights.items() if key in used}
    return replace(graph, proto=model, weights=weights)


class _Folding:
    """Infers node by node, because each Resize's shape needs the values folded before it."""

    def __init__(self, graph: Graph) -> None:
        self._opset = graph.opset
        self._outputs = {spec.name for spec in graph.outputs}
        self.types = {value.name: value.type for value in graph.without_weights().graph.input}
        self.constants: dict[str, onnx.TensorProto] = {}
        for tensor in graph.proto.graph.initializer:
            self._remember(tensor)

    def fold(self, node: onnx.NodeProto) -> bool:
        sources = [source for source in node.input if source]
        if not defs.has(node.op_type, self._opset) or not all(s in self.types for s in sources):
            return False
        known = {source: self.constants[source] for source in sources if source in self.constants}
        self.types |= onnx.shape_inference.infer_node_outputs(
            defs.get_schema(node.op_type, self._opset),
            node,
            {source: self.types[source] for source in sources},
            known,
            opset_imports=[helper.make_opsetid("", self._opset)],
        )
        if self._outputs.intersection(node.output) or not all(map(self._is_small, node.output)):
            return False
        results: Iterable[Any]
        if node.op_type == "Shape" and (shape := self._static_shape(sources[0])) is not None:
            bounds = attributes_of(node)
            results = [np.array(shape[bounds.get("start") : bounds.get("end")], np.int64)]
        elif set(known) == set(sources):
            # Given a bare node, the evaluator would ignore the opset.
            alone = helper.make_graph([node], "node", [], [], list(known.values()))
            results = ReferenceEvaluator(alone, {"": self._opset}).run(list(node.output), {})
        else:
            return False
        for output, result in zip(node.output, results, strict=True):
            self._remember(numpy_helper.from_array(np.asarray(result), output))
        return True

    def _remember(self, tensor: onnx.TensorProto) -> None:
        self.constants[tensor.name] = tensor
        self.types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)

    def _static_shape(self, name: str) -> list[int] | None:
        tensor = self.types.get(name, onnx.TypeProto()).tensor_type
        is_static = tensor.HasField("shape") and all(
            dim.HasField("dim_value") for dim in tensor.shape.dim
        )
        return [dim.dim_value for dim in tensor.shape.dim] if is_static else None

    def _is_small(self, name: str) -> bool:
        shape = self._static_shape(name)
        return shape is not None and math.prod(shape) <= _MAX_FOLDED_VALUES
