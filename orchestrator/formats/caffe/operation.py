"""What a layer computes, once its parameters are checked and its defaults filled in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from orchestrator.formats.prototxt import Block

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Operation:
    tops: list[Shape]
    """The shape of each output, as Caffe has it."""
    parameters: dict[str, Any] = field(default_factory=dict)
    """In Caffe's own names. Nothing is left to a default, and no axis is negative."""
    blobs: tuple[Shape, ...] = ()
    """The shapes that the caffemodel must hold for this layer."""


Reader = Callable[[Block, list[Shape]], Operation]
"""From a layer's parameter block and the shapes of its bottoms."""


def padded(shape: Shape) -> Shape:
    """A blob's shape in an engine, where a fully connected output is (N, C, 1, 1)."""
    return shape + (1,) * (4 - len(shape))


def format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "a scalar"


def read_axis(block: Block, shape: Shape, default: int, key: str = "axis", least: int = 1) -> int:
    axis = block.integer(key, default)
    if not -len(shape) <= axis < len(shape):
        raise block.error(f"`{key}` is {axis}, but the input is {format_shape(shape)}", key=key)
    if axis % len(shape) < least:
        raise block.error(
            f"`{key}: {axis}` works across the batch, which is not supported",
            "Use an axis after the first.",
            key,
        )
    return axis % len(shape)
