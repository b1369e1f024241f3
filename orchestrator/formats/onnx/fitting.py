"""Fitting a user's graph to one TensorRT's ONNX parser, or saying why that cannot be done."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnx import defs, version_converter

from orchestrator.capabilities import (
    TensorRTCapabilities,
    boards_left_behind,
    capabilities_of,
    first_jetpack_with,
)
from orchestrator.errors import Blocked
from orchestrator.formats.base import Route
from orchestrator.graph.graph import ONNX_ERRORS, Graph
from orchestrator.graph.operators import is_in_some_version, parser_versions, support_of
from orchestrator.graph.passes.expansions import expand_operators
from orchestrator.graph.passes.folding import fold_constants, inlined
from orchestrator.graph.passes.instance_norm import expand_instance_norm
from orchestrator.graph.passes.int8_weights import requantise_int8_weights
from orchestrator.graph.passes.opset import lower_opset, raise_opset
from orchestrator.graph.passes.resize import resize_by_matrices
from orchestrator.graph.passes.spelling import respell
from orchestrator.graph.refusals import NOT_CONSTANT, ParserRefusal, find_refusals
from orchestrator.graph.scopes import nodes_within
from orchestrator.graph.topology import QDQ_OPS
from orchestrator.text import first_few

_INTEGER_OPERATORS = {
    "ConvInteger",
    "DynamicQuantizeLinear",
    "DynamicQuantizeLSTM",
    "DynamicQuantizeMatMul",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "QGemm",
}
"""With the QLinear family, what onnxruntime's quantiser writes for a CPU."""
_CONVERSION_ERRORS = (version_converter.ConvertError, *ONNX_ERRORS)
_NMS = {"NonMaxSuppression", "NonZero", "Trilu"}


def fit_to_parser(graph: Graph, route: Route, name: str) -> Graph:
    """The graph as that parser reads it, or `Blocked`."""
    tensorrt = route.tensorrt
    try:
        fitted, refusals = try_fitting(graph, route)
    except _CONVERSION_ERRORS as error:
        detail = str(error).strip().splitlines()[0].rpartition("failed: ")[2].rstrip(".")
        raise Blocked(
            f"{name} has opset {graph.opset}, and {tensorrt} reads {tensorrt.min_opset} to "
            f"{tensorrt.max_opset}. It cannot be converted: {detail}.",
            f"Export it again with opset {_nearest_opset(graph, tensorrt)}.",
        ) from error
    if refusals:
        raise Blocked(
            f"{tensorrt} cannot read {name}, which has {_describe(refusals)}.",
            " ".join(_advice(refusals, graph, route)),
        )
    return fitted


def try_fitting(graph: Graph, route: Route) -> tuple[Graph, list[ParserRefusal]]:
    """The graph with every exact rewrite that the parser needs, and what it would still refuse."""
    tensorrt, support = route.tensorrt, support_of(route.tensorrt)
    opset = _nearest_opset(graph, tensorrt)
    graph = expand_operators(respell(inlined(graph)), support, opset)
    refusals: list[ParserRefusal] = []
    if opset > graph.opset:
        graph = raise_opset(graph, opset)
    elif opset < graph.opset:
        graph, refusals = lower_opset(graph, opset, support)
    if tensorrt.at_least(7) and not tensorrt.at_least(7, 1):
        graph = resize_by_matrices(graph)
    if not tensorrt.at_least(10):
        graph = requantise_int8_weights(expand_instance_norm(graph))
    refusals += find_refusals(graph, support)
    return graph, [r for r in refusals if not _may_be_supplied(r, graph, route)]


def refuse_unknown_operators(graph: Graph, name: str) -> None:
    """With no target and no plugin library, raise `Blocked` for nodes that no TensorRT reads."""
    # Folding is slow beside this search, but may remove a node that only has constant inputs.
    if _unknown_operators(graph) and (refusals := _unknown_operators(fold_constants(graph, name))):
        newest = capabilities_of(parser_versions()[-1])
        raise Blocked(
            f"No TensorRT can read {name}, which has {_describe(refusals)}.",
            " ".join(_advice(refusals, graph, Route("onnx", newest))),
        )


def _unknown_operators(graph: Graph) -> list[ParserRefusal]:
    graph = inlined(graph)
    functions = {function.name for function in graph.proto.functions}
    return [
        ParserRefusal.of("operator", node)
        for node in nodes_within(graph.proto.graph)
        if not (is_in_some_version(node.op_type) or node.op_type in functions)
    ]


def _nearest_opset(graph: Graph, tensorrt: TensorRTCapabilities) -> int:
    return min(max(graph.opset, tensorrt.min_opset), tensorrt.max_opset)


