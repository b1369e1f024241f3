"""How one variant's engine is fed, and how its outputs are read. Nothing else here knows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from orchestrate_runtime.detections import Detections
from orchestrator.arrays import Array, Tensors
from orchestrator.data.batches import Batcher
from orchestrator.data.npz import read_outputs, write_tensors
from orchestrator.graph.reference import Reference
from orchestrator.heads.detector import DetectorHead
from orchestrator.heads.matching import LOWEST_SCORE, MAX_SCORED_DETECTIONS
from orchestrator.planning.plan import Plan
from orchestrator.verification.verifier import Verifier

Prediction = Detections | Tensors
"""For one image: a detector's boxes, as fractions of the original, or another model's outputs."""


@dataclass(frozen=True)
class EngineIO:
    plan: Plan
    scratch: Path

    @cached_property
    def batcher(self) -> Batcher:
        return self.plan.model.batcher(self.plan.model.reference())

    def write_feeds(self, images: Sequence[Path], folder: Path) -> list[Path]:
        """First the generated input that a build is timed on, then the images."""
        paths = [folder / "timed.npz"]
        write_tensors(paths[0], self._verifier.feeds[0].tensors)
        for number, batch in enumerate(self.batcher.batches(images) if images else ()):
            paths.append(folder / f"validation-{number}.npz")
            write_tensors(paths[-1], batch)
        return paths

    def engine_predictions(self, images: Sequence[Path], out: Path) -> Iterator[Prediction]:
        """From the collected `out` folder of a job that ran `write_feeds`."""
        feeds = range(1, 1 + len(range(0, len(images), self.batcher.shape[0])))
        batches = (self._verifier.as_reference(read_outputs(out, number)) for number in feeds)
        outputs = self.batcher.by_image(batches, len(images))
        if self.plan.route.name == "native":  # Those parsers pad every shape with ones.
            shapes = self.plan.model.reference().item_shapes
            outputs = ({k: v.reshape(shapes[k]) for k, v in each.items()} for each in outputs)
        return map(self._decode, images, outputs)

    def fp32_predictions(self, images: Sequence[Path]) -> Iterator[Prediction]:
        """Those of the FP32 graph on onnxruntime."""
        outputs = self.batcher.run(Reference(self.plan.model.reference()), images)
        return map(self._decode, images, outputs)

    def on_original(self, boxes: Array, image: Path) -> Array:
        """Undo the letterbox or crop, which differs from one input size to another."""
        left, top, width, height = self.batcher.load(image).placement
        return np.asarray((boxes - (left, top, left, top)) / (width, height, width, height))

    @cached_property
    def _verifier(self) -> Verifier:
        model, route = self.plan.model, self.plan.route
        is_native = route.name == "native"
        renamed = model.native_source(route, self.scratch).outputs if is_native else None
        return Verifier(model, None, renamed)

    def _decode(self, image: Path, outputs: Tensors) -> Prediction:
        if not isinstance(head := self.plan.head, DetectorHead):
            return outputs
        finite = {k: np.nan_to_num(v, posinf=6e4, neginf=-6e4) for k, v in outputs.items()}
        found = head.detect(finite, self.batcher.size, LOWEST_SCORE, limit=MAX_SCORED_DETECTIONS)
        return Detections(self.on_original(found.boxes, image), found.scores, found.classes)
