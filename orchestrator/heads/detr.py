"""Detection transformers, which give a fixed number of queries and need no NMS."""

from orchestrate_runtime.detections import Detections
from orchestrator.arrays import Array, np
from orchestrator.errors import InputError
from orchestrator.heads.base import DeclaredOutputs, Head, Shapes, format_shapes
from orchestrator.heads.classes import IMAGENET
from orchestrator.heads.detector import DetectorHead
from orchestrator.heads.end_to_end import ROW_LENGTH, EndToEndHead
from orchestrator.options import Preprocessing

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


class RtDetrScoresHead(RtDetrHead):
    """Ultralytics' older (queries, 4 + classes): centre and size as fractions, then scores."""

    layout = "rtdetr_scores"
    deepstream_parser = "parse_rtdetr_scores"

    def class_count(self, shapes: Shapes) -> int | None:
        return next((shapes[name][1] - 4 for name in self.select(shapes)), None)

    def fields(self, output: Array) -> dict[str, Array]:
        return {"boxes": output[..., :4], "scores": output[..., 4:]}


class DetrHead(DetectorHead):
    """Boxes (queries, 4), as centre and size in fractions, and logits (queries, classes + 1).

    The logits go through a softmax, and the last stands for no object.
    """

    layout = "detr"
    presets = {"detr": _NORMALISED}
    deepstream_parser = "parse_detr"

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

    def class_count(self, shapes: Shapes) -> int | None:
        names = self.select(shapes)
        return shapes[names[1]][1] - 1 if names and shapes[names[1]][1] > 0 else None

    def require_plausible(self, found: Detections) -> None:
        _require_fractions(found, self)


class DetrSigmoidHead(DetrHead):
    """As `detr`, but each logit goes through a sigmoid, and all are classes."""

    layout = "detr_sigmoid"
    presets = {"rfdetr": _NORMALISED}
    deepstream_parser = "parse_detr_sigmoid"

    def class_count(self, shapes: Shapes) -> int | None:
        count = super().class_count(shapes)
        return None if count is None else count + 1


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

    def class_count(self, shapes: Shapes) -> None:
        return None


def _require_fractions(found: Detections, head: Head) -> None:
    if (farthest := np.abs(found.boxes).max(initial=0)) > _FARTHEST_CORNER:
        raise InputError(
            f"Read as {head.layout}, the model gives a box {farthest:.3g} times its input's size, "
            "so its outputs have another layout.",
            "Correct its preset or layout.",
        )
