"""Writing the arithmetic of one stage, with no booleans, which old parsers lack."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from orchestrator.graph.builder import GraphBuilder


class Nodes:
    """Call it to add a node. An operand that is not a tensor's name becomes a float constant."""

    def __init__(self, builder: GraphBuilder, stage: str) -> None:
        self.builder, self._stage, self._numbers = builder, stage, count()

    def __call__(self, op: str, *operands: str | ArrayLike, **attributes: Any) -> str:
        inputs = [
            each if isinstance(each, str) else self.builder.constant(self.name("constant"), each)
            for each in operands
        ]
        return self.builder.node(op, inputs, self.name(op), **attributes)

    def name(self, kind: str) -> str:
        """A new one, which says in a profile where the time goes."""
        return f"end_to_end/{self._stage}/{kind}_{next(self._numbers)}"

    def integers(self, values: ArrayLike) -> str:
        return self.builder.constant(self.name("constant"), values, np.int64)

    def reshape(self, source: str, *shape: int) -> str:
        return self.builder.reshape(source, shape, self.name("Reshape"))

    def slice(self, source: str, start: int, stop: int, axis: int = 2) -> str:
        return self.builder.slice(source, axis, start, stop, self.name("Slice"))

    def join(self, parts: Sequence[str]) -> str:
        return parts[0] if len(parts) == 1 else self("Concat", *parts, axis=2)

    def clip(self, source: str, low: float, high: float) -> str:
        return self.builder.clip(source, low, high, self.name("Clip"))

    def reduce(self, op: str, source: str, axis: int = 2) -> str:
        """The axis is kept, with a length of 1."""
        if self.builder.opset < (13 if op == "ReduceSum" else 18):
            return self(op, source, axes=[axis])
        return self(op, source, self.integers([axis]))

    def top(self, source: str, number: int, axis: int) -> str:
        """The positions of the largest values, best first."""
        names = [self.name("TopK"), self.name("positions")]
        inputs = [source, self.integers([number])]
        return self.builder.node_with_outputs("TopK", inputs, names, axis=axis)[1]

    def is_positive(self, source: str) -> str:
        """1 or 0."""
        return self("Ceil", self.clip(source, 0, 1))

    def are_equal(self, first: str, second: str | ArrayLike) -> str:
        """1 or 0, for whole numbers."""
        return self("Relu", self("Sub", 1, self("Abs", self("Sub", first, second))))
