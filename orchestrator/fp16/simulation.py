"""Simulating FP16, to find the layers at which it departs from FP32.

onnxruntime computes an FP16 graph in FP32 on a CPU, which hides overflow. Here each node runs on
its own, and numpy rounds what it reads and writes. Within a node, sums are in FP32.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import NodeProto

from orchestrator.arrays import Array, Tensors
from orchestrator.graph.graph import Graph
from orchestrator.graph.passes.fp16 import fp16_tensors_by_node
from orchestrator.graph.reference import Interpreter
from orchestrator.graph.topology import Topology, label_of

DIVERGENCES = (0.01, 0.002)
"""The relative RMS error at which a layer diverges. The second applies if none passes the first."""
DEPTHS = (0, 1, 2, 4, 16)
"""How many layers before a diverging one are pinned with it, in each try."""


@dataclass(frozen=True)
class Diagnosis:
    diverging: list[str]
    """The first layers that diverge, in order."""
    to_pin: list[str]
    """The layers that mend the simulation when pinned; empty if none were found."""


class Fp16Simulation:
    """Call it with input tensors to get the outputs. Raises `InputError` as `Reference` does."""

    def __init__(self, graph: Graph) -> None:
        self._topology = Topology(graph)
        self._interpreter = Interpreter(self._topology)
        self._halved = fp16_tensors_by_node(graph)

    def __call__(self, feed: Tensors) -> Tensors:
        tensors = dict(feed)
        for node, halved in zip(self._interpreter.nodes(tensors), self._halved, strict=True):
            tensors |= self._run(node, self._interpreter.operands(node, tensors), halved)
        constants = self._topology.constants
        names = (spec.name for spec in self._topology.graph.outputs)
        return {
            name: tensors[name] if name in tensors else constants[name].read() for name in names
        }

    def diverging(self, feed: Tensors, limit: float) -> list[NodeProto]:
        """Each layer whose error passes the limit. Its result is then corrected, so that the
        layers after it are not blamed too. So are indices, which near ties reorder."""
        interpreter, exact, simulated, found = self._interpreter, dict(feed), dict(feed), []
        for node, halved in zip(interpreter.nodes(exact, simulated), self._halved, strict=True):
            operands = interpreter.operands(node, exact)
            wanted = interpreter.run(node, operands)
            got = self._run(node, {k: simulated.get(k, v) for k, v in operands.items()}, halved)
            got = {name: values for name, values in got.items() if values.dtype.kind == "f"}
            if any(relative_error(wanted[name], got[name]) > limit for name in got):
                found.append(node)
                got = {}
            exact |= wanted
            simulated |= wanted | got
        return found

    def _run(self, node: NodeProto, operands: Tensors, halved: set[str]) -> Tensors:
        return _rounded(self._interpreter.run(node, _rounded(operands, halved)), halved)


def diagnose(
    graph: Graph,
    feeds: Sequence[Tensors],
    expected: Sequence[Tensors],
    passes: Callable[[list[Tensors]], bool],
) -> Diagnosis | None:
    """Pin ever more around the diverging layers until the simulated outputs pass.

    `None` means that they pass as they are.
    """
    topology, simulation = Topology(graph), Fp16Simulation(graph)
    if passes(outputs := list(map(simulation, feeds))):
        return None
    first: list[str] = []
    pinned = graph.fp32_tensors
    for depth in DEPTHS:
        errors = list(map(_largest_error, expected, outputs))
        worst = feeds[errors.index(max(errors))]
        diverging = next(filter(None, (simulation.diverging(worst, e) for e in DIVERGENCES)), [])
        first = first or list(map(label_of, diverging))
        if (more := _outputs_up_to(diverging, depth, topology)) <= pinned:
            continue
        pinned |= more
        simulation = Fp16Simulation(replace(graph, fp32_tensors=pinned))
        if passes(outputs := list(map(simulation, feeds))):
            added = pinned - graph.fp32_tensors
            return Diagnosis(first, [label_of(n) for n in topology.nodes if n.output[0] in added])
    return Diagnosis(first, [])


def relative_error(wanted: Array, got: Array) -> float:
    """The relative RMS error, over the values that FP32 has as finite."""
    if wanted.shape != got.shape:
        return math.inf
    finite = np.isfinite(wanted)
    wanted, got = wanted[finite].astype(np.float64), got[finite]
    error = float(np.linalg.norm(got - wanted))
    return error / (float(np.linalg.norm(wanted)) or 1) if math.isfinite(error) else math.inf


def _largest_error(wanted: Tensors, got: Tensors) -> float:
    return max(relative_error(wanted[name], got[name]) for name in wanted)


def _outputs_up_to(nodes: Iterable[NodeProto], depth: int, topology: Topology) -> set[str]:
    """The outputs of the nodes, and of those up to `depth` layers before them."""
    found: set[str] = set()
    for _ in range(depth + 1):
        nodes = [node for node in nodes if node.output[0] not in found]
        found.update(name for node in nodes for name in node.output if name)
        sources = {name for node in nodes for name in topology.sources(node)}
        nodes = [topology.producers[name] for name in sources if name in topology.producers]
    return found


def _rounded(tensors: Tensors, names: set[str]) -> Tensors:
    with np.errstate(over="ignore"):
        return {
            name: values.astype(np.float16).astype(values.dtype) if name in names else values
            for name, values in tensors.items()
        }
