"""A classifier's output: one score for each class."""

import math
from collections.abc import Sequence

from orchestrator.arrays import np
from orchestrator.heads.base import Head
from orchestrator.heads.detections import GroundTruth
from orchestrator.heads.metrics import Accuracy, OutputPairs, accuracy_of, first_outputs
from orchestrator.options import Preprocessing, Size

IMAGENET = Preprocessing(
    resize="crop", mean=(123.675, 116.28, 103.53), scale=(1 / 58.395, 1 / 57.12, 1 / 57.375)
)


class ClassesHead(Head):
    layout = "classes"
    presets = {"imagenet": IMAGENET}
    is_classifier = True

    def fits(self, shape: Sequence[int]) -> bool:
        return math.prod(shape) == max(shape)

    def class_count(self, shape: Sequence[int]) -> int:
        return math.prod(shape)

    def score(
        self, pairs: OutputPairs, size: Size, truths: Sequence[GroundTruth] | None = None
    ) -> Accuracy:
        same = [fp32.argmax() == int8.argmax() for fp32, int8 in first_outputs(pairs)]
        return accuracy_of("top-1 agreement with FP32", len(same), 100, 100 * float(np.mean(same)))


HEAD = ClassesHead()
