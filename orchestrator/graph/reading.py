"""Reading a user's ONNX file, and refusing a damaged one so that later passes can trust it.

External data may not reach outside the file's folder. ONNX's own checker is too strict here:
TensorRT takes unknown operators for plugins, and ignores unknown attributes.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import defs, helper, numpy_helper

from orchestrator.arrays import Array
from orchestrator.errors import InputError
from orchestrator.graph.graph import (
    ONNX_ERRORS,
    PROTOBUF_LIMIT,
    STANDARD_DOMAINS,
    Graph,
    Weight,
    copy_of,
    is_large_float,
    opset_of,
    set_items,
)
from orchestrator.graph.scopes import nodes_within
from orchestrator.text import require_file

MAX_NODES = 1_000_000
_MAX_OPSET = 1000
_EXPORT_AGAIN = "Check that the download is whole, or export the model again."


def read_onnx(path: Path, add_file: Callable[[str, Path], object] = lambda *_: None) -> Graph:
    """The validated graph. `add_file` is given the role and path of each file before it is read."""
    add_file("onnx", path)
    model = _parse(path)
    _hoist_constants(model.graph)
    _bypass_aliases(model.graph)
    files: dict[str, Path] = {}
    for tensor in filter(_is_external, _tensors(model.graph)):
        role, file, (offset, length) = _role(tensor), _locate(tensor, path), _span(tensor, path)
        add_file(role, files.setdefault(role, file))
        if not 0 <= offset <= offset + length <= (size := require_file(file)):
            raise InputError(
                f"{file} has {size:,} bytes, but {tensor.name!r} ends at {offset + length:,}.",
                _EXPORT_AGAIN,
            )
    values = partial(_values, model_path=path, files=files)

    weights = {}
    for tensor in filter(is_large_float, model.graph.initializer):
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        weights[tensor.name] = Weight(tuple(tensor.dims), partial(values, tensor), dtype)
    small = [tensor for tensor in model.graph.initializer if not is_large_float(tensor)]
    set_items(model.graph.initializer, small)
    for tensor in model.graph.initializer:
        values(tensor)  # Raises if the tensor is damaged.
    for tensor in filter(_is_external, _tensors(model.graph)):
        tensor.CopyFrom(numpy_helper.from_array(values(tensor), tensor.name))
    graph = Graph(copy_of(model), weights)
    if fault := _find_fault(graph):
        raise InputError(f"{path} is damaged: {fault}.", _EXPORT_AGAIN)
    return graph


def with_external_data(graph: Graph, files: Mapping[str, Path]) -> Graph:
    """A graph from `read_onnx`, with its weights read from other files of the same roles."""
    weights = {
        name: replace(weight, read=partial(cast(Callable[..., Array], weight.read), files=files))
        for name, weight in graph.weights.items()
    }
    return replace(graph, weights=weights)


def _parse(path: Path) -> onnx.ModelProto:
    if require_file(path) > PROTOBUF_LIMIT:
        raise InputError(f"{path} is over protobuf's 2 GiB.", "Export it with external data.")
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise InputError(f"{path} is not a whole ONNX file.", _EXPORT_AGAIN) from error
    graph = model.graph
    if not (graph.node and graph.input and graph.output and 0 < opset_of(model) < _MAX_OPSET):
        raise InputError(f"{path} is not a whole ONNX model.", _EXPORT_AGAIN)
    if len(graph.node) > MAX_NODES:
        raise InputError(f"{path} has more than {MAX_NODES:,} nodes.", "Simplify the model.")
    if _has_invalid_utf8(graph):
        raise InputError(f"{path} is damaged: a name in it is not text.", _EXPORT_AGAIN)
    # TensorRT finds a plugin whose domain was never imported, but shape inference stops at it.
    imported = {*STANDARD_DOMAINS, *(entry.domain for entry in model.opset_import)}
    for domain in sorted({node.domain for node in nodes_within(graph)} - imported):
        model.opset_import.add(domain=domain, version=1)
    # Old exporters list the weights as inputs too, which keeps them from being folded.
    constants = {tensor.name for tensor in graph.initializer}
    set_items(graph.input, [value for value in graph.input if value.name not in constants])
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type not in helper.get_all_tensor_dtypes():
            raise InputError(
                f"{path}: {value.name!r} is not a tensor of a known type.",
                "TensorRT takes and returns only tensors: export the model that way.",
            )
    model.ir_version = ir_version_for(model)
    return model


def ir_version_for(model: onnx.ModelProto) -> int:
    """The oldest IR version that can store the model, so that old parsers do not warn."""
    needed = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    return max(needed, 8 if model.functions else 4)


def _hoist_constants(graph: onnx.GraphProto) -> None:
    """Turn Constant nodes into initializers, so that later passes know one kind of constant."""
    outputs = {value.name for value in graph.output}
    kept = []
    for node in reversed(graph.node):
        is_tensor = [attribute.name for attribute in node.attribute] == ["value"]
        if node.op_type == "Constant" and is_tensor and set(node.output) - outputs:
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
        else:
            kept.append(node)
    set_items(graph.node, kept[::-1])


def _bypass_aliases(graph: onnx.GraphProto) -> None:
    """PyTorch shares equal weights through Identity nodes, but parsers want the constant itself."""
    origins = {tensor.name: tensor.name for tensor in graph.initializer}
    outputs = {value.name for value in graph.output}
    kept = []
    for node in graph.node:
        is_alias = node.op_type == "Identity" and len(node.input) == len(node.output) == 1
        if is_alias and node.input[0] in origins and node.output[0] not in outputs:
            origins[node.output[0]] = origins[node.input[0]]
        else:
            kept.append(node)
    if len(kept) < len(graph.node):
        set_items(graph.node, kept)
        for node in nodes_within(graph):
            node.input[:] = [origins.get(name, name) for name in node.input]


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    for node in graph.node:
        for attribute in node.attribute:
            sparse = attribute.sparse_tensor
            yield from (attribute.t, *attribute.tensors, sparse.values, sparse.indices)
            for subgraph in (attribute.g, *attribute.graphs):
                yield from _tensors(subgraph)


def _is_external(tensor: onnx.TensorProto) -> bool:
    return bool(tensor.data_location == onnx.TensorProto.EXTERNAL)


def _external(tensor: onnx.TensorProto) -> dict[str, str]:
    return {"location": "", **{entry.key: entry.value for entry in tensor.external_data}}


def _role(tensor: onnx.TensorProto) -> str:
    return f"data {_external(tensor)['location']}"


def _span(tensor: onnx.TensorProto, model_path: Path) -> tuple[int, int]:
    """The offset and length of a tensor's external data."""
    entries = _external(tensor)
    try:
        item_bytes = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        length = int(entries.get("length", math.prod(tensor.dims) * item_bytes))
        return int(entries.get("offset", 0)), length
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(tensor, model_path) from error


