"""A job's result.json; see docs/job-format.md. A faulty device may have written anything."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, ValidationError

from orchestrator.errors import InputError
from orchestrator.text import read_text
from orchestrator.values import Record, Text

MAX_RESULT_BYTES = 64 << 20
# What reaches a manifest is bounded, since one that is too large to read back is never cached.
MAX_WARNINGS = 200
MAX_TENSORS = 4096
MAX_STAGES = 100

Seconds = Annotated[float, Field(allow_inf_nan=False)]
Milliseconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Tensor(Record):
    name: str
    direction: Literal["input", "output"]
    dtype: str
    shape: tuple[int, ...] = Field(description="-1 is a dynamic dimension.")


class BuilderError(Record):
    stage: str
    message: str


class Latency(Record):
    median: Milliseconds
    p95: Milliseconds
    runs: NonNegativeInt


class BuilderResult(Record):
    error: BuilderError | None = None
    tensorrt: Text | None = None
    tensors: tuple[Tensor, ...] = Field((), max_length=MAX_TENSORS)
    implicit_batch: int | None = None
    loaded: bool = False
    compute_capabilities: tuple[Text, ...] | None = None
    latency_ms: Latency | None = None
    layers: list[Any] | None = None
    dla_log: list[str] | None = None
    dla_core_selected: bool | None = None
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
