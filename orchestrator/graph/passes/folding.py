"""Fixing a graph's input shapes, and folding the constants that follow from them.

An export with dynamic axes reads sizes through Shape, Gather and Concat nodes, and makes its grids
with Range and Expand. Older parsers need those to be constants. Every tensor that is left keeps
its name, which calibration caches rely on.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx
from onnx import inliner, numpy_helper

from orchestrator.graph.graph import Graph, copy_of, is_large_weight, set_items
from orchestrator.graph.inference import TensorType
from orchestrator.graph.propagation import MAX_GROWTH_BYTES, Propagation, symbol_of
from orchestrator.graph.topology import WEIGHTED_OPS, names_read_by

_ANY_MODEL = "The model"


def fix_shapes(graph: Graph, shapes: Mapping[str, Sequence[int | None]]) -> Graph:
    """Fix the named inputs' axes, but for those given as `None`, and infer the outputs' shapes.

    Raises `InputError` if a node cannot take them.
    """
    types = Propagation(inlined(graph), shapes, _ANY_MODEL).types
    model = copy_of(graph.proto)
    for value in (value for value in model.graph.input if value.name in shapes):
        for dim, size in zip(value.type.tensor_type.shape.dim, shapes[value.name], strict=True):
            if size and dim.dim_value != size:
                dim.dim_value = size
                del model.graph.value_info[:]
    _declare_outputs(model.graph, types)
    return replace(graph, proto=model)


def require_runnable(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> None:
    """Raise `InputError` if a node cannot run when the named inputs have these shapes."""
    Propagation(inlined(graph), shapes, _ANY_MODEL)


def fold_constants(graph: Graph, name: str = _ANY_MODEL) -> Graph:
    """The graph without the nodes whose values follow from its constants and inputs' shapes."""
    known = Propagation(graph, {}, name)
    nodes, read = _remaining_nodes(known, {spec.name for spec in graph.outputs})
    made = {output for node in nodes for output in node.output}
    kernels = {source for node in nodes if node.op_type in WEIGHTED_OPS for source in node.input}
    initializers = {t.name: t for t in graph.proto.graph.initializer if t.name in read}
    weights = {key: weight for key, weight in graph.weights.items() if key in read}
    for key, (weight, _) in known.constants.items():
        if key not in read or key in made or key in initializers or key in weights:
            continue
        # A mask or grid goes with the nodes, where the FP16 pass sees whether its values fit.
        if is_large_weight(weight) and (key in kernels or weight.size_bytes > MAX_GROWTH_BYTES):
            weights[key] = weight
        else:
            initializers[key] = numpy_helper.from_array(weight.read(), key)
    model = copy_of(graph.proto)
    set_items(model.graph.node, nodes)
    set_items(model.graph.initializer, list(initializers.values()))
    set_items(model.graph.value_info, [v for v in graph.proto.graph.value_info if v.name in made])
    return replace(graph, proto=model, weights=weights)


def _remaining_nodes(
    known: Propagation, outputs: set[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that must still run, and the tensors that they or the graph's user read."""

    def is_arithmetic(node: onnx.NodeProto) -> bool:
        is_known = all(name in known.values or name in known.constants for name in node.output)
        return is_known and outputs.isdisjoint(node.output)

    read = outputs.union(*(names_read_by(n) for n in known.nodes if not is_arithmetic(n)))
    kept = []
    for node in reversed(known.nodes):
        if not is_arithmetic(node):
            kept.append(node)
        elif node.output[0] in read and node.output[0] not in known.constants:  # A dynamic axis.
            kept.append(node)
            read.update(node.input)
    return kept[::-1], read


def inlined(graph: Graph) -> Graph:
    """Without its functions, but for those that import another opset than the model's."""
    if not graph.proto.functions:
        return graph
    return replace(graph, proto=inliner.inline_local_functions(graph.proto))


def _declare_outputs(body: onnx.GraphProto, types: Mapping[str, TensorType]) -> None:
    """Write down the inferred shapes. Where an axis is not known, the file's own word stands."""
    input_axes = {
        symbol_of(value.name, axis): dim.dim_param
        for value in body.input
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
    }
    for value in body.output:
        if not (kind := types.get(value.name)) or kind.dims is None:
            continue
        shape = value.type.tensor_type.shape
        if len(shape.dim) != len(kind.dims):
            set_items(shape.dim, [onnx.TensorShapeProto.Dimension()] * len(kind.dims))
        for dim, size in zip(shape.dim, kind.dims, strict=True):
            if isinstance(size, int):
                dim.dim_value = size
            elif size in input_axes:
                dim.dim_param = input_axes[size] or size
