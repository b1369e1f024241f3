"""The result of the INT8 accuracy gate, and what a user should know before trusting it.

The summary of a cached build reads this, so it imports nothing heavy.
"""

import math
from contextlib import suppress
from typing import Literal

from pydantic import ValidationError

from orchestrator.heads.metrics import Accuracy
from orchestrator.values import Check, Record

STRICTER_MEASURE = "mAP@0.5:0.95"
_LARGEST_ADVISED_BUDGET = 10
MAX_OBJECTS_PER_IMAGE = 10
"""One image's objects tend to be lost together, so a few crowded images are still a small set."""

# Stored manifests have these reasons word for word.
NO_IMAGES = "no pictures were held out to judge on; name some with --samples"
NO_OUTPUTS = "the engine was not run"
NO_OBJECTS = "there is nothing to find in the judging pictures"
_ADVICE = {
    NO_IMAGES: "There is no validation set. Give --samples a folder of typical pictures.",
    NO_OUTPUTS: "The engine could not be run. Build it on a target that has a GPU.",
    NO_OBJECTS: "The validation set has nothing to measure. Give --samples pictures in which the "
    "model finds something, and check its preprocessing and any labels.",
}


class GateResult(Record):
    status: Literal["passed", "failed", "not_run"]
    reason: str | None = None
    """Why the gate did not run."""
    judged_on: Literal["engine", "onnxruntime"] | None = None
    """`onnxruntime` ran the Q/DQ graph in place of an engine that could not be run."""
    accuracy: Accuracy | None = None
    max_drop: float

    @property
    def warnings(self) -> list[str]:
        """They follow from the figures, so they hold for any budget and any version's manifest."""
        if not (accuracy := self.accuracy):
            advice = _ADVICE.get(self.reason or "", "")
            return [f"The INT8 gate did not run, so accuracy is unknown. {advice}".strip()]
        losses = [
            f"{name} falls by {figure.drop:.2f} points in INT8, against a budget of "
            f"{self.max_drop:g}. The gate counts only mAP@0.5; if exact positions matter, use "
            "--precision fp16."
            for name, figure in accuracy.figures.items()
            if name.endswith(STRICTER_MEASURE) and figure.drop > self.max_drop
        ]
        return [*losses, *small_set_warnings(accuracy, self.max_drop)]


def small_set_warnings(accuracy: Accuracy, budget: float) -> list[str]:
    """Warn if losing one object, or one image where none are counted, would exceed the budget."""
    images, objects = accuracy.pictures, accuracy.objects
    count = max(1, min(objects, MAX_OBJECTS_PER_IMAGE * images) if objects else images)
    if count * budget >= 100:
        return []
    step = math.ceil(10_000 / count) / 100  # Rounded up, so that it is enough as a budget.
    size = _counted(images, "picture") + (f" with {_counted(objects, 'object')}" if objects else "")
    remedy = f"Raise --max-drop to {step:g}."
    if budget:
        enough = math.ceil(images * 100 / (count * budget))
        looser = f", or raise --max-drop to {step:g}" if step <= _LARGEST_ADVISED_BUDGET else ""
        remedy = f"Give --samples {enough} or more such pictures{looser}."
    return [
        f"The validation set is too small to resolve a budget of {budget:g}: on {size}, accuracy "
        f"moves in steps of about {step:g} points. {remedy}"
    ]


def gate_warnings(check: Check) -> list[str]:
    """The warnings for a manifest's `int8` check; none if it is not a gate's result."""
    with suppress(ValidationError, ArithmeticError, ValueError):  # It may have come from a device.
        fields = check.figures | check.model_dump(exclude={"figures"})
        return GateResult.model_validate(fields).warnings
    return []


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
