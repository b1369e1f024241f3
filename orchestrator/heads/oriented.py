"""Oriented boxes: a centre and size in pixels, even in end-to-end rows, and last an angle."""

from orchestrate_runtime.detections import Detections
from orchestrator.arrays import Array, np
from orchestrator.heads.base import DeclaredOutputs, Head
from orchestrator.heads.end_to_end import EndToEndHead
from orchestrator.heads.ultralytics import LETTERBOX, Yolov8Head


class OrientedHead(Yolov8Head):
    layout = "oriented"
    presets = {"yolo-obb": LETTERBOX}
    deepstream_parser = ""
    label_form = "polygon"
    similarity_of = "oriented box"

    def adapt(self, declared: DeclaredOutputs) -> Head:
        return EndToEndOrientedHead() if declared.is_reordered else self

    def task_fields(self, values: Array) -> dict[str, Array]:
        return {"angles": values}

    def similarity(self, first: Detections, second: Detections) -> Array:
        """The IoU of the oriented boxes."""
        import cv2

        assert first.corners is not None
        assert second.corners is not None
        ious = super().similarity(first, second)
        for i, j in np.argwhere(ious > 0):
            # OpenCV's intersection has thresholds that suit pixels, not fractions.
            a, b = (
                np.float32(1000) * c.astype(np.float32)
                for c in (first.corners[i], second.corners[j])
            )
            areas = cv2.contourArea(a), cv2.contourArea(b)
            if np.allclose(a, b, atol=0.05):  # It can fail on edges that coincide.
                ious[i, j] = 1
            elif min(areas) > 0:
                shared = min(cv2.intersectConvexConvex(a, b)[0], *areas)
                ious[i, j] = shared / (sum(areas) - shared)
        return ious


class EndToEndOrientedHead(OrientedHead, EndToEndHead):
    layout = "end_to_end_oriented"
