"""One measure of accuracy for every variant, whatever its input size."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from orchestrate_runtime.detections import Detections
from orchestrator.arrays import Tensors
from orchestrator.errors import InputError
from orchestrator.graph.topology import reordered_outputs
from orchestrator.heads.detections import GroundTruth, agreement, as_ground_truth
from orchestrator.heads.metrics import average_precision
from orchestrator.tuning.predictions import Prediction, predictions
from orchestrator.tuning.results import Score
from orchestrator.tuning.validation import ValidationSet


class Scorer:
    def __init__(self, data: ValidationSet) -> None:
        self._data = data

    def score(self, found: Iterable[Prediction]) -> Score | str:
        """The score of one engine's predictions for the set's images, or why it has none."""
        if self._data.truths is None and isinstance(self._expected, str):
            return self._expected
        if self._data.reference.plan.head.is_detector:
            return self._score_boxes([p for p in found if isinstance(p, Detections)])
        return self._score_outputs([p for p in found if isinstance(p, dict)])

    @cached_property
    def _expected(self) -> list[Prediction] | str:
        reference, images = self._data.reference, self._data.images
        model = reference.plan.model
        if not model.head.is_detector and (reordered := reordered_outputs(model.reference())):
            return f"a TopK or NMS reorders {min(reordered)!r}, and the model declares no layout"
        try:
            return list(predictions(reference, images, reference.fp32_outputs(images)))
        except InputError as error:  # TensorRT has plugins and operators that onnxruntime lacks.
            return error.cause.removesuffix(".")

    @cached_property
    def _truths(self) -> Sequence[GroundTruth]:
        """The labels, or else FP32's detections, as the INT8 gate takes them."""
        if self._data.truths is not None:
            return self._data.truths
        return [as_ground_truth(each)[1] for each in self._expected if isinstance(each, Detections)]

    def _score_boxes(self, found: Sequence[Detections]) -> Score | str:
        truths, is_labelled = self._truths, self._data.truths is not None
        ious = [agreement(d.boxes, t.boxes) for d, t in zip(found, truths, strict=True)]
        levels = average_precision(found, truths, ious, by_frequency=not is_labelled)
        if levels is None:
            return "the labels have no objects" if is_labelled else "FP32 finds no objects"
        return self._score("mAP@0.5", levels[0], {"mAP@0.5:0.95": round(float(levels.mean()), 3)})

    def _score_outputs(self, actual: Sequence[Tensors]) -> Score | str:
        reference = self._data.reference
        expected = [each for each in self._expected if isinstance(each, dict)]
        for name, tensor in expected[0].items():
            if actual[0][name].squeeze().shape != tensor.squeeze().shape:
                return f"{name} has another shape at this size than at {reference.batcher.size}"
        pairs = zip(expected, actual, strict=True)
        if not (accuracy := reference.plan.head.score(pairs, reference.batcher.size)):
            return "FP32's outputs do not vary"
        return self._score(accuracy.measure, accuracy.int8, {})

    def _score(self, measure: str, value: float, others: dict[str, float]) -> Score:
        data = self._data
        return Score(
            measure=measure,
            value=round(float(value), 3),
            figures=others,
            against="fp32" if data.truths is None else "labels",
            reference_size=str(data.reference.network_size) if data.truths is None else None,
            pictures=len(data.images),
            held_out=data.is_held_out,
        )
