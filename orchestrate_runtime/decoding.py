"""Reading a detector's outputs, by a description of its rows. `layouts.py` has the descriptions."""

from functools import lru_cache
from typing import List, Mapping, NamedTuple, Optional, Sequence, Tuple

from orchestrate_runtime.arrays import Array, Tensors, np
from orchestrate_runtime.detections import Detections
from orchestrate_runtime.errors import EngineError
from orchestrate_runtime.frames import InputFormat, WidthHeight
from orchestrate_runtime.nms import nms, oriented_nms, overlaps, probiou

DEFAULT_THRESHOLD, DEFAULT_IOU, DEFAULT_LIMIT = 0.25, 0.7, 300
YOLOX_STRIDES = (8, 16, 32, 64)
"""The last is only in P6 models."""
MAX_LOG_SIZE = 20
_LOWEST_SCORE = 1e-9  # Rows that only pad an output have a score of 0.

Shapes = Mapping[str, Sequence[int]]
"""Each output's shape for one image, with no batch axis. An unknown length is -1."""


class Task(NamedTuple):
    """The values that end each row: a `mask`'s coefficients, `keypoints`, or an `angle`."""

    kind: Optional[str] = None
    values: int = 0
    per_keypoint: int = 0


class Decoder:
    """The selected outputs, side by side, make a table with a row for each box."""

    row_length: Optional[int] = None
    """Of an output that is not shaped as rows."""
    is_transposed = False
    box_column = 0
    box_form = "centre"
    """`centre` and size, `corner` and size, two `corners`, or an offset from a `cell` of YOLOX."""
    in_pixels = True
    """Or else in fractions of the input."""
    clips = False
    score_columns: Tuple[int, ...] = ()
    """Their product is the score, with the best class's if each class has one."""
    class_column: Optional[int] = None
    """With none, each class has a score."""
    first_class = 4
    activation: Optional[str] = None
    """Of the classes' scores: `sigmoid`, or a `softmax` whose last class is no object."""
    includes_nms = False
    """Whether the rows are final: the model has done its own NMS, or needs none."""
    has_background_class = False
    """Whether class 0 is the background, which labels and names files leave out."""

    def __init__(self, task: Optional[Task] = None) -> None:
        self.task = task or Task()

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether an output of this shape, with no batch axis, can be the main one."""
        if self.row_length:
            return int(np.prod(shape)) % self.row_length == 0
        if len(shape) != 2:
            return False
        values = shape[0 if self.is_transposed else 1] - self.task.values
        if self.class_column is None:
            return values > self.first_class
        return values == self.class_column + 1

    def select(self, shapes: Shapes) -> List[str]:
        """The outputs that it reads, the main one first, or none if they do not fit.

        They are not found by position, since TensorRT may reorder them. Prototypes come last.
        """
        main = [name for name, shape in shapes.items() if shape and self.fits(shape)][:1]
        if self.task.kind != "mask":
            return main
        planes = [name for name, shape in shapes.items() if len(shape) == 3]
        return [*main, planes[0]] if main and planes else []

    def detect(
        self, outputs: Tensors, size: WidthHeight, threshold: float, iou: float, limit: int
    ) -> Detections:
        """What an application would report, best first: a threshold, then NMS up to `limit`."""
        found = self.decode(outputs, size, max(threshold, _LOWEST_SCORE)).best_first()
        return found if self.includes_nms else self.suppress(found, iou, limit)

    def detect_in_frame(
        self,
        outputs: Tensors,
        form: InputFormat,
        frame: WidthHeight,
        threshold: float,
        iou: float,
        limit: int,
    ) -> Detections:
        """`detect`, in the pixels of a frame that became an input of that format."""
        found = self.detect(outputs, form.size, threshold, iou, limit)
        return found.in_frame(form.placement(frame), frame)

    def overlaps(self, first: Detections, second: Detections) -> Array:
        """What NMS compares with its threshold, for each of `first` with each of `second`."""
        is_oriented = self.task.kind == "angle"
        return probiou(first, second) if is_oriented else overlaps(first.boxes, second.boxes)

    def suppress(self, found: Detections, iou: float, limit: int) -> Detections:
        return (oriented_nms if self.task.kind == "angle" else nms)(found, iou, limit)

    def decode(
        self, outputs: Tensors, size: WidthHeight, threshold: Optional[float] = None
    ) -> Detections:
        """One image's rows, or those that reach the threshold, before any NMS."""
        names = self.select({name: tensor.shape for name, tensor in outputs.items()})
        if not names:
            raise EngineError("The outputs do not have the layout that the manifest gives.")
        tensors = [outputs[name].astype(np.float32, copy=False) for name in names]
        prototypes = tensors.pop() if self.task.kind == "mask" else None
        rows = self._table(tensors)
        by_class = self._class_scores(rows) if self.class_column is None else None
        factors = [rows[:, column] for column in self.score_columns]
        scores = factors.pop() if by_class is None else by_class.max(axis=1)
        for factor in factors:
            scores = scores * factor
        kept = np.arange(len(rows)) if threshold is None else (scores >= threshold).nonzero()[0]
        cells = yolox_cells(len(rows), size)[kept] if self.box_form == "cell" else None
        rows = rows[kept]
        if by_class is None:
            classes = np.rint(rows[:, self.class_column]).astype(int)
        else:
            classes = by_class[kept].argmax(axis=1)
        found = Detections(self._boxes(rows, size, cells), scores[kept], classes)
        if self.task.kind == "mask":
            found.coefficients, found.prototypes = rows[:, -self.task.values :], prototypes
        elif self.task.kind == "keypoints":
            shape = (len(rows), self.task.values // self.task.per_keypoint, self.task.per_keypoint)
            found.keypoints = scored_keypoints(rows[:, -self.task.values :].reshape(shape), size)
        elif self.task.kind == "angle":
            found.corners = corners = _oriented_corners(rows) / size
            found.boxes = np.hstack([corners.min(axis=1), corners.max(axis=1)])
        return found

    def _table(self, tensors: List[Array]) -> Array:
        if self.row_length:
            return tensors[0].reshape(-1, self.row_length)
        if len(tensors) == 1:
            return tensors[0].T if self.is_transposed else tensors[0]
        return np.column_stack(tensors)

    def _class_scores(self, rows: Array) -> Array:
        values = rows[:, self.first_class : rows.shape[1] - self.task.values]
        if self.activation == "softmax":
            return softmax(values)[:, :-1]
        if self.activation == "sigmoid":
            return np.asarray(1 / (1 + np.exp(-values.clip(min=-80))))
        return values

    def _boxes(self, rows: Array, size: WidthHeight, cells: Optional[Array]) -> Array:
        start = self.box_column
        first, second = rows[:, start : start + 2], rows[:, start + 2 : start + 4]
        if cells is not None:
            first = (first + cells[:, :2]) * cells[:, 2:]
            second = np.exp(second.clip(max=MAX_LOG_SIZE)) * cells[:, 2:]
        if self.box_form == "corner":
            second = first + second
        elif self.box_form != "corners":
            first, second = first - second / 2, first + second / 2
        boxes: Array = np.concatenate([first, second], axis=1)
        if self.in_pixels:
            boxes = boxes / (*size, *size)
        return boxes.clip(0, 1) if self.clips else boxes


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def scored_keypoints(points: Array, size: WidthHeight) -> Array:
    """Points in pixels, as fractions. Those with no score get 1."""
    scores = points[..., 2:] if points.shape[-1] == 3 else np.ones_like(points[..., :1])
    return np.concatenate([points[..., :2] / size, scores], axis=-1)


@lru_cache(maxsize=8)
def yolox_cells(rows: int, size: WidthHeight) -> Array:
    """The column, row and stride of each box."""
    width, height = size
    for strides in (YOLOX_STRIDES[:3], YOLOX_STRIDES):
        cells = [(x, y, s) for s in strides for y in range(height // s) for x in range(width // s)]
        if len(cells) == rows:
            return np.array(cells)
    raise EngineError(f"{rows} boxes are not the cells of YOLOX's grids at {size}.")


def _oriented_corners(rows: Array) -> Array:
    """From a centre and size in pixels, even where other rows have corners, and last an angle."""
    cos, sin = np.cos(rows[:, -1:]), np.sin(rows[:, -1:])
    along = np.hstack([cos, sin]) * rows[:, 2:3] / 2
    across = np.hstack([-sin, cos]) * rows[:, 3:4] / 2
    offsets = np.stack([along + across, along - across, -along - across, across - along], 1)
    return np.asarray(rows[:, None, :2] + offsets)
