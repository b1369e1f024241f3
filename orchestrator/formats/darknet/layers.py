"""The dataclasses of a darknet network: each layer's parameters, inputs and shape."""

from dataclasses import dataclass
from typing import NamedTuple

INPUT = -1
"""In `DarknetLayer.sources`: the network's input."""


class FeatureShape(NamedTuple):
    channels: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height} with {self.channels} channels"


@dataclass(frozen=True, kw_only=True)
class DarknetLayer:
    """The base class, used directly where kind and shapes say everything: dropout, reorg, sam..."""

    index: int
    kind: str
    line: int
    sources: tuple[int, ...]
    shape: FeatureShape
    activation: str = "linear"

    @property
    def name(self) -> str:
        """The name that existing calibration caches use."""
        return f"{self.index + 1:03d}_{self.kind}"


@dataclass(frozen=True, kw_only=True)
class Convolution(DarknetLayer):
    kernel_shape: tuple[int, int, int, int]
    strides: tuple[int, int]
    padding: int
    dilation: int
    groups: int
    batch_normalize: bool


@dataclass(frozen=True, kw_only=True)
class MaxPool(DarknetLayer):
    size: int
    strides: tuple[int, int]
    pads: tuple[int, int, int, int]
    """Top, left, bottom, right."""


@dataclass(frozen=True, kw_only=True)
class RouteLayer(DarknetLayer):
    groups: int
    group_id: int


@dataclass(frozen=True, kw_only=True)
class Upsample(DarknetLayer):
    stride: int
    scale: float


@dataclass(frozen=True, kw_only=True)
class YoloLayer(DarknetLayer):
    """A head: [yolo], or YOLOv2's [region]."""

    classes: int
    anchors: tuple[tuple[float, float], ...]
    """Width and height in pixels, of the masked anchors only."""
    scale_xy: float = 1
    new_coords: bool = False
    softmax: bool = False
    """Whether the classes share one softmax, instead of having a logistic each."""

    @property
    def rows(self) -> int:
        return len(self.anchors) * self.shape.height * self.shape.width


@dataclass(frozen=True)
class DarknetNetwork:
    input: FeatureShape
    layers: tuple[DarknetLayer, ...]
    letterbox: bool

    @property
    def heads(self) -> list[YoloLayer]:
        return [layer for layer in self.layers if isinstance(layer, YoloLayer)]

    def shape_of(self, index: int) -> FeatureShape:
        return self.input if index == INPUT else self.layers[index].shape