def _damaged(tensor: onnx.TensorProto, model_path: Path) -> InputError:
    return InputError(f"{model_path}: {tensor.name!r} is damaged.", _EXPORT_AGAIN)


def _locate(tensor: onnx.TensorProto, model_path: Path) -> Path:
    """The file of a tensor's external data."""
    entries, folder = _external(tensor), model_path.parent.resolve()
    try:
        path = (folder / entries["location"]).resolve()
    except (ValueError, TypeError, RuntimeError) as error:
        raise _damaged(tensor, model_path) from error
    if not path.is_relative_to(folder):
        raise InputError(
            f"{model_path} keeps {tensor.name!r} in {entries['location']!r}, outside its folder.",
            "Save the model again with its data in a real file beside it.",
        )
    return path


def _values(tensor: onnx.TensorProto, *, model_path: Path, files: Mapping[str, Path]) -> Array:
    if _is_external(tensor):
        offset, length = _span(tensor, model_path)
        with files[_role(tensor)].open("rb") as stream:
            stream.seek(offset)
            tensor = onnx.TensorProto(
                name=tensor.name,
                dims=tensor.dims,
                data_type=tensor.data_type,
                raw_data=stream.read(length),
            )
    try:
        values = numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise _damaged(tensor, model_path) from error
    # Infinities are left alone: attention masks contain them on purpose.
    if values.dtype.kind == "f" and np.isnan(values).any():
        raise InputError(
            f"{model_path} has NaN values in {tensor.name!r}.",
            "The training diverged or the file is damaged: export an earlier checkpoint.",
        )
    return values


def _has_invalid_utf8(graph: onnx.GraphProto) -> bool:
    """Protobuf gives bytes for a string that is not UTF-8."""
    texts = {value.name for value in (*graph.input, *graph.output, *graph.value_info)}
    texts.update(tensor.name for tensor in graph.initializer)
    for node in nodes_within(graph):
        texts.update((node.name, node.op_type, node.domain), node.input, node.output)
        texts.update(attribute.name for attribute in node.attribute)
    return any(isinstance(text, bytes) for text in texts)


def _find_fault(graph: Graph) -> str | None:
    """Describe the graph's first fault, as a clause for an error message."""
    body = graph.proto.graph
    known = {*graph.weights, "", *(value.name for value in body.input)}
    known.update(tensor.name for tensor in body.initializer)
    known.update(sparse.values.name for sparse in body.sparse_initializer)
    known.update(output for node in body.node for output in node.output)
    used = [source for node in body.node for source in node.input]
    for tensor in (*used, *(value.name for value in body.output)):
        if tensor not in known:
            return f"it uses the tensor {tensor!r}, which nothing makes"
    opset = graph.opset
    for node in nodes_within(body):
        if node.domain in STANDARD_DOMAINS and (problem := _schema_violation(node, opset)):
            return f"the {node.op_type} {node.name or next(iter(node.output), '')!r} {problem}"
    try:
        onnx.shape_inference.infer_shapes(graph.without_weights())
    except ONNX_ERRORS as error:
        return str(error).strip().partition("\n")[0].rstrip(".")
    return None


@cache
def schema_of(op: str, opset: int) -> defs.OpSchema | None:
    return defs.get_schema(op, opset) if defs.has(op, opset) else None


def _schema_violation(node: onnx.NodeProto, opset: int) -> str | None:
    if not (schema := schema_of(node.op_type, opset)):
        return None
    if not schema.min_input <= len(node.input) <= schema.max_input:
        return f"has {len(node.input)} inputs, which opset {opset} does not allow"
    if not any(node.output) or len(node.output) > schema.max_output:
        return f"has {len(node.output)} outputs, which opset {opset} does not allow"
    formal: dict[str, Any] = schema.attributes if node.attribute else {}
    for attribute in node.attribute:
        if attribute.name in formal and attribute.type != formal[attribute.name].type.value:
            return f"has the wrong type of {attribute.name}"
    return None
