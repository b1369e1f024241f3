"""What the host and a builder exchange: job.json and result.json. See docs/job-format.md."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, TypedDict

from pydantic import AfterValidator, Field, NonNegativeInt, ValidationError

from orchestrator.errors import InputError
from orchestrator.options import OPTIONS, Generation, Options
from orchestrator.text import read_text
from orchestrator.values import Record, Seconds, Tensor, Text

MAX_RESULT_BYTES = 64 << 20
# What reaches a manifest is bounded, since one that is too large to read back is never cached.
MAX_WARNINGS = 200
MAX_TENSORS = 4096
MAX_STAGES = 100

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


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
    """Either a cache, or pixels with their mean and scale and any other inputs' values."""

    cache: str
    pixels: str
    mean: list[Any]
    scale: list[Any]
    constants: str


class _DlaCore(TypedDict):
    core: int
    strict: bool


class Dla(_DlaCore, total=False):
    whole_sram: bool
    """For a build on Orin that should give one subgraph. It is left out when false."""


@dataclass(frozen=True, kw_only=True)
class EngineSpec(JobSpec):
    """The keys that the `build` and `run` tasks share."""

    generation: Generation
    tensorrt: str
    dla: Dla | None
    feeds: Sequence[str]
    libraries: Sequence[str] = ()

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
    fingerprint: str | None = None
    """The id under which the builder keeps timing caches of its own."""
    plugins: Sequence[str]
    fp32_tensors: Sequence[str]
    fp16_tensors: Sequence[str] = ()
    int8_tensors: Sequence[str] = ()
    calibration: CalibrationInput | None = None
    has_qdq: bool = False

    def to_json(self) -> dict[str, Any]:
        keys = super().to_json()
        del keys["options"]
        sent = {name for name, option in OPTIONS.items() if option.to_builder}
        return keys | self.options.model_dump(mode="json", include=sent)


@dataclass(frozen=True, kw_only=True)
class RunSpec(EngineSpec):
    task: str = "run"
    engine: str
    time_layers: bool = False


@dataclass(frozen=True, kw_only=True)
class UffSpec(JobSpec):
    task: str = "uff"
    graph: str
    input: dict[str, Any]
    box_heads: list[str]
    class_heads: list[str]
    plugin_fields: dict[str, dict[str, Any]]


class BuilderError(Record):
    stage: str
    message: str


class Latency(Record):
    median: Amount
    p95: Amount
    runs: NonNegativeInt


class BuilderResult(Record):
    """A faulty device may have written anything, so every field is checked."""

    error: BuilderError | None = None
    tensorrt: Text | None = None
    tensors: tuple[Tensor, ...] = Field((), max_length=MAX_TENSORS)
    implicit_batch: int | None = None
    loaded: bool = False
    compute_capabilities: tuple[Text, ...] | None = None
    latency_ms: Latency | None = None
    images_per_second: Amount | None = None
    device_memory_mib: Amount | None = None
    cuda_graph: bool | None = None
    layer_times: tuple[tuple[str, Amount], ...] = ()
    layers: list[Any] | None = None
    dla_log: list[str] | None = None
    dla_core_selected: bool | None = None
    dla_whole_sram: bool = False
    timing_caches: tuple[Text, ...] = ()
    warnings: Annotated[tuple[Text, ...], AfterValidator(lambda found: found[:MAX_WARNINGS])] = ()
    timings: dict[Text, Seconds] = Field({}, max_length=MAX_STAGES)


def read_result(folder: Path) -> BuilderResult | str:
    """The result in a job's `out/`, or what is wrong with it."""
    try:
        return BuilderResult.model_validate_json(
            read_text(folder / "result.json", MAX_RESULT_BYTES)
        )
    except InputError:
        return "result.json is missing, too large or not text"
    except ValidationError as error:
        first = error.errors()[0]
        return f"{'.'.join(map(str, ('result.json', *first['loc'])))}: {first['msg']}"
