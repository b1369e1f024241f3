"""Exact rewrites of nodes that a DLA refuses into nodes that it takes.

Tensors keep their names, and new ones are named after a tensor whose INT8 scale suits them, so
one calibration serves the graph before and after.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise, zip_longest
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from orchestrator.arrays import Array
from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.dla.prediction import MAX_POOL_WINDOW, RULES
from orchestrator.graph.graph import Graph, Weight
from orchestrator.graph.topology import Topology, attributes_of, with_nodes

_CHAINED_WINDOW = 5
_WIDEST_CHAINED = 129  # 32 pools in a row

Nodes = list[NodeProto]
_MARK = ".dla."


def rewrite_for_dla(graph: Graph, tensorrt: TensorRTCapabilities) -> Graph:
    rewriter = _Rewriter(Topology(graph))
    rewrites: dict[str, Callable[[NodeProto], Nodes | None]] = {
        "MaxPool": rewriter.chain_max_pool,
        "GlobalAveragePool": partial(rewriter.tile_global_pool, "AveragePool"),
        "GlobalMaxPool": partial(rewriter.tile_global_pool, "MaxPool"),
        "Slice": rewriter.remove_slice,
        "Split": rewriter.remove_split,
        "Conv": rewriter.absorb_slice,
    }
    if not tensorrt.at_least(*RULES["LeakyRelu"].since):
        rewrites["LeakyRelu"] = rewriter.expand_leaky_relu
    nodes = []
    for node in rewriter.topology.nodes:
        rewrite = rewrites.get(node.op_type)
        replacement = rewrite(node) if rewrite and rewriter.may_change(node) else None
        nodes += [node] if replacement is None else replacement
    return with_nodes(graph, nodes, rewriter.weights)


class _Rewriter:
    """Each method returns the nodes that replace one, or `None` to leave it."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.weights: dict[str, Weight] = {}
        self._pools: dict[tuple[str, int], str] = {}
        """The result of a centred max pool, by its input and window."""
        self._folded: dict[str, tuple[str, range]] = {}
        """The source and channels of each slice that its readers absorb."""

    def may_change(self, node: NodeProto) -> bool:
        source = node.input[0]
        shape = self.topology.shapes.get(source, ())
        return (
            source in self.topology.activations
            and len(shape) == 4
            and shape[1] is not None
            and self.topology.specs[source].dtype == "float32"
            and self.topology.graph.fp32_tensors.isdisjoint(node.output)
        )

    def chain_max_pool(self, node: NodeProto) -> Nodes | None:
        """The maximum over 9x9 is the maximum over 5x5 of the maxima over 5x5."""
        source, output, attributes = node.input[0], node.output[0], attributes_of(node)
        size, width = attributes["kernel_shape"]
        is_same = attributes.get("auto_pad", b"").startswith(b"SAME")
        is_centred = size % 2 and (is_same or attributes.get("pads") == [size // 2] * 4)
        is_dense = {*attributes.get("strides", []), *attributes.get("dilations", [])} <= {1}
        is_small_square = size == width <= _WIDEST_CHAINED
        if not (is_small_square and is_centred and is_dense and len(node.output) == 1):
            return None
        known = [window for tensor, window in self._pools if tensor == source and window < size]
        self._pools[source, size] = output
        if size <= MAX_POOL_WINDOW:
            return None
        nodes, reached = [], max(known, default=1)
        while reached < size:
            previous = self._pools.get((source, reached), source)
            window = min(_CHAINED_WINDOW, size - reached + 1)
            reached += window - 1
            name = self._pools.setdefault((source, reached), derived_name(output, str(reached)))
            shape = {"kernel_shape": [window] * 2, "pads": [window // 2] * 4}
            nodes.append(_node("MaxPool", [previous], name, strides=[1, 1], **shape))
        return nodes

    def tile_global_pool(self, op: str, node: NodeProto) -> Nodes | None:
        """Pool in stages, if the sides are products of windows that the DLA takes."""
        rows, columns = map(_small_factors, self.topology.shapes[node.input[0]][2:])
        if not rows or not columns:
            return None
        windows = list(zip_longest(rows, columns, fillvalue=1))
        stages = [derived_name(node.input[0], f"{node.output[0]}{i}") for i in range(len(windows))]
        names = pairwise([node.input[0], *stages[1:], node.output[0]])
        # There is no padding to count, but Xavier's DLA refuses an average that leaves it out.
        padding = {"count_include_pad": 1} if op == "AveragePool" else {}
        return [
            _node(op, [source], name, kernel_shape=window, strides=window, **padding)
            for (source, name), window in zip(names, windows, strict=True)
        ]

    def remove_slice(self, node: NodeProto) -> Nodes | None:
        bounds = attributes_of(node)
        for key, name in zip(("starts", "ends", "axes", "steps"), node.input[1:], strict=False):
            if name in self.topology.constants:
                bounds[key] = self.topology.constants[name].read().tolist()
            elif name:
                return None
        if bounds.get("axes") not in ([1], [-3]) or bounds.get("steps", [1])[0] < 1:
            return None
        chosen = slice(bounds["starts"][0], bounds["ends"][0], bounds.get("steps", [1])[0])
        channels = range(self._channels(node.input[0]))[chosen]
        return self._select(node.input[0], channels, node.output[0]) if channels else None

    def remove_split(self, node: NodeProto) -> Nodes | None:
        sizes = [self._channels(name) for name in node.output]
        if attributes_of(node).get("axis") not in (1, -3) or not all(sizes):
            return None
        parts = zip(pairwise(accumulate(sizes, initial=0)), node.output, strict=True)
        return [n for ends, name in parts for n in self._select(node.input[0], range(*ends), name)]

    def absorb_slice(self, node: NodeProto) -> Nodes | None:
        """Read the whole tensor, with zero weights for the channels that the slice left out."""
        if node.input[0] not in self._folded:
            return None
        source, channels = self._folded[node.input[0]]
        kernel = self.topology.constants[node.input[1]]
        shape = (kernel.shape[0], self._channels(source), 1, 1)
        widened = NodeProto.FromString(node.SerializeToString())
        weights = Weight(shape, partial(_widen_kernel, kernel, channels, shape))
        widened.input[:2] = source, self._weight(node.output[0], "kernel", weights)
        return [widened]

    def expand_leaky_relu(self, node: NodeProto) -> Nodes | None:
        """max(x, slope * x). The product is a batch norm, which old parsers make a Scale layer."""
        source, output = node.input[0], node.output[0]
        if not 0 <= (slope := attributes_of(node).get("alpha", 0.01)) <= 1:
            return None
        # Variance and epsilon add up to exactly 1.
        terms = {"slope": slope, "bias": 0, "mean": 0, "variance": 0.5}
        constants = [
            self._weight(output, key, Weight.of(np.full(self._channels(source), value, np.float32)))
            for key, value in terms.items()
        ]
        scaled = derived_name(source, output)  # In INT8, the DLA wants one scale for both inputs.
        return [
            _node("BatchNormalization", [source, *constants], scaled, epsilon=0.5),
            _node("Max", [source, scaled], output),
        ]

    def _select(self, source: str, channels: range, output: str) -> Nodes:
        """A 1x1 convolution that copies the channels, unless 1x1 convolutions alone read them."""
        readers = self.topology.consumers[output]
        if output not in self.topology.outputs and readers and all(map(self._can_absorb, readers)):
            self._folded[output] = source, channels
            return []
        shape = (len(channels), self._channels(source), 1, 1)
        identity = Weight.of(np.eye(len(channels), dtype=np.float32)[..., None, None])
        weights = Weight(shape, partial(_widen_kernel, identity, channels, shape))
        kernel = self._weight(output, "kernel", weights)
        return [_node("Conv", [source, kernel], output, kernel_shape=[1, 1])]

    def _can_absorb(self, node: NodeProto) -> bool:
        return (
            node.op_type == "Conv"
            and self.topology.is_weighted(node)
            and self.may_change(node)
            and self.topology.constants[node.input[1]].shape[2:] == (1, 1)
            and attributes_of(node).get("group", 1) == 1
        )

    def _channels(self, tensor: str) -> int:
        return self.topology.shapes.get(tensor, (0, 0))[1] or 0

    def _weight(self, tensor: str, role: str, weight: Weight) -> str:
        self.weights[name := derived_name(tensor, role)] = weight
        return name


def _node(op: str, inputs: list[str], output: str, **attributes: Any) -> NodeProto:
    return helper.make_node(op, inputs, [output], output, **attributes)


def _widen_kernel(kernel: Weight, channels: range, shape: tuple[int, ...]) -> Array:
    values = np.zeros(shape, np.float32)
    values[:, channels] = kernel.read()
    return values


def _small_factors(side: int | None) -> list[int]:
    """Windows whose product is `side`; none if it has a prime factor that is too large."""
    factors = []
    for window in range(MAX_POOL_WINDOW, 1, -1):
        while side and side % window == 0:
            factors.append(window)
            side //= window
    return (factors or [1]) if side == 1 else []


def derived_name(original: str, detail: str) -> str:
    return f"{original}{_MARK}{detail}"


def original_of(name: str) -> str:
    return name.partition(_MARK)[0]
