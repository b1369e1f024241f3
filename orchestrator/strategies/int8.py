"""INT8: build, measure the accuracy, and build again with more layers in FP16 if need be."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.arrays import Tensors
from orchestrator.errors import Blocked
from orchestrator.events import BuildLog
from orchestrator.files import Digest
from orchestrator.formats.base import Model, Route
from orchestrator.job_format import BuilderResult, BuildSpec
from orchestrator.quantisation.inputs import input_digests, require_calibration
from orchestrator.strategies.base import Accepted, Attempt, BuildInputs, Strategy

if TYPE_CHECKING:
    from orchestrator.quantisation.quantiser import Quantisation, Quantiser


class Int8Strategy(Strategy):
    gates = ("int8",)

    @property
    def unused_options(self) -> set[str]:
        return set()

    @property
    def samples(self) -> None:
        """The accuracy gate reads the samples itself, and skips unreadable ones."""

    def require_inputs(self, model: Model, route: Route) -> None:
        require_calibration(model, route, self.options)

    def data_digests(self, digest: Digest) -> dict[str, str]:
        return input_digests(self.options, digest)

    def rewrites_graph(self, route: Route) -> bool:
        if not route.tensorrt.strongly_typed:
            raise Blocked(
                f"{route.tensorrt} calibrates INT8 while it builds, from an FP32 graph.",
                "For a Q/DQ graph, use --generation trt11 or rtx.",
            )
        return True

    def first_attempt(self, inputs: BuildInputs) -> Attempt:
        from orchestrator.quantisation.quantiser import Quantiser

        with inputs.log.stage("preparing INT8"):
            quantiser = Quantiser(
                inputs.model,
                inputs.route,
                self.options,
                inputs.graph,
                folder=inputs.store / "calibration",
                scratch=inputs.scratch,
                digest=inputs.digest,
                reporter=inputs.log.reporter,
            )
            inputs.log.warn(*quantiser.warnings)
            return Int8Attempt(quantiser, quantiser.first_attempt(), inputs.log)


class Int8Attempt(Attempt):
    def __init__(self, quantiser: Quantiser, choice: Quantisation, log: BuildLog) -> None:
        super().__init__(choice.graph, choice.inputs, choice.id)
        self._quantiser, self._choice, self._log = quantiser, choice, log

    def spec(self, plain: BuildSpec) -> BuildSpec:
        return replace(
            plain,
            calibration=self._choice.calibration,
            fp16_tensors=self._choice.fp16_tensors,
            int8_tensors=self._choice.int8_tensors,
        )

    def feeds(self) -> list[Path]:
        return self._quantiser.feeds()

    def review(
        self, out: Path, result: BuilderResult, outputs: Iterable[Tensors] | None
    ) -> Attempt | Accepted:
        with self._log.stage("verifying"):
            report = self._quantiser.judge(self._choice, out, outputs, result.layers)
        if report.status != "failed":
            return Accepted({"int8": report.as_check()}, report.calibration.model_dump())
        with self._log.stage("preparing INT8"):
            retry = self._quantiser.retry(self._choice, report)
        return Int8Attempt(self._quantiser, retry, self._log)
