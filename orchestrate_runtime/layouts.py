"""What each layout of outputs holds, under the name that manifests give it."""

import re
from typing import Dict, List, Optional, Sequence, Tuple, Type

from orchestrate_runtime.arrays import Array, Tensors, np
from orchestrate_runtime.decoding import Decoder, Shapes, Task, scored_keypoints, softmax
from orchestrate_runtime.detections import WHOLE, Box, Detections
from orchestrate_runtime.frames import InputFormat, WidthHeight

CLASSIFIER = "classes"
COCO_KEYPOINTS = (17, 3)
USUAL_PROTOTYPES = 32


class DarknetRows(Decoder):
    """Left, top, width, height, objectness, class and its probability, as in tensorrt_demos."""

    row_length = 7
    box_form, in_pixels = "corner", False
    score_columns, class_column = (4, 6), 5


class SsdRows(Decoder):
    """Image, class, score and the box, after NMS."""

    row_length = 7
    box_column, box_form, in_pixels = 3, "corners", False
    clips = True  # TensorRT's plugin clips the boxes and Caffe does not.
    score_columns, class_column = (2,), 1
    includes_nms = has_background_class = True


class Yolov8Rows(Decoder):
    is_transposed = True


class Yolov5Rows(Decoder):
    score_columns, first_class = (4,), 5


class YoloxRows(Yolov5Rows):
    box_form = "cell"


class FinalRows(Decoder):
    """YOLOv10, YOLO26 and exports with `nms=True`."""

    box_form = "corners"
    score_columns, class_column = (4,), 5
    includes_nms = True


class RtDetrRows(FinalRows):
    box_form, in_pixels = "centre", False


class RtDetrScoreRows(Decoder):
    in_pixels = False
    includes_nms = True


class DetrRows(RtDetrScoreRows):
    """An output of boxes, and one of logits."""

    activation: Optional[str] = "softmax"

    def select(self, shapes: Shapes) -> List[str]:
        tables = [name for name, shape in shapes.items() if len(shape) == 2]
        boxes = _by_name([name for name in tables if shapes[name][1] == 4], "box|det")
        others = [n for n in tables if boxes and n != boxes and shapes[n][0] == shapes[boxes][0]]
        logits = _by_name(others, "logit|label|score|class")
        return [boxes, logits] if boxes and logits else []


class DetrSigmoidRows(DetrRows):
    activation = "sigmoid"


class DetrDecodedRows(FinalRows):
    """An output each of boxes, scores and labels."""

    def select(self, shapes: Shapes) -> List[str]:
        tables = [name for name, shape in shapes.items() if len(shape) == 2 and shape[1] in (4, -1)]
        columns = [name for name, shape in shapes.items() if tuple(shape[1:]) in ((), (1,))]
        # Only their names tell these two apart, since labels may be floats.
        scores, labels = (
            next((name for name in columns if re.search(words, name, re.IGNORECASE)), None)
            for words in ("score|conf", "label|class")
        )
        boxes = _by_name(tables, "box")
        return [boxes, scores, labels] if boxes and scores and labels and scores != labels else []


