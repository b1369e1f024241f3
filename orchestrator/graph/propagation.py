"""Everything that follows from a graph's input shapes: each tensor's type, and the constants.

It goes node by node, because a shape often needs values that were computed from earlier shapes.
No weight is read, and the shapes that the file declares inside the graph are not trusted.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from orchestrator.arrays import Array
from orchestrator.errors import InputError
from orchestrator.graph.evaluation import (
    as_shape_values,
    evaluate,
    evaluate_symbolic,
    is_in_numpy,
    is_symbolic,
)
from orchestrator.graph.graph import ONNX_ERRORS, STANDARD_DOMAINS, Graph, Weight
from orchestrator.graph.inference import UNKNOWN, Misfit, TensorType, format_dims, infer_outputs
from orchestrator.graph.reading import schema_of
from orchestrator.graph.topology import attributes_of, label_of, names_read_by

MAX_GROWTH_BYTES = 1 << 20
"""What folding one node may add to the file. YOLO's anchors fit up to a size of 2,500."""
_MAX_TOTAL_GROWTH_BYTES = 8 << 20
_MAX_EAGER_VALUES = 4096
_MAX_DEFERRED_NODES = 200
_REMEDY = (
    "Use the batch and size that it was exported for, or export it again for these. "
    "A dynamic size must usually be a multiple of 32."
)
_NEVER_FOLDED = frozenset(
    {"DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"}
    | {"Bernoulli", "Dropout", "Multinomial"}
    | {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
_FOLDED_TYPES = frozenset(
    {TensorProto.BOOL, TensorProto.DOUBLE, TensorProto.FLOAT, TensorProto.FLOAT16}
    | {TensorProto.INT8, TensorProto.INT32, TensorProto.INT64, TensorProto.UINT8}
)


class Constant(NamedTuple):
    weight: Weight
    deferred_nodes: int = 0
    """How many nodes are evaluated each time that it is read."""


class Propagation:
    """Raises `InputError` if a node cannot run. `shapes` replace those of the named inputs."""

    def __init__(self, graph: Graph, shapes: Mapping[str, Sequence[int | None]], name: str) -> None:
        self.types: dict[str, TensorType] = {}
        self.constants: dict[str, Constant] = {}
        self.values: dict[str, Array] = {}
        """The small constants, and the shapes that have symbols for their dynamic axes."""
        self.nodes: list[NodeProto] = []
        """The graph's, with an If replaced by its branch where the condition is known."""
        self._graph, self._name, self._opset = graph, name, graph.opset
        self._spare_bytes = float(_MAX_TOTAL_GROWTH_BYTES)
        self._batch_merged_by: dict[str, NodeProto] = {}
        body = graph.proto.graph
        self._readers = Counter(source for node in body.node for source in node.input)
        for value in body.input:
            self._add_input(value, shapes.get(value.name))
        for key, weight in graph.weights.items():
            self._add_constant(key, Constant(weight))
        for tensor in body.initializer:
            self._add_initializer(tensor)
        self._visit(body.node)
        self._check_batch()

    def _add_input(self, value: onnx.ValueInfoProto, shape: Sequence[int | None] | None) -> None:
        if not (declared := TensorType.of(value.type)):
            return
        if declared.dims is not None:
            # Exporters give unequal axes one name, so each gets a symbol of its own.
            dims = (s if isinstance(s, int) and s > 0 else UNKNOWN for s in shape or declared.dims)
            declared = declared._replace(dims=tuple(dims))
        self._add_type(value.name, declared)

    def _add_type(self, name: str, kind: TensorType) -> None:
        if kind.dims and UNKNOWN in kind.dims:
            dims = (symbol_of(name, n) if s == UNKNOWN else s for n, s in enumerate(kind.dims))
            kind = kind._replace(dims=tuple(dims))
        self.types[name] = kind

    def _add_initializer(self, tensor: TensorProto) -> None:
        self.types[tensor.name] = kind = TensorType(tensor.data_type, tuple(tensor.dims))
        if kind.element not in _FOLDED_TYPES:
            return
        if math.prod(kind.shape) <= _MAX_EAGER_VALUES:
            self._add_values(tensor.name, numpy_helper.to_array(tensor))
        else:
            weight = Weight(kind.shape, partial(numpy_helper.to_array, tensor), kind.dtype)
            self.constants[tensor.name] = Constant(weight)

    def _add_constant(self, name: str, constant: Constant) -> None:
        element = helper.np_dtype_to_tensor_dtype(constant.weight.dtype)
        self.types[name] = TensorType(element, constant.weight.shape)
        self.constants[name] = constant

    def _add_values(self, name: str, values: Array) -> None:
        self.values[name] = values
        if not is_symbolic(values):
            self.constants[name] = Constant(Weight.of(values))

    def _visit(self, nodes: Iterable[NodeProto]) -> None:
        for node in nodes:
            is_standard = node.domain in STANDARD_DOMAINS and schema_of(node.op_type, self._opset)
            if is_standard and (branch := self._taken_branch(node)):
                self._visit(_inlined_branch(node, branch))
                continue
            self.nodes.append(node)
            if not is_standard or not all(name in self.types for name in node.input if name):
                continue
            if node.op_type in ("If", "Loop", "Scan"):
                self._infer_control_flow(node)
                continue
            try:
                self._infer(node)
            except Misfit as misfit:
                raise self._refusal(node, str(misfit)) from misfit

    def _taken_branch(self, node: NodeProto) -> onnx.GraphProto | None:
        if node.op_type != "If" or (condition := self.values.get(node.input[0])) is None:
            return None
        return attributes_of(node).get("then_branch" if condition.all() else "else_branch")

    def _infer_control_flow(self, node: NodeProto) -> None:
        """A body's misfit is no fault, since that body may never run."""
        scope = {n: self.types[n].to_proto() for n in names_read_by(node) if n in self.types}
        with suppress(*ONNX_ERRORS):
            schema, imports = schema_of(node.op_type, self._opset), self._graph.proto.opset_import
            assert schema
            found = onnx.shape_inference.infer_node_outputs(
                schema, node, scope, opset_imports=list(imports)
            )
            for name, proto in found.items():
                if not (kind := TensorType.of(proto)):
                    continue
                dims = (size if isinstance(size, int) else UNKNOWN for size in kind.dims or ())
                self._add_type(name, kind._replace(dims=kind.dims and tuple(dims)))

    def _infer(self, node: NodeProto) -> None:
        sources = list(node.input)
        values = [self.values.get(name) for name in sources]
        outputs = infer_outputs(node, [self.types.get(n) for n in sources], values, self._opset)
        for name, kind in zip(node.output, outputs, strict=True):
            if name and kind:
                self._add_type(name, kind)
        self._follow_batch(node, sources)
        static = [o for o in outputs if o and o.is_static and o.element in _FOLDED_TYPES]
        if len(static) == len(outputs) and all(node.output) and node.op_type not in _NEVER_FOLDED:
            self._compute(node, list(filter(None, sources)), values, static)

    def _compute(
        self,
        node: NodeProto,
        sources: Sequence[str],
        values: Sequence[Array | None],
        outputs: Sequence[TensorType],
    ) -> None:
        is_small = all(math.prod(output.shape) <= _MAX_EAGER_VALUES for output in outputs)
        has_values = is_small and all(name in self.values for name in sources)
        if node.op_type in ("Shape", "Size"):
            self._compute_shape(node, self.types[sources[0]], outputs[0])
        elif not all(name in self.constants for name in sources):
            if has_values and (result := evaluate_symbolic(node, values, outputs[0])) is not None:
                self._add_values(node.output[0], result)
        elif has_values:
            # ONNX's evaluator raises whatever numpy does. Such a node is left to TensorRT.
            with suppress(Exception):
                results = evaluate(node, values, outputs, self._opset)
                for name, result in zip(node.output, results, strict=True):
                    self._add_values(name, result)
        elif is_in_numpy(node, self._opset):
            self._defer(node, sources, outputs[0])

    def _compute_shape(self, node: NodeProto, source: TensorType, output: TensorType) -> None:
        if node.op_type == "Size" and source.is_static:
            self._add_values(node.output[0], np.array(math.prod(source.shape), output.dtype))
        elif node.op_type == "Shape" and source.dims is not None:
            bounds = attributes_of(node)
            dims = np.array(source.dims[bounds.get("start") : bounds.get("end")], object)
            self._add_values(node.output[0], as_shape_values(dims, output))

    def _defer(self, node: NodeProto, sources: Sequence[str], output: TensorType) -> None:
        """Make a constant that is computed when it is written, as a weight is read only then."""
        inputs = [self.constants.get(name) for name in node.input]
        cost = 1 + sum(each.deferred_nodes for each in inputs if each)
        # An input leaves the file once all its readers are folded.
        freed = sum(self.constants[n].weight.size_bytes / (self._readers[n] or 1) for n in sources)
        growth = math.prod(output.shape) * output.dtype.itemsize - freed
        if cost > _MAX_DEFERRED_NODES or growth > min(MAX_GROWTH_BYTES, self._spare_bytes):
            return
        self._spare_bytes -= max(growth, 0)
        read = partial(_read_deferred, node, inputs, output, self._opset, self._name)
        self.constants[node.output[0]] = Constant(Weight(output.shape, read, output.dtype), cost)

    def _follow_batch(self, node: NodeProto, sources: Sequence[str]) -> None:
        """Note what comes from a Reshape that has a batch of 1 written in it, but gets more."""
        culprit = next(filter(None, map(self._batch_merged_by.get, sources)), None)
        if not culprit and node.op_type == "Reshape" and sources[0] not in self.constants:
            before, after = self._batch_of(sources[0]), self._batch_of(node.output[0])
            batches = (self._batch_of(value.name) for value in self._graph.proto.graph.input)
            if before and after == 1 != before and before in batches:
                culprit = node
        if culprit:
            lacking = (name for name in node.output if self._batch_of(name) == 1)
            self._batch_merged_by.update(dict.fromkeys(lacking, culprit))

    def _batch_of(self, name: str) -> int | str | None:
        kind = self.types.get(name)
        return kind.dims[0] if kind and kind.dims else None

    def _check_batch(self) -> None:
        """Such a Reshape with a -1 fails nowhere, and mixes the images of a batch."""
        body = self._graph.proto.graph
        batches = {_batch_name(value) for value in body.input if self._batch_of(value.name) != 1}
        for value in body.output:
            if _batch_name(value) in batches - {""} and value.name in self._batch_merged_by:
                raise self._refusal(self._batch_merged_by[value.name], "fixes the batch at 1")

    def _refusal(self, node: NodeProto, problem: str) -> InputError:
        cause = f"its {node.op_type} {label_of(node)!r} {problem}"
        if culprit := next(filter(None, map(self._batch_merged_by.get, node.input)), None):
            cause += f" (the Reshape {label_of(culprit)!r} fixes the batch at 1)"
        inputs = (
            f"{spec.name!r} is {format_dims(self.types[spec.name].dims or ())}"
            for spec in self._graph.inputs
        )
        return InputError(
            f"{self._name} cannot run at this size: {cause}, when {' and '.join(inputs)}.",
            _REMEDY,
        )


def symbol_of(tensor: str, axis: int) -> str:
    return f"{tensor}[{axis}]"


def _batch_name(value: onnx.ValueInfoProto) -> str:
    return next((dim.dim_param for dim in value.type.tensor_type.shape.dim), "")


def _read_deferred(
    node: NodeProto, inputs: Sequence[Constant | None], output: TensorType, opset: int, name: str
) -> Array:
    values = [each.weight.read() if each else None for each in inputs]
    try:
        return evaluate(node, values, [output], opset)[0]
    except (IndexError, TypeError, ValueError) as error:
        raise InputError(
            f"{name} cannot run at this size: its {node.op_type} {label_of(node)!r} fails.",
            _REMEDY,
        ) from error


def _inlined_branch(node: NodeProto, branch: onnx.GraphProto) -> Iterator[NodeProto]:
    """The nodes that replace an If. Their tensors are renamed, since other bodies reuse names."""
    body = onnx.GraphProto()
    body.CopyFrom(branch)
    nodes = [helper.make_node("Constant", [], [t.name], value=t) for t in body.initializer]
    nodes += body.node
    names = {name: f"{node.output[0]}.{name}" for n in nodes for name in n.output if name}
    for inner in nodes:
        rename(inner, names)
        yield inner
    for result, output in zip(body.output, node.output, strict=False):
        yield helper.make_node("Identity", [names.get(result.name, result.name)], [output])


def rename(node: NodeProto, names: Mapping[str, str]) -> None:
    for tensors in (node.input, node.output):
        tensors[:] = [names.get(name, name) for name in tensors]
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        for value in body.output:
            value.name = names.get(value.name, value.name)
        for inner in body.node:
            rename(inner, names)
