"""An INT8 engine in at most two builds: what each is sent, and the accuracy gate after it.

If TensorRT's calibrator aborts, they start again from a Q/DQ graph.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator.arrays import Tensors
from orchestrator.data.npz import write_tensors
from orchestrator.end_to_end.interface import end_to_end_of
from orchestrator.errors import Blocked, BuildFailed, InputError
from orchestrator.files import locked, replacing, write_atomically
from orchestrator.graph.graph import Graph
from orchestrator.graph.reference import Reference
from orchestrator.graph.topology import Topology
from orchestrator.heads.metrics import Accuracy
from orchestrator.job_format import BuilderResult, BuildSpec, CalibrationInput
from orchestrator.options import Options
from orchestrator.quantisation.calibration import (
    Calibration,
    Scales,
    format_cache,
    read_cache,
    with_inner_scales,
)
from orchestrator.quantisation.dataset import read_dataset
from orchestrator.quantisation.gate import NO_IMAGES, NO_OBJECTS, NO_OUTPUTS, small_set_warnings
from orchestrator.quantisation.layers import (
    find_layers,
    head_layers,
    needed_scales,
    pinned_tensors,
    wide_convolutions,
)
from orchestrator.quantisation.mixed_precision import MixedPrecisionSearch
from orchestrator.quantisation.qdq import to_qdq
from orchestrator.quantisation.ranges import measure_scales
from orchestrator.quantisation.report import CalibrationRecord, Int8Report, count_convolutions
from orchestrator.strategies.base import Accepted, Attempt, Attempts, BuildInputs, NotReusable
from orchestrator.values import Check, digest_of

MAX_BUILDS = 2
CALIBRATOR_ABORT = "checkSanity.cpp::checkLinks"
"""The assertion that TensorRT 10.3 fails on some networks. It may then crash."""
_ABORTED = "The calibrator of {} aborted on this network, at checkLinks."


@dataclass(frozen=True, kw_only=True)
class Int8Attempt(Attempt):
    number: int
    fp16_layers: tuple[str, ...]
    calibration: CalibrationInput | None = None
    fp16_tensors: Sequence[str] = ()
    int8_tensors: Sequence[str] = ()

    def spec(self, plain: BuildSpec) -> BuildSpec:
        pinned = replace(plain, fp16_tensors=self.fp16_tensors, int8_tensors=self.int8_tensors)
        return replace(pinned, calibration=self.calibration)


class Int8Attempts(Attempts):
    _last: Int8Attempt

    def __init__(self, inputs: BuildInputs, options: Options) -> None:
        model, route, graph, digest = inputs.model, inputs.route, inputs.graph, inputs.digest
        self._inputs, self._tensorrt, self._budget = inputs, route.tensorrt, options.max_drop
        self._reporter = reporter = inputs.log.reporter
        self._built = Topology(graph) if graph else None
        if self._built and not find_layers(self._built):
            raise Blocked(
                f"{model.name} has no convolution or matrix product with FP32 weights to quantise.",
                "Use --precision fp16, or export the model in FP32.",
            )
        self._reference = Topology(model.reference())
        self._data = data = read_dataset(model, self._reference.graph, options, digest, reporter)
        inputs.log.warn(*map(inputs.with_original_paths, data.warnings if data else ()))
        self._end_to_end = end_to_end_of(model, options, route.tensorrt)
        self._sent = data
        """The images as the engine takes them, and its outputs' head."""
        if data and self._end_to_end:
            self._sent = data.for_engine(self._end_to_end.batcher, self._end_to_end.head)
            inputs.log.warn(*self._sent.warnings)
        cache = options.calib if options.calib and not options.calib.is_dir() else None
        images, folder = data.calibration if data else (), inputs.store / "calibration"
        calibration = Calibration(model, route, self._reference, images, cache, folder, digest)
        if inputs.shared:
            inputs.shared.pull_work(calibration.folder, reporter)
        self._use(calibration)

    def _use(self, calibration: Calibration) -> None:
        self._calibration, data = calibration, self._data
        self._was_calibrated = calibration.scales_for(self._built) is not None
        self._search = None
        if data and data.tuning and self._built:
            self._search = MixedPrecisionSearch(calibration, data, self._budget, self._reporter)

    def first(self) -> Int8Attempt:
        if self._calibration.calibrator_aborted:
            origin = "from --calib" if self._calibration.user_cache else "calibrated on the host"
            self._inputs.log.warn(
                f"{_ABORTED.format(self._tensorrt)} The engine is built from a Q/DQ graph instead, "
                f"with scales {origin}."
            )
        # Under Q/DQ a detector's last outputs are never rounded, so those layers can be in INT8.
        is_implicit = self._built and not self._calibration.is_explicit
        pinned = (
            head_layers(self._reference)
            if is_implicit and self._inputs.model.head.is_detector
            else []
        )
        with self._inputs.log.timing("preparing INT8"):
            # Builds for other devices wait here, and then find the work done.
            with locked(self._calibration.folder / "lock"):
                if self._calibration.source == "host":
                    self._calibrate_on_host()
                if self._search:
                    pinned = self._search.first(pinned)
            self._last = self._attempt(1, pinned)
        return self._last

    def review(
        self, out: Path, result: BuilderResult, outputs: Iterable[Tensors] | None
    ) -> Attempt | Accepted:
        with self._inputs.log.stage("verifying"):
            report = self.judge(self._last, out, outputs, result.layers)
        if shared := self._inputs.shared:
            shared.push_work(self._calibration.folder, self._reporter)
        if report.status != "failed":
            self._inputs.log.warn(*report.warnings)
            return Accepted({"int8": report.as_check()}, report.calibration.model_dump())
        with self._inputs.log.stage("preparing INT8"):
            self._last = self.retry(self._last, report)
        return self._last

    def recover(self, failure: BuildFailed, log: str) -> Attempt:
        if not self._tensorrt.at_least(10) or CALIBRATOR_ABORT not in failure.cause + log:
            raise failure
        if self._calibration.is_explicit:
            raise BuildFailed(
                f"{self._tensorrt} aborted on the Q/DQ graph, at checkLinks.\n{failure.cause}",
                "Use --precision fp16, or a later TensorRT.",
            )
        # Scales from the host would not help a DLA: TensorRT aborts before it reads a cache.
        if self._inputs.route.for_dla:
            raise BuildFailed(
                f"{_ABORTED.format(self._tensorrt)} A Q/DQ graph would avoid it, "
                f"but a DLA takes no Q/DQ nodes.\n{failure.cause}",
                "Use --precision fp16 on the DLA, or leave out --dla for INT8 on the GPU.",
            )
        self._use(self._calibration.after_abort())
        return self.first()

    def require_same_engine(self, calibration: dict[str, Any] | None) -> None:
        if (calibration or {}).get("key") != self._calibration.key:
            raise NotReusable("It was calibrated on other pictures than a new one would be.")

    def judge_again(self, checks: dict[str, Check], outputs: Iterable[Tensors]) -> dict[str, Check]:
        earlier = Int8Report.from_check(checks["int8"])
        assert earlier
        report = earlier.model_copy(update=self._verdict(None, outputs))
        if report.status == "failed":  # A build may yet pass, by pinning more layers.
            raise NotReusable(report.summary)
        self._inputs.log.warn(*report.warnings)
        return {"int8": report.as_check()}

    def retry(self, attempt: Int8Attempt, report: Int8Report) -> Int8Attempt:
        """The next build after one that was over its budget, or `BuildFailed`."""
        if self._search and report.accuracy and attempt.number < MAX_BUILDS:
            pinned = self._search.second(attempt.fp16_layers, report.accuracy.drop)
            if len(pinned) > len(attempt.fp16_layers):
                self._reporter.note(f"{report.summary} Building again with {len(pinned)} in FP16.")
                return self._attempt(attempt.number + 1, pinned)
        if report.accuracy:  # On a small set, the failure may be chance.
            self._inputs.log.warn(*small_set_warnings(report.accuracy, self._budget))
        advice = "" if self._built else " With --route onnx, sensitive layers are kept in FP16."
        raise BuildFailed(
            f"INT8 loses more accuracy than --max-drop allows. {report.summary}",
            "Calibrate on more pictures like those in use, raise --max-drop, or use "
            f"--precision fp16.{advice}",
        )

    def feeds(self) -> list[Path]:
        """The validation images, as `.npz` files for the job."""
        batches = self._sent.batcher.batches(self._sent.validation) if self._sent else ()
        paths = []
        for number, batch in enumerate(batches):
            paths.append(self._inputs.scratch / f"validation-{number}.npz")
            if not paths[-1].exists():
                with replacing(paths[-1]) as stream:
                    write_tensors(stream, batch)
        return paths

    def judge(
        self,
        attempt: Int8Attempt,
        out: Path,
        outputs: Iterable[Tensors] | None,
        layers: Sequence[Any] | None,
    ) -> Int8Report:
        """The accuracy gate. `layers` are the engine inspector's; the rest is as for `review`."""
        self._keep_calibration(attempt, out)
        verdict = self._verdict(attempt.graph, outputs)
        if verdict["status"] == "passed" and self._search:
            self._search.remember(attempt.fp16_layers)
        return Int8Report(
            **verdict,
            builds=attempt.number,
            calibration=CalibrationRecord(
                key=self._calibration.key,
                source=self._calibration.source,
                pictures=len(self._calibration.images),
                reused=self._was_calibrated,
                calibrator_aborted=self._calibration.calibrator_aborted,
            ),
            fp16_layers=attempt.fp16_layers,
            **count_convolutions(layers, attempt.graph),
        )

    def _attempt(self, number: int, pinned: Sequence[str]) -> Int8Attempt:
        built, scales = self._built, self._calibration.scales_for(self._built)
        name = digest_of(tuple(pinned))[:8] + "-qdq" * self._calibration.calibrator_aborted
        attempt = Int8Attempt(self._inputs.graph, id=name, number=number, fp16_layers=tuple(pinned))
        # A slice between pinned layers stays pinned where a DLA rewrite has made it a convolution.
        kept = set(pinned_tensors(self._reference, find_layers(self._reference), pinned))
        if built and scales and self._calibration.is_explicit:
            self._reporter.stage("quantising")
            graph = to_qdq(built.graph, scales, kept, strongly_typed=self._tensorrt.strongly_typed)
            return replace(attempt, graph=graph)
        if built:
            layers, scales = find_layers(built), scales and with_inner_scales(scales, built)
            attempt = replace(attempt, fp16_tensors=pinned_tensors(built, layers, kept))
            # Earlier versions have no way to say that a precision is only preferred.
            if self._tensorrt.at_least(8, 2) and not self._inputs.route.for_dla:
                attempt = replace(attempt, int8_tensors=wide_convolutions(built, layers, kept))
        calibration, files = self._write_calibration(scales)
        return replace(attempt, inputs={path.name: path for path in files}, calibration=calibration)

    def _write_calibration(self, scales: Scales | None) -> tuple[CalibrationInput, list[Path]]:
        """What TensorRT's calibrator is given, and the files that it names."""
        scratch = self._inputs.scratch
        if scales:
            cache = scratch / "calibration.cache"
            write_atomically(cache, format_cache(scales, self._tensorrt.version))
            return {"cache": f"in/{cache.name}"}, [cache]
        assert self._data  # With no images, the user's cache has given scales.
        batcher, pixels = self._data.batcher, scratch / "calibration.npy"
        mean, scale = batcher.write_pixels(self._data.calibration, pixels)
        calibration: CalibrationInput = {
            "pixels": f"in/{pixels.name}",
            "mean": mean,
            "scale": scale,
        }
        if not batcher.constants:
            return calibration, [pixels]
        constants = scratch / "calibration-constants.npz"
        with replacing(constants) as stream:
            write_tensors(stream, batcher.constants)
        calibration["constants"] = f"in/{constants.name}"
        return calibration, [pixels, constants]

    def _calibrate_on_host(self) -> None:
        if self._built and self._data and not self._calibration.scales_for(self._built):
            self._reporter.stage("calibrating")
            tensors = needed_scales(find_layers(self._built))
            batches = self._data.batcher.batches(self._data.calibration, self._reporter)
            self._calibration.keep(measure_scales(self._built.graph, tensors, batches))

    def _keep_calibration(self, attempt: Int8Attempt, out: Path) -> None:
        if "pixels" in (attempt.calibration or ()):
            with suppress(InputError):  # Without a sound cache, the next build calibrates.
                self._calibration.keep(read_cache(out / "calibration.cache"))

    def _verdict(self, graph: Graph | None, outputs: Iterable[Tensors] | None) -> dict[str, Any]:
        """The report's fields that the gate decides."""
        accuracy, reason = self._measure(graph, outputs)
        has_passed = accuracy is not None and accuracy.drop <= self._budget
        return {
            "status": "passed" if has_passed else "failed" if accuracy else "not_run",
            "reason": reason,
            "judged_on": None if not accuracy else "onnxruntime" if outputs is None else "engine",
            "accuracy": accuracy,
            "max_drop": self._budget,
        }

    def _measure(
        self, graph: Graph | None, outputs: Iterable[Tensors] | None
    ) -> tuple[Accuracy | None, str | None]:
        if not (data := self._data) or not data.validation:
            return None, NO_IMAGES
        self._reporter.stage("judging INT8")
        reference: Callable[[Tensors], Tensors] | None = None
        if outputs is not None:
            if self._end_to_end and self._sent:
                data, reference = self._sent, self._end_to_end.reference
            actual = data.batcher.by_image(outputs, len(data.validation))
        elif graph and self._calibration.is_explicit:
            actual = data.batcher.run(Reference(graph), data.validation)
        else:
            return None, NO_OUTPUTS
        expected = data.batcher.run(reference or Reference(self._reference.graph), data.validation)
        accuracy = data.accuracy(data.validation, expected, actual)
        return accuracy, None if accuracy else NO_OBJECTS