class EngineDetections(Decoder):
    """What an engine built with `--end-to-end` gives, whatever its model's layout."""

    includes_nms = True

    def __init__(self, prototype_box: Box = WHOLE) -> None:
        super().__init__()
        self._prototype_box = prototype_box

    def select(self, shapes: Shapes) -> List[str]:
        return list(shapes) if "num_dets" in shapes else []

    def detect_in_frame(
        self,
        outputs: Tensors,
        form: InputFormat,
        frame: WidthHeight,
        threshold: float,
        iou: float,
        limit: int,
    ) -> Detections:
        """From pixels straight to pixels. Here each of numpy's calls shows in a frame's time."""
        found = self._in_pixels(outputs, form.size).in_frame(form.region(frame), frame)
        return found.select(found.scores >= threshold) if threshold else found

    def decode(
        self, outputs: Tensors, size: WidthHeight, threshold: Optional[float] = None
    ) -> Detections:
        found = self._in_pixels(outputs, size).in_frame((0, 0, *size), (1, 1))
        return found if threshold is None else found.select(found.scores >= threshold)

    def _in_pixels(self, outputs: Tensors, size: WidthHeight) -> Detections:
        used = slice(max(int(outputs["num_dets"].item()), 0))
        found = Detections(
            outputs["det_boxes"][used], outputs["det_scores"][used], outputs["det_classes"][used]
        )
        if "det_keypoints" in outputs:
            found.keypoints = scored_keypoints(outputs["det_keypoints"][used], (1, 1))
        if "det_corners" in outputs:
            found.corners = outputs["det_corners"][used]
        if "det_coefficients" in outputs:
            found.coefficients = outputs["det_coefficients"][used]
            found.prototypes = outputs["prototypes"]
            found.prototype_box = tuple(np.multiply(self._prototype_box, size * 2).tolist())
        return found


LAYOUTS: Dict[str, Tuple[Type[Decoder], Optional[str]]] = {
    "darknet": (DarknetRows, None),
    "ssd": (SsdRows, None),
    "yolov5": (Yolov5Rows, None),
    "yolox": (YoloxRows, None),
    "yolov8": (Yolov8Rows, None),
    "segment": (Yolov8Rows, "mask"),
    "pose": (Yolov8Rows, "keypoints"),
    "oriented": (Yolov8Rows, "angle"),
    "end_to_end": (FinalRows, None),
    "end_to_end_segment": (FinalRows, "mask"),
    "end_to_end_pose": (FinalRows, "keypoints"),
    "end_to_end_oriented": (FinalRows, "angle"),
    "rtdetr": (RtDetrRows, None),
    "rtdetr_scores": (RtDetrScoreRows, None),
    "detr": (DetrRows, None),
    "detr_sigmoid": (DetrSigmoidRows, None),
    "detr_decoded": (DetrDecodedRows, None),
}
"""Each detector's rows, and the kind of its `Task`."""


def decoder_for(
    layout: str, keypoints: Optional[Sequence[int]] = None, prototypes: int = USUAL_PROTOTYPES
) -> Decoder:
    rows, kind = LAYOUTS[layout]
    if kind == "keypoints":
        points, values = keypoints or COCO_KEYPOINTS
        return rows(Task(kind, points * values, values))
    return rows(Task(kind, {"mask": prototypes, "angle": 1, None: 0}[kind]))


def prototype_count(shapes: Shapes, otherwise: int = USUAL_PROTOTYPES) -> int:
    counts = (shape[0] for shape in shapes.values() if len(shape) == 3)
    return next((count for count in counts if count > 0), otherwise)


def class_scores(shapes: Shapes) -> List[str]:
    """A classifier's output, if there is one: the first with one value for each class."""
    return [name for name, shape in shapes.items() if shape and np.prod(shape) == max(shape)][:1]


def probabilities(scores: Array) -> Array:
    """A classifier's scores, through a softmax unless the model ends in one or in a sigmoid."""
    scores = scores.astype(np.float64).ravel()
    return scores if ((scores >= 0) & (scores <= 1)).all() else softmax(scores)


def with_background(names: Sequence[str], classes: Optional[int], has_it: bool) -> List[str]:
    """A name for each class, from a list that may leave out the background."""
    lacks_it = len(names) == classes - 1 if classes else "background" not in "".join(names[:1])
    return ["background", *names] if has_it and names and lacks_it else [*names]


def _by_name(names: Sequence[str], words: str) -> Optional[str]:
    """The only one of `names`, or else the first that has one of the words."""
    named = [name for name in names if re.search(words, name, re.IGNORECASE)]
    return names[0] if len(names) == 1 else next(iter(named), None)
