"""Detection transformers, which give a fixed number of queries and need no NMS."""

import re
from collections.abc import Sequence

from orchestrator.arrays import Array, np
from orchestrator.errors import InputError
from orchestrator.heads.base import DeclaredOutputs, Head, Shapes, format_shapes
from orchestrator.heads.classes import IMAGENET, softmax
from orchestrator.heads.detections import Detections, boxes_around
from orchestrator.heads.detector import DetectorHead
from orchestrator.heads.end_to_end import ROW_LENGTH, EndToEndHead
from orchestrator.options import Preprocessing, Size

_FARTHEST_CORNER = 4
_NORMALISED = IMAGENET.model_copy(update={"resize": "stretch"})


class RtDetrHead(EndToEndHead):
    """Ultralytics' (rows, 6): centre and size as fractions, a score and a class."""

    layout = "rtdetr"
    presets = {"rtdetr": Preprocessing(scale=1 / 255)}
    deepstream_parser = "parse_rtdetr"
    min_overlap = DetectorHead.min_overlap

    def adapt(self, declared: DeclaredOutputs) -> Head:
        for head in (DetrDecodedHead(), DetrSigmoidHead()):
            if head.select(declared.shapes):
                return head
        # With two classes both forms have six values, but this one is made of three parts.
        has_scores = declared.parts == 2 or tuple(declared.first[-1:]) not in (
            (),
            (-1,),
            (ROW_LENGTH,),
        )
        return RtDetrScoresHead() if has_scores else self

    def require_plausible(self, found: Detections) -> None:
        super().require_plausible(found)
        _require_fractions(found, self)

    def decode_boxes(self, rows: Array, size: Size) -> Detections:
        return Detections(boxes_around(rows), rows[:, 4], rows[:, 5].round().astype(int))


class RtDetrScoresHead(RtDetrHead):
    """Ultralytics' older (queries, 4 + classes): centre and size as fractions, then scores."""

    layout = "rtdetr_scores"
    deepstream_parser = "parse_rtdetr_scores"

    def fits(self, shape: Sequence[int]) -> bool:
        return len(shape) == 2 and shape[1] > 4

    def class_count(self, shapes: Shapes) -> int | None:
        return next((shapes[name][1] - 4 for name in self.select(shapes)), None)

    def decode_boxes(self, rows: Array, size: Size) -> Detections:
        return Detections(boxes_around(rows), rows[:, 4:].max(axis=1), rows[:, 4:].argmax(axis=1))

    def fields(self, output: Array) -> dict[str, Array]:
        return {"boxes": output[..., :4], "scores": output[..., 4:]}


class DetrHead(DetectorHead):
    """Boxes (queries, 4), as centre and size in fractions, and logits (queries, classes + 1).

    The logits go through a softmax, and the last stands for no object.
    """

    layout = "detr"
    presets = {"detr": _NORMALISED}
    deepstream_parser = "parse_detr"
    includes_nms = True

    def adapt(self, declared: DeclaredOutputs) -> Head:
        if DetrDecodedHead().select(declared.shapes):
            return DetrDecodedHead()
        # Deformable attention came with the focal loss, and so with a sigmoid.
        return DetrSigmoidHead() if "GridSample" in declared.operators else self

    def misfit(self, declared: DeclaredOutputs) -> str | None:
        if not self.select(declared.shapes):
            return f"it needs {self.needs}, but gives {format_shapes(declared.shapes)}"
        return super().misfit(declared)

    @property
    def needs(self) -> str:
        return "an output of boxes and one of logits"

    def select(self, shapes: Shapes) -> list[str]:
        tables = [name for name, shape in shapes.items() if len(shape) == 2]
        boxes = _by_name([name for name in tables if shapes[name][1] == 4], "box|det")
        others = [n for n in tables if boxes and n != boxes and shapes[n][0] == shapes[boxes][0]]
        logits = _by_name(others, "logit|label|score|class")
        return [boxes, logits] if boxes and logits else []

    def class_count(self, shapes: Shapes) -> int | None:
        names = self.select(shapes)
        return shapes[names[1]][1] - 1 if names and shapes[names[1]][1] > 0 else None

    def decode(self, outputs: Sequence[Array], size: Size) -> Detections:
        scores = self.scores(outputs[1])
        return Detections(boxes_around(outputs[0]), scores.max(axis=1), scores.argmax(axis=1))

    def require_plausible(self, found: Detections) -> None:
        _require_fractions(found, self)

    def scores(self, logits: Array) -> Array:
        return softmax(logits)[:, :-1]


class DetrSigmoidHead(DetrHead):
    """As `detr`, but each logit goes through a sigmoid, and all are classes."""

    layout = "detr_sigmoid"
    presets = {"rfdetr": _NORMALISED}
    deepstream_parser = "parse_detr_sigmoid"

    def class_count(self, shapes: Shapes) -> int | None:
        count = super().class_count(shapes)
        return None if count is None else count + 1

    def scores(self, logits: Array) -> Array:
        return np.asarray(1 / (1 + np.exp(-logits.clip(min=-80))))


class DetrDecodedHead(DetrHead):
    """Boxes (rows, 4) as x1, y1, x2, y2, scores (rows) and labels (rows).

    The model scales its boxes by a second input. That is fed the network's size, so they are in
    the network's pixels.
    """

    layout = "detr_decoded"
    presets = {}
    scales_by_input = True
    deepstream_parser = "parse_detr_decoded"

    @property
    def needs(self) -> str:
        return "outputs named for boxes, scores and labels"

    def select(self, shapes: Shapes) -> list[str]:
        tables = [name for name, shape in shapes.items() if len(shape) == 2 and shape[1] in (4, -1)]
        columns = [name for name, shape in shapes.items() if tuple(shape[1:]) in ((), (1,))]
        # Only their names tell these two apart, since labels may be floats.
        scores, labels = (
            next((name for name in columns if re.search(words, name, re.IGNORECASE)), None)
            for words in ("score|conf", "label|class")
        )
        boxes = _by_name(tables, "box")
        return [boxes, scores, labels] if boxes and scores and labels and scores != labels else []

    def class_count(self, shapes: Shapes) -> None:
        return None

    def decode(self, outputs: Sequence[Array], size: Size) -> Detections:
        boxes, scores, labels = outputs
        return Detections(
            boxes / (*size, *size), scores.ravel(), labels.ravel().round().astype(int)
        )


def _require_fractions(found: Detections, head: Head) -> None:
    if (farthest := np.abs(found.boxes).max(initial=0)) > _FARTHEST_CORNER:
        raise InputError(
            f"Read as {head.layout}, the model gives a box {farthest:.3g} times its input's size, "
            "so its outputs have another layout.",
            "Correct its preset or layout.",
        )


def _by_name(names: Sequence[str], words: str) -> str | None:
    """The only one of `names`, or else the first that has one of the words."""
    named = [name for name in names if re.search(words, name, re.IGNORECASE)]
    return names[0] if len(names) == 1 else next(iter(named), None)
