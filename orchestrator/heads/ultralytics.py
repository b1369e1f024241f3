"""(4 + classes, boxes): centre and size in pixels, then a score for each class.

YOLOv8, YOLO11 and their other tasks, which add values after the scores.
"""

from dataclasses import dataclass
from typing import ClassVar

from orchestrate_runtime.detections import Detections
from orchestrator.arrays import Array, np
from orchestrator.errors import InputError
from orchestrator.heads.base import DeclaredOutputs, Shapes
from orchestrator.heads.detector import DetectorHead
from orchestrator.options import Preprocessing

LETTERBOX = Preprocessing(resize="letterbox", scale=1 / 255, fill=114)
_HIGHEST_SCORE = 1.01


@dataclass(frozen=True)
class Yolov8Head(DetectorHead):
    layout = "yolov8"
    presets = {"yolov8": LETTERBOX}
    deepstream_parser = "parse_yolov8"
    output_count: ClassVar[int] = 1

    @property
    def field_axis(self) -> int:
        """The axis that runs over one box's values, counted from the end."""
        return -2 if self.decoder.is_transposed else -1

    @property
    def task_values(self) -> int:
        """How many values end each row: mask coefficients, keypoints or an angle."""
        return self.decoder.task.values

    def misfit(self, declared: DeclaredOutputs) -> str | None:
        name, shape = next(iter(declared.shapes.items()))
        first = f"its first output, {name!r},"
        if declared.is_reordered and not self.includes_nms:
            return f"{first} has been through a TopK or NMS"
        if not shape:  # The file declares none.
            return None
        if len(shape) != 2:
            return f"{first} has {len(shape) + 1} dimensions, not 3"
        values, boxes = shape[self.field_axis], shape[-3 - self.field_axis]
        # A small input can give fewer boxes than there are classes, but not far fewer.
        is_transposed = not self.includes_nms and values > 10 * boxes > 0
        is_segmenter = [len(each) for each in declared.shapes.values()] == [2, 3]
        if is_transposed and is_segmenter:
            return "it is a YOLOv5 segmenter, for which there is no layout"
        if is_transposed or (values > 0 and not self.decoder.fits(shape)):
            return f"{first} has {values} values for each of {max(boxes, 0) or 'its'} boxes"
        if is_segmenter and self.output_count == 1 and self._has_room_for_masks(declared):
            return "it is a segmenter, whose second output holds the prototypes of its masks"
        if values > 0 and len(self.select(declared.shapes)) < self.output_count:
            return "it has no output with the prototypes of masks"
        return super().misfit(declared)

    def _has_room_for_masks(self, declared: DeclaredOutputs) -> bool:
        """A detector may also give a feature map, such as for tracking."""
        main, planes = declared.shapes.values()
        classes = self.class_count(declared.shapes)
        is_confirmed = classes is not None and classes == declared.classes
        return main[self.field_axis] > self.decoder.first_class + planes[0] and not is_confirmed

    def class_count(self, shapes: Shapes) -> int | None:
        if not (names := self.select(shapes)):
            return None
        return shapes[names[0]][self.field_axis] - self.decoder.first_class - self.task_values

    def require_plausible(self, found: Detections) -> None:
        if (highest := found.scores.max(initial=0)) > _HIGHEST_SCORE:
            raise InputError(
                f"Read as {self.layout}, the model gives a score of {highest:.3g}, "
                "so its outputs have another layout.",
                "Correct its preset or layout. A pose model, for one, takes --preset yolo-pose.",
            )

    def fields(self, output: Array) -> dict[str, Array]:
        rows = np.moveaxis(output, self.field_axis, -1)
        end = rows.shape[-1] - self.task_values
        return {"boxes": rows[..., :4], "scores": rows[..., 4:end]} | self.task_fields(
            rows[..., end:]
        )

    def task_fields(self, values: Array) -> dict[str, Array]:
        return {}
