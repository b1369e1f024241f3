"""Small graphs with seeded weights."""

import numpy as np

from orchestrator.graph.builder import GraphBuilder
from orchestrator.graph.graph import Weight
from orchestrator.graph.reference import Reference


class SmallGraph(GraphBuilder):
    """Its input is `x`."""

    def __init__(self, shape=(1, 8, 16, 16), opset=13):
        super().__init__("small", opset)
        self.random = np.random.default_rng(0)
        self.input("x", shape)

    def noise(self, name, *shape):
        return self.weight(name, Weight.of(self.random.normal(0, 0.3, shape).astype(np.float32)))

    def conv(self, source, name, channels=8, filters=8, size=1, **attributes):
        kernel = self.noise(
            f"{name}.w", filters, channels // attributes.get("group", 1), size, size
        )
        window = {"kernel_shape": [size] * 2, "pads": [size // 2] * 4}
        inputs = [source, kernel, self.noise(f"{name}.b", filters)]
        return self.node("Conv", inputs, name, **window, **attributes)

    def pool(self, source, name, size, **attributes):
        window = {"kernel_shape": [size] * 2, "pads": [size // 2] * 4}
        return self.node("MaxPool", [source], name, **window | attributes)

    def ending_in(self, *names, rank=4):
        for name in names:
            self.output(name, [None] * rank)
        return self.finish()


def random_input(graph, seed=1):
    spec = graph.inputs[0]
    return {spec.name: np.random.default_rng(seed).normal(size=spec.shape).astype(np.float32)}


def run(graph):
    return Reference(graph)(random_input(graph))


def operators(graph):
    return [node.op_type for node in graph.proto.graph.node]
