"""What YOLOv5's and YOLOv8's outputs share: a box's centre and size in pixels, then scores."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from orchestrator.arrays import Array, np
from orchestrator.errors import InputError
from orchestrator.heads.detections import Detections
from orchestrator.heads.detector import DetectorHead
from orchestrator.options import Preprocessing, Size

LETTERBOX = Preprocessing(resize="letterbox", scale=1 / 255, fill=114)


class UltralyticsHead(DetectorHead):
    field_axis: ClassVar[int]
    """The axis that runs over one box's values, counted from the end. The other runs over boxes."""
    first_class: ClassVar[int]
    """The position of the first class score among those values."""

    def validate(self, file: Path, name: str, shape: Sequence[int | None], reordered: bool) -> None:
        remedy = "Check the preset, and that the export includes the box decode."
        if reordered:
            problem = "has been through a TopK or NMS"
            remedy = (
                "Export it without that step, or declare only `preprocessing` in orchestrate.toml."
            )
        elif not shape:  # The file declares none.
            return
        elif len(shape) != 3:
            problem = f"has {len(shape)} dimensions, not 3"
        else:
            values, boxes = shape[self.field_axis], shape[-3 - self.field_axis]
            # A small input can give fewer boxes than there are classes, but not far fewer.
            if not (values and boxes and values > 10 * boxes):
                return
            problem = f"has {values} values for each of {boxes} boxes"
        raise InputError(
            f"{file} is not laid out as {self.layout} is: its first output, {name!r}, {problem}.",
            remedy,
        )

    def fits(self, shape: Sequence[int]) -> bool:
        return len(shape) == 2 and self.class_count(shape) > 0

    def class_count(self, shape: Sequence[int]) -> int:
        return shape[self.field_axis] - self.first_class

    def decode(self, output: Array, size: Size) -> Detections:
        rows = np.moveaxis(output, self.field_axis, -1)
        scores = self.scores(rows)
        centres, halves = rows[:, :2] / size, rows[:, 2:4] / size / 2
        boxes = np.hstack([centres - halves, centres + halves])
        return Detections(boxes, scores.max(axis=1), scores.argmax(axis=1))

    def scores(self, rows: Array) -> Array:
        """Each box's score for each class."""
        return rows[:, self.first_class :]

    def fields(self, output: Array) -> dict[str, Array]:
        return dict(zip(("boxes", "scores"), np.split(output, [4], self.field_axis), strict=True))
