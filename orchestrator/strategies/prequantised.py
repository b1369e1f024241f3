"""The strategy for a model that came with Q/DQ nodes: one INT8 build, with no calibration.

The `precision` option is then that of the layers that have no such nodes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from orchestrator.errors import Blocked
from orchestrator.formats.base import Model, Route
from orchestrator.heads.tensors import TOLERANCES
from orchestrator.options import Options, Precision
from orchestrator.strategies.base import Attempt, Attempts, BuildInputs, Strategy

if TYPE_CHECKING:
    from orchestrator.job_format import BuildSpec
    from orchestrator.quantisation.qdq_forms import QdqForms

TOLERANCE = 0.4
"""One value that rounds to the next step changes many later ones. Rounding each QuantizeLinear's
input to FP16 gave trained YOLOs errors of up to 0.19, and this is twice that."""

_QUANTISE_AGAIN = (
    "Quantise the float model again, symmetrically and in INT8. In onnxruntime's quantize_static, "
    "pass activation_type=QuantType.QInt8 and extra_options={'ActivationSymmetric': True}. "
    "Or build the float model with --precision int8 --calib DIR."
)


@dataclass(frozen=True)
class PrequantisedStrategy(Strategy):
    weights_only: bool = False
    why_unused = "for a model with Q/DQ nodes, which has its own scales"

    @property
    def precision(self) -> Precision:
        return "int8"

    @property
    def tolerance(self) -> float:
        usual = TOLERANCES[self.options.precision].error if self.weights_only else TOLERANCE
        return self.options.tolerance or usual

    def require_inputs(self, model: Model, route: Route) -> None:
        tensorrt = route.tensorrt
        if not tensorrt.at_least(8):
            raise Blocked(
                f"{model.name} has Q/DQ nodes, which need TensorRT 8 or later, not {tensorrt}.",
                "Build the float model that it was made from, or use JetPack 4.6 or later.",
            )
        if self.options.dla is not None:
            raise Blocked(
                f"{model.name} has Q/DQ nodes, which a DLA does not take.",
                "Leave out --dla, or build the float model with --precision int8 --calib DIR.",
            )
        if refused := _forms_of(model).refused_by(tensorrt):
            raise Blocked(
                f"{model.name} has Q/DQ nodes that {tensorrt} refuses: {'; '.join(refused)}.",
                _QUANTISE_AGAIN,
            )

    def warnings(self, model: Model) -> list[str]:
        forms, warnings = _forms_of(model), []
        if "precision" in self.options.model_fields_set:
            warnings.append(
                f"{model.name} has Q/DQ nodes, so it is built as INT8. "
                f"The precision {self.options.precision} applies only to its other layers."
            )
        if forms.unsigned:
            warnings.append(
                f"TensorRT reads the UINT8 Q/DQ nodes of {model.name} as INT8, "
                "which cuts off the upper half of their range."
            )
        if forms.weights_only:
            warnings.append(
                f"Only the weights of {model.name} are quantised, so it computes in floating point."
            )
        return warnings

    def start(self, inputs: BuildInputs) -> Attempts:
        return _PrequantisedAttempts(inputs)


class _PrequantisedAttempt(Attempt):
    def spec(self, plain: BuildSpec) -> BuildSpec:
        return replace(plain, has_qdq=True)


class _PrequantisedAttempts(Attempts):
    def first(self) -> Attempt:
        return _PrequantisedAttempt(self._inputs.graph)


def prequantised_strategy(options: Options, model: Model) -> Strategy | None:
    """A model in FP8 or INT4 is not INT8, and is built as it is."""
    if not (model.is_quantised and _forms_of(model).is_int8):
        return None
    return PrequantisedStrategy(options, _forms_of(model).weights_only)


def _forms_of(model: Model) -> QdqForms:
    from orchestrator.quantisation.qdq_forms import QdqForms

    return model.files.once("Q/DQ forms", lambda: QdqForms.of(model.reference()))
