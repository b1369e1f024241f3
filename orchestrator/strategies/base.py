"""The interface of a strategy, and the plain one: a single build of the graph as it is."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from orchestrator.arrays import Tensors
from orchestrator.data.files import DataSource, list_images, spread_samples
from orchestrator.errors import BuildFailed
from orchestrator.events import BuildLog, Reporter
from orchestrator.files import Digest, sha256_of
from orchestrator.formats.base import Model, Route
from orchestrator.options import OPTIONS, Options, Precision
from orchestrator.values import Check

if TYPE_CHECKING:
    from orchestrator.graph.graph import Graph
    from orchestrator.job_format import BuilderResult, BuildSpec


class SharedWork(Protocol):
    """Exchanges a folder `KIND/KEY` of the store with the team. Neither method fails."""

    def pull_work(self, folder: Path, reporter: Reporter) -> None: ...

    def push_work(self, folder: Path, reporter: Reporter) -> None: ...


@dataclass(frozen=True)
class BuildInputs:
    """What a strategy has to work with."""

    model: Model
    route: Route
    graph: Graph | None
    """The FP32 graph; `None` on a native route."""
    scratch: Path
    store: Path
    """The store's folder, in which a strategy may keep work for later builds."""
    digest: Digest = sha256_of
    log: BuildLog = field(default_factory=BuildLog)
    with_original_paths: Callable[[str], str] = str
    """Turns the paths of a build's copies, in a message, into those of the user's files."""
    shared: SharedWork | None = None


@dataclass(frozen=True)
class Accepted:
    """The end of a strategy, with what it adds to the manifest."""

    checks: dict[str, Check] = field(default_factory=dict)
    calibration: dict[str, Any] | None = None


@dataclass(frozen=True)
class Attempt:
    """One build job, as far as the strategy decides it."""

    graph: Graph | None
    inputs: dict[str, Path] = field(default_factory=dict)
    """More files for the job, by their path under `in/`."""
    id: str = ""
    """Tells its job from those of other attempts at the same engine."""

    def spec(self, plain: BuildSpec) -> BuildSpec:
        """The job's spec, given that of a plain build of `graph`."""
        return plain


@dataclass(frozen=True)
class EarlierBuild:
    """A build of the same network for the same device, under another key."""

    checks: dict[str, Check]
    data: set[str]
    """The data that its key had, such as `samples`."""
    changed: set[str]
    """The options and data that differ now."""
    has_gpu: bool


@dataclass(frozen=True)
class Carryover:
    """An earlier build's checks, as they stand for a new request."""

    checks: dict[str, Check]
    needs_run: bool = False
    """Whether the engine must be run and judged again."""


class NotReusable(BuildFailed):
    """An existing engine cannot serve after all, so one is built."""


class Attempts:
    """The attempts at one engine."""

    def __init__(self, inputs: BuildInputs) -> None:
        self._inputs = inputs

    def first(self) -> Attempt:
        return Attempt(self._inputs.graph)

    def feeds(self) -> list[Path]:
        """Inputs to run each engine on, besides the verifier's."""
        return []

    def review(
        self, out: Path, result: BuilderResult, outputs: Iterable[Tensors] | None
    ) -> Attempt | Accepted:
        """Accept the last attempt's engine, give another attempt, or raise `BuildFailed`.

        `out` is the job's collected folder. `outputs` are for `feeds`, or `None` with no GPU.
        """
        return Accepted()

    def recover(self, failure: BuildFailed, log: str) -> Attempt:
        """Give another attempt after a job that failed, or raise. `log` is the end of the job's."""
        raise failure

    def require_same_engine(self, calibration: dict[str, Any] | None) -> None:
        """Raise `NotReusable` if these inputs would not give an engine with that calibration."""

    def judge_again(self, checks: dict[str, Check], outputs: Iterable[Tensors]) -> dict[str, Check]:
        """The gates of a reused engine, from its outputs for `feeds`. Raises `NotReusable`."""
        return {}


@dataclass(frozen=True)
class Strategy:
    """A cached build calls all but `start` and `carry_over`, so those must import nothing heavy."""

    options: Options
    gates: ClassVar[tuple[str, ...]] = ()
    """The checks that it adds, which only a build can run."""
    why_unused: ClassVar[str] = "without --precision int8"
    """Ends the warning that one of `unused_options` does nothing."""

    @property
    def precision(self) -> Precision:
        """What the engine is labelled and judged as."""
        return self.options.precision

    @property
    def tolerance(self) -> float | None:
        """The accuracy check's limit, where it is not the precision's own."""
        return self.options.tolerance

    @property
    def unused_options(self) -> set[str]:
        """The options that do nothing under this strategy, and so stay out of the key."""
        return {name for name, option in OPTIONS.items() if option.int8_only}

    @property
    def samples(self) -> Path | None:
        """The images that the verifier runs the engine on."""
        return self.options.samples

    def tuning_images(self, model: Model) -> list[Path]:
        """The images that may decide what is built, as by choosing a DLA's activations."""
        return list_images(self.samples) if self.samples else []

    def require_inputs(self, model: Model, route: Route) -> None:
        """Raise if it lacks something that it needs."""

    def warnings(self, model: Model) -> list[str]:
        """What the plan should tell the user."""
        return []

    def data_sources(self) -> dict[str, DataSource]:
        """The user's data that it reads, by the option that could name each."""
        return {"samples": DataSource(self.samples, used=spread_samples)} if self.samples else {}

    def carry_over(self, earlier: EarlierBuild, digest: Digest) -> Carryover | None:
        """What reusing that build's engine takes, or `None` if a new one could differ."""
        is_judged_anew = bool(earlier.changed & {"samples", "tolerance"})
        return Carryover(earlier.checks, earlier.has_gpu and is_judged_anew)

    def rewrites_graph(self, route: Route) -> bool:
        """For `convert`: whether the graph to write is that of the first attempt."""
        return False

    def start(self, inputs: BuildInputs) -> Attempts:
        return Attempts(inputs)