def _takes_plugins(tensorrt: TensorRTCapabilities) -> bool:
    return tensorrt.at_least(7, 1)


def _may_be_supplied(refusal: ParserRefusal, graph: Graph, route: Route) -> bool:
    """Whether a plugin library or one of the model's functions can stand in for an importer."""
    is_function = any(function.name == refusal.subject for function in graph.proto.functions)
    return refusal.kind == "operator" and (
        (bool(route.plugin_libraries) and _takes_plugins(route.tensorrt))
        or (is_function and route.tensorrt.at_least(10))
    )


def _describe(refusals: Sequence[ParserRefusal]) -> str:
    """Each operator once, with its reasons and the first few of its nodes."""
    parts = []
    for subject in dict.fromkeys(refusal.subject for refusal in refusals):
        own = [refusal for refusal in refusals if refusal.subject == subject]
        details = " and ".join(dict.fromkeys(refusal.detail for refusal in own if refusal.detail))
        names = first_few(list(dict.fromkeys(repr(refusal.name) for refusal in own)), 3)
        parts.append(f"{subject} {details}".rstrip() + f" ({names})")
    return "; ".join(parts)


def _advice(refusals: Sequence[ParserRefusal], graph: Graph, route: Route) -> Iterator[str]:
    subjects, kinds = {r.subject for r in refusals}, {r.kind for r in refusals}
    if any(op in _INTEGER_OPERATORS or op.startswith("QLinear") for op in subjects):
        yield "It was quantised for a CPU."
        yield "Start from the float model, which --precision int8 and --calib can quantise."
        return
    if subjects & QDQ_OPS and "limit" in kinds:
        yield "Quantise it to int8 with zero points of 0, or start from the float model."
    elif _was_exported_with_nms(graph, subjects):
        yield "Export it without NMS: for Ultralytics, with nms=False."
    elif "input" in kinds:
        yield "Export it with a float32 input."
    elif kinds == {"operator"} and not any(map(defs.has, subjects)):
        version = "" if _takes_plugins(route.tensorrt) else ", on TensorRT 7.1 or later"
        yield f"Give the library that has the plugin with --plugin-library FILE{version}."
    elif kinds == {"operator"} and _takes_plugins(route.tensorrt):
        yield "Change the model to avoid that, or give a plugin for it with --plugin-library."
    elif _may_follow_from_a_shape(refusals, graph):
        yield "If that input follows from a dynamic shape, fix the shape with --size or --shape."
        yield "Otherwise, change the model."
    elif kinds == {"opset"}:
        yield f"Export it again with opset {route.tensorrt.max_opset}, or without that."
    else:
        yield "Change the model to avoid that."
    if newer := _first_version_that_reads(graph, refusals, route):
        yield _upgrade(route.tensorrt, newer)


def _was_exported_with_nms(graph: Graph, refused: set[str]) -> bool:
    """Ultralytics writes the NMS of oriented boxes with Trilu, and says so in its metadata."""
    operators = {node.op_type for node in graph.proto.graph.node}
    says_so = any("'nms': True" in str(entry.value) for entry in graph.proto.metadata_props)
    return bool(refused & _NMS) and (says_so or "NonMaxSuppression" in operators)


def _may_follow_from_a_shape(refusals: Sequence[ParserRefusal], graph: Graph) -> bool:
    is_dynamic = any(None in spec.shape for spec in graph.inputs)
    return is_dynamic and all(refusal.detail.endswith(NOT_CONSTANT) for refusal in refusals)


def _first_version_that_reads(
    graph: Graph, refusals: Sequence[ParserRefusal], route: Route
) -> TensorRTCapabilities | None:
    """Found by fitting the graph to later versions, so that the advice works."""

    def reads(tensorrt: TensorRTCapabilities) -> bool:
        try:
            return not try_fitting(graph, replace(route, tensorrt=tensorrt))[1]
        except _CONVERSION_ERRORS:
            return False

    missing = {refusal.subject for refusal in refusals if refusal.kind == "operator"}
    current = (10,) if route.tensorrt.generation == "rtx" else route.tensorrt.version
    later = [
        tensorrt
        for tensorrt in map(capabilities_of, parser_versions())
        if tensorrt.version > current and all(map(support_of(tensorrt).imports, missing))
    ]
    return next(iter(later[bisect_left(later, True, key=reads) :]), None)


def _upgrade(current: TensorRTCapabilities, newer: TensorRTCapabilities) -> str:
    advice = f"{newer} reads the model as it is."
    if current.generation == "rtx" or not (jetpack := first_jetpack_with(newer)):
        return advice
    advice += f" On a Jetson, that takes JetPack {jetpack}"
    if boards := boards_left_behind(current, jetpack):
        advice += f", which is not made for these boards: {', '.join(boards)}"
    return advice + "."
