"""Putting a network's graph between the preprocessing and the NMS."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from orchestrator.end_to_end.decode import as_float, decode
from orchestrator.end_to_end.interface import EndToEnd
from orchestrator.end_to_end.nodes import Nodes
from orchestrator.end_to_end.preprocess import preprocess
from orchestrator.end_to_end.rules import nms_form
from orchestrator.end_to_end.selection import select
from orchestrator.graph.builder import GraphBuilder
from orchestrator.graph.graph import STANDARD_DOMAINS, Graph, TensorSpec, copy_of, set_items
from orchestrator.graph.passes.opset import raise_opset
from orchestrator.graph.propagation import rename

_OPSET = 11  # The first whose Resize samples as OpenCV does.


def end_to_end_graph(network: Graph, engine: EndToEnd) -> Graph:
    """`network` is the plain graph, as it would be sent. The new nodes all stay in FP32."""
    network = raise_opset(network, _OPSET) if network.opset < _OPSET else network
    # The model may have a tensor with the name of one of the new outputs.
    moved = {spec.name: f"{spec.name}/network" for spec in engine.outputs}
    builder = GraphBuilder("", network.opset)
    with builder.in_fp32():
        # The network's input keeps its name, by which a calibration cache has its scale.
        names = {_add_front(builder, engine): engine.network.name}
        for node in copy_of(network.proto).graph.node:
            rename(node, moved)
            builder.keep(node)
        sources = [replace(spec, name=moved.get(spec.name, spec.name)) for spec in engine.sources]
        for result, spec in zip(_add_back(builder, engine, sources), engine.outputs, strict=True):
            names[result] = spec.name
            builder.output(spec.name, [side or 0 for side in spec.shape], spec.dtype)
    added = builder.finish()
    proto = _with_rest_of(network.proto, added.proto)
    for node in proto.graph.node:
        rename(node, names)
    known = [v for v in proto.graph.value_info if v.name not in names and v.name not in moved]
    set_items(proto.graph.value_info, known)
    pinned = {moved.get(name, name) for name in network.fp32_tensors} | added.fp32_tensors
    return replace(network, proto=proto, fp32_tensors=frozenset(names.get(n, n) for n in pinned))


def _with_rest_of(network: onnx.ModelProto, model: onnx.ModelProto) -> onnx.ModelProto:
    """Add all that the network's nodes need."""
    model.ir_version = max(model.ir_version, network.ir_version)
    model.graph.name = network.graph.name
    model.functions.extend(network.functions)
    model.graph.initializer.extend(network.graph.initializer)
    model.graph.value_info.extend(network.graph.value_info)
    domains = {each.domain for each in model.opset_import} | set(STANDARD_DOMAINS)
    model.opset_import.extend(each for each in network.opset_import if each.domain not in domains)
    return model


def _add_front(builder: GraphBuilder, engine: EndToEnd) -> str:
    n, source, network = Nodes(builder, "preprocess"), engine.input, engine.network
    builder.input(source.name, [side or 0 for side in source.shape], source.dtype)
    for name, values in network.constants.items():
        builder.constant(name, values, values.dtype)
    pixels = preprocess(n, source, engine.options.frame, engine.form)
    if network.dtype == "float32":
        return pixels
    return n("Cast", pixels, to=helper.np_dtype_to_tensor_dtype(np.dtype(network.dtype)))


def _add_back(builder: GraphBuilder, engine: EndToEnd, sources: list[TensorSpec]) -> list[str]:
    """Returns the tensors that are to be the engine's outputs."""
    decoder, size, batch = engine.decoder, engine.size, engine.network.shape[0]
    tables = sources[: len(engine.tables)]
    left, top, right, bottom = np.multiply(engine.network_box, (*size, *size)).tolist()
    n = Nodes(builder, "decode")
    found = decode(n, decoder, tables, batch, engine.network.size, (left, top, right, bottom))
    columns = engine.table_shape[1]
    classes = engine.model.describe().get("classes") or (
        columns - decoder.first_class - decoder.task.values
    )
    n = Nodes(builder, "nms")
    form = nms_form(engine.model, engine.tensorrt)
    number, kept = select(n, found, form, classes, engine.options)

    boxes = n("Min", n("Relu", kept.boxes), (*size, *size))
    results = [number, boxes, kept.scores, kept.classes]
    if kept.extras:
        results.append(n.reshape(kept.extras, *(side or 0 for side in engine.outputs[4].shape)))
    if decoder.task.kind == "keypoints":
        limits = (*size, 1)[: decoder.task.per_keypoint]
        results[-1] = n("Min", n("Relu", results[-1]), limits)
    if decoder.task.kind == "mask":
        results.append(as_float(n, sources[-1]))
    return results
