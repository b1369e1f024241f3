"""Instance segmentation: each box ends in the coefficients of a second output's prototypes."""

from dataclasses import dataclass

from orchestrate_runtime.detections import Detections
from orchestrate_runtime.layouts import USUAL_PROTOTYPES, prototype_count
from orchestrator.arrays import Array, np
from orchestrator.heads.base import DeclaredOutputs, Head
from orchestrator.heads.end_to_end import EndToEndHead
from orchestrator.heads.ultralytics import LETTERBOX, Yolov8Head


@dataclass(frozen=True)
class SegmentHead(Yolov8Head):
    layout = "segment"
    presets = {"yolo-seg": LETTERBOX}
    deepstream_parser = "parse_segment"
    label_form = "polygon"
    similarity_of = "mask"
    output_count = 2

    prototypes: int = USUAL_PROTOTYPES

    def adapt(self, declared: DeclaredOutputs) -> Head:
        kind = EndToEndSegmentHead if declared.is_reordered else type(self)
        return kind(prototype_count(declared.shapes, self.prototypes))

    def task_fields(self, values: Array) -> dict[str, Array]:
        return {"mask coefficients": values}

    def similarity(self, first: Detections, second: Detections) -> Array:
        """The masks' IoU, at the prototypes' resolution."""
        a, b = _masks(first), _masks(second)
        shared = a @ b.T
        union = np.square(a).sum(axis=1)[:, None] + np.square(b).sum(axis=1) - shared
        # Two empty masks are the same mask if their boxes are.
        return np.where(union > 0, shared / union.clip(min=1e-9), super().similarity(first, second))


class EndToEndSegmentHead(SegmentHead, EndToEndHead):
    layout = "end_to_end_segment"
    deepstream_parser = "parse_end_to_end_segment"


def _masks(found: Detections) -> Array:
    """A flat mask for each. A box's edge covers part of a pixel, so it can move a little."""
    logits = found.mask_logits()
    count, height, width = logits.shape
    x1, y1, x2, y2 = (found.boxes * (width, height, width, height)).T[..., None]
    xs, ys = np.arange(width), np.arange(height)
    across = (np.minimum(x2, xs + 1) - np.maximum(x1, xs)).clip(min=0).astype(np.float32)
    down = (np.minimum(y2, ys + 1) - np.maximum(y1, ys)).clip(min=0).astype(np.float32)
    masks: Array = (logits > 0) * down[:, :, None] * across[:, None]
    return masks.reshape(count, height * width)
