"""Converting a graph to an opset that one TensorRT reads."""

from dataclasses import replace

import onnx
from onnx import version_converter

from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.errors import Blocked
from orchestrator.graph.graph import Graph
from orchestrator.graph.passes.lowering import CannotLower, lower
from orchestrator.graph.reading import ir_version_for
from orchestrator.graph.validation import ONNX_ERRORS


def fit_opset(graph: Graph, tensorrt: TensorRTCapabilities, name: str) -> Graph:
    """The same computation at an opset that `tensorrt` reads, or `Blocked`."""
    wanted = min(max(graph.opset, tensorrt.min_opset), tensorrt.max_opset)
    try:
        return with_opset(graph, wanted)
    except (CannotLower, version_converter.ConvertError, *ONNX_ERRORS) as error:
        detail = str(error).strip().splitlines()[0].rpartition("failed: ")[2].rstrip(".")
        raise Blocked(
            f"{name} has opset {graph.opset}, and {tensorrt} reads {tensorrt.min_opset} to "
            f"{tensorrt.max_opset}. It cannot be converted: {detail}.",
            f"Export it again with opset {wanted}.",
        ) from error


def with_opset(graph: Graph, opset: int) -> Graph:
    if graph.opset > opset:
        graph = lower(graph, opset)
        onnx.shape_inference.infer_shapes(graph.outline(), check_type=True)
    if graph.opset == opset:
        return graph
    model = version_converter.convert_version(graph.outline(), opset)
    inputs = [value for value in model.graph.input if value.name not in graph.weights]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = ir_version_for(model)
    return replace(graph, proto=model)
