"""Pose estimation: each box ends in its keypoints, as x and y in pixels and perhaps a score."""

from dataclasses import dataclass

from orchestrate_runtime import layouts
from orchestrate_runtime.detections import Detections
from orchestrator.arrays import Array, np
from orchestrator.heads.base import DeclaredOutputs, Head
from orchestrator.heads.end_to_end import EndToEndHead
from orchestrator.heads.ultralytics import LETTERBOX, Yolov8Head
from orchestrator.options import KeypointShape

COCO_KEYPOINTS = KeypointShape(*layouts.COCO_KEYPOINTS)
VISIBLE_SCORE = 0.5
_SIGMA = 0.067  # The mean of COCO's, which gives each joint of a person its own.
_OBJECT_SHARE = 0.53  # COCO's OKS scales by the object's area, which is about this much of its box.


@dataclass(frozen=True)
class PoseHead(Yolov8Head):
    layout = "pose"
    presets = {"yolo-pose": LETTERBOX}
    deepstream_parser = ""
    label_form = "keypoints"
    similarity_of = "keypoints"

    keypoints: KeypointShape = COCO_KEYPOINTS

    def adapt(self, declared: DeclaredOutputs) -> Head:
        kind = EndToEndPoseHead if declared.is_reordered else type(self)
        return kind(declared.keypoints or COCO_KEYPOINTS)

    def misfit(self, declared: DeclaredOutputs) -> str | None:
        if (problem := super().misfit(declared)) and not declared.keypoints:
            return f"{problem}, if it has COCO's keypoints and not others that --keypoints gives"
        return problem

    def task_fields(self, values: Array) -> dict[str, Array]:
        points = values.reshape(-1, self.keypoints.values)
        return {"keypoints": points[:, :2], "keypoint scores": points[:, 2:]}

    def similarity(self, first: Detections, second: Detections) -> Array:
        """COCO's object keypoint similarity, over the points that either side sees."""
        assert first.keypoints is not None
        assert second.keypoints is not None
        a, b = first.keypoints[:, None], second.keypoints[None]
        areas = _OBJECT_SHARE * (second.boxes[:, 2:] - second.boxes[:, :2]).prod(axis=1)
        spread = (2 * (2 * _SIGMA) ** 2 * areas).clip(min=1e-12)[:, None]
        closeness = np.exp(-np.square(a[..., :2] - b[..., :2]).sum(axis=-1) / spread)
        closeness *= np.abs(a[..., 2] - b[..., 2]) < VISIBLE_SCORE
        seen = np.maximum(a[..., 2], b[..., 2]) > VISIBLE_SCORE
        seen |= ~seen.any(axis=-1, keepdims=True)
        return np.asarray((closeness * seen).sum(axis=-1) / seen.sum(axis=-1))


class EndToEndPoseHead(PoseHead, EndToEndHead):
    layout = "end_to_end_pose"
