"""Running the FP32 graph to find the layers whose values FP16 cannot hold."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto

from orchestrator.arrays import Tensors
from orchestrator.errors import InputError
from orchestrator.graph.passes.fp16 import FP16_LARGEST, FP16_SMALLEST, largest_magnitude
from orchestrator.graph.reference import Interpreter
from orchestrator.graph.topology import Topology

HEADROOM = 4
"""Other inputs than the measured ones may give values this many times as large."""

_MEAN_OPS = ("ReduceMean", "GlobalAveragePool")
_EPSILON_OPS = ("Add", "Sum", "Max", "Clip")


@dataclass
class Ranges:
    largest: dict[str, float] = field(default_factory=dict)
    """The largest finite magnitude of each FP32 tensor that is not a constant."""
    sums: dict[str, float] = field(default_factory=dict)
    """For the result of each mean, the largest sum before the division."""
    unmeasured: dict[str, NodeProto] = field(default_factory=dict)
    """The nodes that onnxruntime cannot run, and those after them, by their first output."""


def measure_ranges(topology: Topology, feeds: Iterable[Tensors]) -> Ranges:
    interpreter, ranges = Interpreter(topology), Ranges()
    for feed in feeds:
        tensors = dict(feed)
        _record(ranges.largest, feed)
        for node in interpreter.nodes(tensors):
            try:
                tensors |= interpreter.run(node, interpreter.operands(node, tensors))
            except InputError:
                ranges.unmeasured[node.output[0]] = node
                continue
            _record(ranges.largest, {name: tensors[name] for name in node.output if name})
            if node.op_type in _MEAN_OPS and node.input[0] in tensors:
                mean = tensors[node.output[0]]
                count = tensors[node.input[0]].size // max(mean.size, 1)
                _record(ranges.sums, {node.output[0]: mean}, count)
    return ranges


def overflowing_layers(topology: Topology, ranges: Ranges) -> list[NodeProto]:
    """The layers that make or read a tensor near FP16's limit, or that sum beyond it."""
    large = {
        name
        for name, largest in ranges.largest.items()
        if name not in topology.constants and largest * HEADROOM > FP16_LARGEST
    }
    return [
        node
        for node in topology.nodes
        if node.op_type not in ("Shape", "Size")
        and (
            not large.isdisjoint([*node.input, *node.output])
            or ranges.sums.get(node.output[0], 0) > FP16_LARGEST
        )
    ]


def layers_with_extreme_constants(topology: Topology) -> list[NodeProto]:
    """Those with a weight that would overflow, or with an epsilon that would become 0."""
    layers = []
    for name, constant in topology.constants.items():
        if constant.dtype != np.float32 or not (readers := topology.consumers[name]):
            continue
        values = constant.read()
        largest = largest_magnitude(values)
        if largest > FP16_LARGEST:  # Exporters write a Clip's missing bound as FP32's largest.
            layers += [node for node in readers if node.op_type != "Clip"]
        elif values.size == 1 and 0 < largest < FP16_SMALLEST:
            # The epsilon must also reach the division or logarithm that it protects.
            for node in (node for node in readers if node.op_type in _EPSILON_OPS):
                layers += [node, *topology.consumers[node.output[0]]]
    return layers


def _record(largest: dict[str, float], tensors: Tensors, factor: int = 1) -> None:
    for name, values in tensors.items():
        if values.dtype == np.float32:
            largest[name] = max(largest.get(name, 0), largest_magnitude(values) * factor)
