"""Everything about one SSD, from its graph and its pipeline config, checked against each other."""

from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import numpy as np

from orchestrator.arrays import Array
from orchestrator.errors import InputError
from orchestrator.formats.ssd import graph_settings
from orchestrator.formats.ssd.anchors import FeatureMap, anchors_differ, generate_anchors
from orchestrator.formats.ssd.evaluator import Evaluator
from orchestrator.formats.ssd.frozen_graph import Endpoints, FrozenGraph
from orchestrator.formats.ssd.layers import SsdLayer, read_layers
from orchestrator.formats.ssd.pipeline_config import (
    BoxScales,
    NmsSettings,
    PipelineConfig,
    Scoring,
    rounded,
)
from orchestrator.options import Size

T = TypeVar("T")


@dataclass(frozen=True)
class Detector:
    endpoints: Endpoints
    size: Size
    preprocessor: graph_settings.Preprocessor
    layers: dict[str, SsdLayer]
    maps: tuple[FeatureMap, ...]
    classes: int
    """With the background."""
    anchors: Array
    """Rows of ymin, xmin, ymax, xmax, as fractions of the image."""
    box_scales: BoxScales
    scoring: Scoring
    suppression: NmsSettings
    input_order: tuple[int, ...]

    @property
    def rows(self) -> int:
        """How many detections an engine gives. NVIDIA's plugins overrun with fewer anchors."""
        return min(self.suppression.max_detections, len(self.anchors))

    @property
    def input_correction(self) -> tuple[Array, Array] | None:
        """The scale and shift from the -1 to 1 that programs feed to what the network expects."""
        scale = self.preprocessor.scale * 127.5
        shift = self.preprocessor.shift + scale
        is_needed = not np.allclose([scale - 1, shift], 0, atol=1e-5)
        return (scale, shift) if is_needed else None

    def describe(self) -> dict[str, Any]:
        return {
            "size": f"{self.size.width}x{self.size.height}",
            "classes": self.classes,
            "anchors": len(self.anchors),
            "feature_maps": [f"{grid.width}x{grid.height}" for grid in self.maps],
            "normalisation": {
                "scale": [rounded(value) for value in self.preprocessor.scale],
                "shift": [rounded(value) for value in self.preprocessor.shift],
            },
            "box_scales": asdict(self.box_scales),
            "scores": str(self.scoring),
            "nms": asdict(self.suppression),
            "input_order": list(self.input_order),
        }


def read_detector(
    graph: FrozenGraph, endpoints: Endpoints, config: PipelineConfig, wanted_size: Size | None
) -> Detector:
    reconciler = _Reconciler(graph, config)
    preprocessor = graph_settings.read_preprocessor(graph, endpoints.image)
    size = reconciler.size(preprocessor.size, wanted_size)
    layers = read_layers(graph, endpoints, size)
    tensors = _zero_tensors(graph, endpoints, layers)
    logits = tensors[endpoints.classes.joined]
    maps = _feature_maps(graph, endpoints, layers, logits)
    classes = logits.shape[-1]
    anchors, box_scales = graph_settings.read_box_coding(graph, endpoints, tensors) or (None, None)
    scoring = graph_settings.read_scoring(graph, endpoints, logits)
    # NMS is chosen at export, and published configs often differ from their graphs on it.
    suppression = graph_settings.read_suppression(graph, classes) or config.suppression
    return Detector(
        endpoints,
        size,
        preprocessor,
        layers,
        maps,
        reconciler.agreed("classes, with the background", classes, config.classes),
        reconciler.anchors(anchors, maps, size),
        reconciler.agreed("box scales", box_scales, config.box_scales),
        reconciler.agreed("score function", scoring, config.scoring),
        reconciler.required("NMS settings", suppression),
        graph_settings.read_input_order(graph, endpoints),
    )


def _zero_tensors(
    graph: FrozenGraph, endpoints: Endpoints, layers: dict[str, SsdLayer]
) -> dict[str, Array]:
    """Zeros in the shape of each tensor of the network, as TensorFlow lays it out."""
    tensors = {
        name: np.broadcast_to(np.float32(0), (1, *layer.shape[1:], layer.shape[0]))
        for name, layer in layers.items()
    }
    run = Evaluator(graph, tensors)
    joins = (endpoints.boxes.joined, endpoints.classes.joined)
    return tensors | {name: run(name) for name in joins}


def _feature_maps(
    graph: FrozenGraph, endpoints: Endpoints, layers: dict[str, SsdLayer], logits: Array
) -> tuple[FeatureMap, ...]:
    boxes, classes = (
        [layers[tensor].shape for tensor in heads.maps]
        for heads in (endpoints.boxes, endpoints.classes)
    )
    maps = tuple(FeatureMap(height, width, depth // 4) for depth, height, width in boxes)

    def shapes(row: int) -> list[tuple[int, ...]]:
        return [(grid.anchors_per_cell * row, grid.height, grid.width) for grid in maps]

    count = logits.shape[-1] if logits.ndim == 3 else 0
    if count < 2 or boxes != shapes(4) or classes != shapes(count):
        raise graph.error("it does not predict one box and a score for each class at each anchor")
    return maps


@dataclass(frozen=True)
class _Reconciler:
    """Takes each setting from the graph or the config, and checks that the two agree."""

    graph: FrozenGraph
    config: PipelineConfig

    def required(self, what: str, value: T | None) -> T:
        if value is None:
            raise self.graph.error(
                f"neither the graph nor a pipeline config gives its {what}",
                "Give --pipeline-config the pipeline.config that it was trained with.",
            )
        return value

    def agreed(self, what: str, in_graph: T | None, in_config: T | None) -> T:
        """Values are compared as text, which leaves out the details that a config lacks."""
        if None not in (in_graph, in_config) and str(in_graph) != str(in_config):
            raise self._contradiction(what, f"the graph has {in_graph}, and the config {in_config}")
        return self.required(what, in_graph or in_config)

    def size(self, in_graph: Size | None, wanted: Size | None) -> Size:
        in_config = self.config.size
        size = self.agreed("input size", in_graph or in_config or wanted, in_config)
        if wanted not in (None, size):
            raise self.graph.error(
                f"it was exported for the size {size}, and its anchors do not fit {wanted}",
                "Leave out --size, or export the model again at that size.",
            )
        return size

    def anchors(self, in_graph: Array | None, maps: tuple[FeatureMap, ...], size: Size) -> Array:
        if self.config.anchors is None:
            return self.required("anchors", in_graph)
        try:
            generated = generate_anchors(self.config.anchors, maps, size)
        except ValueError as error:
            raise self._contradiction("anchors", str(error)) from error
        if in_graph is None:
            return generated
        if difference := anchors_differ(in_graph, generated):
            raise self._contradiction("anchors", difference)
        return in_graph

    def _contradiction(self, what: str, detail: str) -> InputError:
        return InputError(
            f"{self.graph.path} and {self.config.path} disagree on the {what}: {detail}.",
            "Use the pipeline config that this graph was exported with, or none.",
        )
