"""Judging an end-to-end engine by the plain FP32 graph and the host's preprocessing and NMS."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from orchestrator.arrays import Tensors, item_of, np
from orchestrator.end_to_end.interface import EndToEnd
from orchestrator.errors import InputError
from orchestrator.heads.final_matching import HostDetections, match_final_detections
from orchestrator.options import Precision
from orchestrator.values import Check
from orchestrator.verification.feeds import Samples, make_feeds
from orchestrator.verification.verifier import BaseVerifier

_THRESHOLD_ROUNDING = 1e-3


class EndToEndVerifier(BaseVerifier):
    def __init__(self, engine: EndToEnd, samples: Samples, tolerance: float | None = None) -> None:
        self._engine, self._tolerance = engine, tolerance
        self._inputs, self._outputs = [engine.input], engine.outputs
        self._names = {spec.name: spec.name for spec in engine.outputs}
        outside = replace(engine.model, preprocessing=engine.preprocessing, constants={})
        self.feeds = make_feeds(outside, [replace(engine.input, dtype="uint8")], samples)

    @cached_property
    def expected(self) -> list[list[HostDetections]] | str:
        try:
            return [list(self._engine.on_the_host(feed.tensors)) for feed in self.feeds]
        except InputError as error:
            if "onnxruntime" not in error.cause:  # The model's layout is wrong.
                raise
            return error.cause

    def check_accuracy(self, actual: Sequence[Tensors], precision: Precision) -> Check:
        return self._compare(actual, precision, samples_only=False)

    def check_detections(self, actual: Sequence[Tensors], precision: Precision) -> Check:
        if precision != "int8" and not any(feed.images for feed in self.feeds):
            return Check.not_run("no pictures were given with --samples")
        return self._compare(actual, precision, samples_only=True)

    def _compare(
        self, actual: Sequence[Tensors], precision: Precision, *, samples_only: bool
    ) -> Check:
        if problem := next(filter(None, map(self._malformed, actual)), None):
            return Check.judged(problem)
        engine = self._engine
        if precision == "int8" and not engine.model.is_quantised:
            return Check.not_run("the INT8 gate judges its detections")
        if isinstance(self.expected, str):
            return Check.not_run(self.expected)
        images = [
            (host[n], engine.head.candidates(item_of(have, n, feed.batch), engine.size))
            for feed, host, have in zip(self.feeds, self.expected, actual, strict=True)
            for n in range(feed.images or (0 if samples_only else feed.batch))
        ]
        # OpenCV resizes in fixed point, so some pixels differ by a grey level.
        precision = "fp16" if precision == "fp32" and engine.options.frame else precision
        return match_final_detections(
            engine.network_head, images, engine.options, precision, self._tolerance
        )

    def _malformed(self, outputs: Tensors) -> str | None:
        """A fault that no precision excuses, and that needs no reference."""
        for spec in self._outputs:
            if spec.name not in outputs or outputs[spec.name].shape != spec.shape:
                return f"{spec.name} does not have the shape {spec.shape}"
            if not np.isfinite(outputs[spec.name]).all():
                return f"{spec.name} holds NaN or infinite values"
        scores, counts = outputs["det_scores"], outputs["num_dets"]
        used = np.arange(scores.shape[1]) < counts
        if counts.min() < 0 or counts.max() > scores.shape[1] or scores[~used].any():
            return "num_dets is not the number of rows that are used"
        boxes, size = outputs["det_boxes"], self._engine.size
        if (boxes < 0).any() or (boxes > (*size, *size)).any():
            return "det_boxes reaches outside the input"
        if (scores[used] < self._engine.options.score_threshold - _THRESHOLD_ROUNDING).any():
            return "det_scores has a score under the threshold"
        return "det_scores is not sorted" if (np.diff(scores) > 0).any() else None
