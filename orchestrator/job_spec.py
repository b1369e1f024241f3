"""What the host writes as job.json. docs/job-format.md gives the meaning of each key."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypedDict

from orchestrator.options import OPTIONS, Generation, Options


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True, kw_only=True)
class OnnxSource:
    format: str = "onnx"
    file: str
    tail: dict[str, Any] | None
    max_batch: int | None = None


@dataclass(frozen=True, kw_only=True)
class CaffeSource:
    format: str = "caffe"
    prototxt: str
    caffemodel: str
    outputs: list[str]
    max_batch: int


@dataclass(frozen=True, kw_only=True)
class UffSource:
    format: str = "uff"
    file: str
    inputs: dict[str, list[int]]
    outputs: list[str]
    max_batch: int


class CalibrationInput(TypedDict, total=False):
    """Either a cache, or pixels with their mean and scale."""

    cache: str
    pixels: str
    mean: list[Any]
    scale: list[Any]


class Dla(TypedDict):
    core: int
    strict: bool


@dataclass(frozen=True, kw_only=True)
class EngineSpec(JobSpec):
    """The keys that the `build` and `run` tasks share."""

    generation: Generation
    tensorrt: str
    dla: Dla | None
    feeds: Sequence[str]

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"measure_latency": bool(self.feeds)}


@dataclass(frozen=True, kw_only=True)
class BuildSpec(EngineSpec):
    task: str = "build"
    has_gpu: bool
    source: OnnxSource | CaffeSource | UffSource
    options: Options
    """Those that are declared `to_builder` become keys of their own. The rest are not sent."""
    profile: dict[str, dict[str, tuple[int, ...]]]
    workspace_mib: int
    timing_caches: Sequence[str]
    plugins: Sequence[str]
    fp32_tensors: Sequence[str]
    fp16_tensors: Sequence[str] = ()
    int8_tensors: Sequence[str] = ()
    calibration: CalibrationInput | None = None

    def to_json(self) -> dict[str, Any]:
        keys = super().to_json()
        del keys["options"]
        sent = {name for name, option in OPTIONS.items() if option.to_builder}
        return keys | self.options.model_dump(mode="json", include=sent)


@dataclass(frozen=True, kw_only=True)
class RunSpec(EngineSpec):
    task: str = "run"
    engine: str
    libraries: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class UffSpec(JobSpec):
    task: str = "uff"
    graph: str
    input: dict[str, Any]
    box_heads: list[str]
    class_heads: list[str]
    plugin_fields: dict[str, dict[str, Any]]
