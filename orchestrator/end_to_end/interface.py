"""An end-to-end engine as seen from outside: its input, its outputs, and what they must hold."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from orchestrate_runtime.decoding import Decoder
from orchestrate_runtime.detections import Box
from orchestrate_runtime.frames import Fractions, InputFormat
from orchestrator.arrays import Tensors, item_of
from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.data.batches import Batcher
from orchestrator.data.preprocessing import input_format, normalise
from orchestrator.end_to_end.decode import item_shapes, table_shape
from orchestrator.end_to_end.rules import input_type, nms_form
from orchestrator.errors import Blocked
from orchestrator.formats.base import Model
from orchestrator.graph.graph import Graph, TensorSpec
from orchestrator.graph.reference import Reference
from orchestrator.graph.topology import Topology
from orchestrator.heads.detector import DetectorHead
from orchestrator.heads.engine_detections import EngineDetectionsHead
from orchestrator.heads.final_matching import HostDetections
from orchestrator.options import Options, Preprocessing, Size

_INPUT = "frame"
_SIZED_BY_DATA = {"NonMaxSuppression", "NonZero"}


@dataclass(frozen=True)
class EndToEnd:
    model: Model
    options: Options
    tensorrt: TensorRTCapabilities

    @cached_property
    def network(self) -> Batcher:
        """How the plain graph is fed."""
        network = self.model.batcher(self._graph)
        channels = input_format(network.preprocessing, network.shape).channels
        if not network.dtype.startswith("float") or channels not in (1, 3):
            raise Blocked(
                f"{self.model.name} takes {channels} channels of {network.dtype}, but an "
                "end-to-end engine can give it only one or three, as floats.",
                "Leave out --end-to-end.",
            )
        return network

    @cached_property
    def form(self) -> InputFormat:
        return input_format(self.network.preprocessing, self.network.shape)

    @property
    def size(self) -> Size:
        return self.options.frame or self.network.size

    @property
    def decoder(self) -> Decoder:
        return self.network_head.decoder

    @cached_property
    def input(self) -> TensorSpec:
        taken = {self.network.name, *self.model.constants, *Topology(self._graph).producers}
        name = _INPUT
        while name in taken:
            name += "_"
        shape = (self.network.shape[0], self.size.height, self.size.width, 3)
        return TensorSpec(name, shape, input_type(self.tensorrt))

    @cached_property
    def preprocessing(self) -> Preprocessing:
        """What is left to do outside the engine, for an image that has not the input's size."""
        own = self.network.preprocessing
        resize = "letterbox" if self.options.frame and own.resize != "stretch" else own.resize
        left_to_do = {"resize": resize, "color": "bgr", "mean": 0.0, "scale": 1.0, "axes": "nhwc"}
        return own.model_copy(update=left_to_do)

    @property
    def batcher(self) -> Batcher:
        """Its batches are uint8 for every TensorRT, since the runtime converts them."""
        shape = tuple(side or 0 for side in self.input.shape)
        return Batcher(self.input.name, shape, "uint8", self.preprocessing)

    @cached_property
    def placement(self) -> Fractions:
        """Of the engine's input, within the network's."""
        return self.form.placement(self.size) if self.options.frame else (0, 0, 1, 1)

    @property
    def network_box(self) -> Box:
        """The network's input, in fractions of the engine's. A letterbox's borders lie outside."""
        left, top, width, height = self.placement
        return -left / width, -top / height, (1 - left) / width, (1 - top) / height

    @cached_property
    def head(self) -> EngineDetectionsHead:
        return EngineDetectionsHead(self.network_head, self.network_box)

    @cached_property
    def sources(self) -> list[TensorSpec]:
        """The outputs of the plain graph that its head reads, with their whole shapes."""
        specs = {spec.name: spec for spec in self._graph.outputs}
        if not all(spec.shape and all(spec.shape) for spec in specs.values()):
            if _SIZED_BY_DATA.intersection(node.op_type for node in self._graph.proto.graph.node):
                raise Blocked(
                    f"The number of rows that {self.model.name} gives may depend on the image.",
                    "Export it without its NMS, or leave out --end-to-end.",
                )
            zeros = {self.network.name: np.zeros(self.network.shape, self.network.dtype)}
            found = self._reference(zeros | self.network.constants)
            specs = {name: replace(spec, shape=found[name].shape) for name, spec in specs.items()}
        names = self.decoder.select(item_shapes(list(specs.values())))
        if not names or any(specs[name].shape[0] != self.network.shape[0] for name in names):
            raise Blocked(
                f"The outputs of {self.model.name} are not a batch in the {self.model.layout} "
                "layout.",
                "Correct its preset or layout, or leave out --end-to-end.",
            )
        return [specs[name] for name in names]

    @property
    def table_shape(self) -> tuple[int, int]:
        return table_shape(self.decoder, list(item_shapes(self.tables).values()))

    @property
    def tables(self) -> list[TensorSpec]:
        """`sources` without a segmenter's prototypes."""
        return self.sources[:-1] if self.decoder.task.kind == "mask" else self.sources

    @cached_property
    def outputs(self) -> list[TensorSpec]:
        batch, count = self.network.shape[0], min(self.options.max_detections, self.table_shape[0])
        specs = [
            TensorSpec("num_dets", (batch, 1), "int32"),
            TensorSpec("det_boxes", (batch, count, 4), "float32"),
            TensorSpec("det_scores", (batch, count), "float32"),
            TensorSpec("det_classes", (batch, count), "int32"),
        ]
        kind, values, per_keypoint = self.decoder.task
        if kind == "mask":
            specs.append(TensorSpec("det_coefficients", (batch, count, values), "float32"))
            specs.append(TensorSpec("prototypes", self.sources[-1].shape, "float32"))
        elif kind == "keypoints":
            shape = (batch, count, values // per_keypoint, per_keypoint)
            specs.append(TensorSpec("det_keypoints", shape, "float32"))
        elif kind == "angle":
            specs.append(TensorSpec("det_corners", (batch, count, 4, 2), "float32"))
        return specs

    def record(self) -> dict[str, object]:
        """The manifest's `end_to_end`."""
        options, nms = self.options, nms_form(self.model, self.tensorrt)
        return {
            "frame": options.frame,
            "preprocessing": self.preprocessing.model_dump(mode="json"),
            "network_box": self.network_box,
            "score_threshold": options.score_threshold,
            "iou_threshold": options.iou_threshold if nms else None,
            "max_detections": self.outputs[1].shape[1],
            "nms": nms,
        }

    def on_the_host(self, feed: Tensors) -> Iterator[HostDetections]:
        """The plain FP32 graph's answer for each frame, with the host's preprocessing and NMS."""
        form, network, options = self.form, self.network, self.options
        frames = feed[self.input.name].astype(np.uint8, copy=False)
        fitted = map(form.fit, frames) if options.frame else frames
        pixels = normalise(np.stack(list(map(form.arrange, fitted))), network.preprocessing)
        outputs = self._reference({network.name: pixels.astype(network.dtype)} | network.constants)
        head, limit = self.network_head, options.max_detections
        for index in range(len(frames)):
            own = item_of(outputs, index, len(frames))
            final = head.detect(
                own, network.size, options.score_threshold, options.iou_threshold, limit
            )
            head.require_plausible(final)
            candidates = head.candidates(own, network.size)
            yield HostDetections(final.select(slice(limit)), candidates, self.placement)

    def reference(self, feed: Tensors) -> Tensors:
        """`on_the_host`, in the form of the engine's outputs."""
        outputs = {
            spec.name: np.zeros([side or 0 for side in spec.shape], spec.dtype)
            for spec in self.outputs
        }
        for index, host in enumerate(self.on_the_host(feed)):
            found = host.final.in_frame(self.placement, self.size)
            outputs["num_dets"][index] = len(found)
            rows = {
                "det_boxes": found.boxes,
                "det_scores": found.scores,
                "det_classes": found.classes,
            }
            if found.coefficients is not None:
                rows["det_coefficients"] = found.coefficients
                outputs["prototypes"][index] = found.prototypes
            if found.keypoints is not None:
                rows["det_keypoints"] = found.keypoints[..., : self.decoder.task.per_keypoint]
            if found.corners is not None:
                rows["det_corners"] = found.corners
            for name, values in rows.items():
                outputs[name][index, : len(found)] = values
        return outputs

    @property
    def network_head(self) -> DetectorHead:
        assert isinstance(self.model.head, DetectorHead)
        return self.model.head

    @cached_property
    def _graph(self) -> Graph:
        return self.model.reference()

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self._graph)


def end_to_end_of(
    model: Model, options: Options, tensorrt: TensorRTCapabilities
) -> EndToEnd | None:
    return EndToEnd(model, options, tensorrt) if options.end_to_end else None
