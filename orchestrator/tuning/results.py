"""What `compare` and `profile` return. A figure that was not measured is `None`."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from orchestrator.building.results import Status
from orchestrator.errors import OrchestrateError, Unreachable
from orchestrator.store.manifest import Manifest
from orchestrator.tuning.power import PowerState
from orchestrator.tuning.variants import Variant


@dataclass(frozen=True)
class Score:
    measure: str
    value: float
    """In points out of 100."""
    figures: dict[str, float]
    """Other measures."""
    against: Literal["labels", "fp32"]
    reference_size: str | None
    """The input size of the FP32 graph, where that is the reference."""
    pictures: int
    held_out: bool
    """Whether the pictures are INT8's validation set."""

    @property
    def summary(self) -> str:
        reference = f"the FP32 graph at {self.reference_size}"
        return (
            f"Accuracy is that of each engine's own outputs, on {self.pictures} "
            f"{'held-out ' * self.held_out}picture{'s' * (self.pictures != 1)}, "
            f"against {'their labels' if self.against == 'labels' else reference}."
        )


@dataclass(frozen=True)
class VariantResult:
    variant: Variant
    status: Status
    error: OrchestrateError | None = None
    manifest: Manifest | None = None
    latency_ms: float | None = None
    """The median."""
    p95_ms: float | None = None
    images_per_second: float | None = None
    device_memory_mib: float | None = None
    accuracy: Score | None = None
    notes: tuple[str, ...] = ()
    """Why a figure is missing, and what else the name does not tell."""

    def to_json(self) -> dict[str, Any]:
        variant, manifest = self.variant, self.manifest
        return {
            "name": variant.name,
            "precision": variant.precision,
            "size": variant.size and str(variant.size),
            "dla": variant.dla,
            "status": self.status,
            "reason": self.error and self.error.cause,
            "remedy": self.error and self.error.remedy,
            "key": manifest and manifest.key,
            "engine_bytes": manifest and manifest.engine.size,
            "latency_ms": self.latency_ms,
            "p95_ms": self.p95_ms,
            "images_per_second": self.images_per_second,
            "device_memory_mib": self.device_memory_mib,
            "accuracy": self.accuracy and asdict(self.accuracy),
            "notes": list(self.notes),
        }


@dataclass(frozen=True)
class CompareResult:
    model: str
    target: str
    gpu: str | None
    power: PowerState | None
    """`None` for anything but a Jetson."""
    variants: tuple[VariantResult, ...]
    notes: tuple[str, ...] = ()
    """Those that concern every variant."""

    @property
    def score(self) -> Score | None:
        """Any variant's, since all share a measure and a reference."""
        return next((each.accuracy for each in self.variants if each.accuracy), None)

    @property
    def exit_code(self) -> int:
        """A stopped variant is part of the answer, unless all are, or the target was lost."""
        errors = [each.error for each in self.variants if each.error]
        if len(errors) < len(self.variants):
            errors = [error for error in errors if isinstance(error, Unreachable)]
        return min((error.exit_code for error in errors), default=0)

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "target": self.target,
            "gpu": self.gpu,
            "power": self.power and asdict(self.power),
            "variants": [each.to_json() for each in self.variants],
            "notes": list(self.notes),
        }


@dataclass(frozen=True)
class ProfiledLayer:
    """One layer of an engine, which may be several of the model's."""

    name: str
    """For people to read."""
    model_layers: tuple[str, ...]
    """Those that it computes, or that it reformats for. Some subgraphs give only their ends."""
    tensorrt_name: str
    is_reformat: bool
    precision: str | None
    """A reformat that changes the type has both, as in `fp32>fp16`."""
    device: Literal["GPU", "DLA"] | None
    ms: float


@dataclass(frozen=True)
class ProfileResult:
    model: str
    key: str
    target: str
    gpu: str | None
    power: PowerState | None
    latency_ms: float | None
    """The median of whole runs, without the profiler."""
    layers: tuple[ProfiledLayer, ...]
    """In order of execution."""
    notes: tuple[str, ...] = ()

    @property
    def total_ms(self) -> float:
        return sum(layer.ms for layer in self.layers)

    @property
    def reformat_ms(self) -> float:
        return sum(layer.ms for layer in self.layers if layer.is_reformat)

    def share_of(self, ms: float) -> float:
        """As a fraction of the time in all layers."""
        return ms / total if (total := self.total_ms) else 0

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {
            "layers": [asdict(x) | {"share": round(self.share_of(x.ms), 5)} for x in self.layers],
            "total_ms": round(self.total_ms, 5),
            "reformat_ms": round(self.reformat_ms, 5),
            "reformat_share": round(self.share_of(self.reformat_ms), 5),
        }
