"""A classifier's output: one score for each class."""

import math
from collections.abc import Sequence

from orchestrate_runtime import layouts
from orchestrator.arrays import Array, Tensors, np
from orchestrator.errors import InputError
from orchestrator.heads.base import DeclaredOutputs, Head, Shapes, format_shapes
from orchestrator.heads.detections import GroundTruth
from orchestrator.heads.metrics import Accuracy, OutputPairs, accuracy_of, first_outputs
from orchestrator.options import Preprocessing, Size

IMAGENET = Preprocessing(
    resize="crop", mean=(123.675, 116.28, 103.53), scale=(1 / 58.395, 1 / 57.12, 1 / 57.375)
)


class ClassesHead(Head):
    layout = layouts.CLASSIFIER
    presets = {
        "imagenet": IMAGENET,
        "yolo-cls": Preprocessing(resize="crop", crop_fraction=1, scale=1 / 255),
    }
    is_classifier = True

    def misfit(self, declared: DeclaredOutputs) -> str | None:
        found = self.class_count(declared.shapes)
        return None if found and found - 1 == declared.classes else super().misfit(declared)

    def with_background(self, names: Sequence[str], classes: int | None) -> list[str]:
        """TensorFlow's ImageNet models have 1,001 classes, of which the first is the background."""
        return layouts.with_background(names, classes, has_it=bool(classes))

    def select(self, shapes: Shapes) -> list[str]:
        return layouts.class_scores(shapes)

    def class_count(self, shapes: Shapes) -> int | None:
        counts = (math.prod(shapes[name]) for name in self.select(shapes))
        return next((count for count in counts if count > 0), None)

    def probabilities(self, outputs: Tensors) -> Array:
        """One image's scores, through a softmax unless the model ends in one or in a sigmoid."""
        shapes = {name: tensor.shape for name, tensor in outputs.items()}
        if not (names := self.select(shapes)):
            raise InputError(
                f"The model's outputs are not a score for each class: {format_shapes(shapes)}.",
                "Correct the model's preset or layout.",
            )
        return layouts.probabilities(outputs[names[0]])

    def score(
        self, pairs: OutputPairs, size: Size, truths: Sequence[GroundTruth] | None = None
    ) -> Accuracy:
        same = [fp32.argmax() == int8.argmax() for fp32, int8 in first_outputs(pairs)]
        return accuracy_of("top-1 agreement with FP32", len(same), 100, 100 * float(np.mean(same)))
