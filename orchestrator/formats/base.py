"""What every model format offers. Nothing here reads weights until a graph is asked for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.errors import Blocked, InputError
from orchestrator.options import (
    Decode,
    Generation,
    Layout,
    Options,
    Preprocessing,
    RouteName,
    ShapeRange,
)

if TYPE_CHECKING:
    from orchestrator.graph.graph import Graph


@dataclass(frozen=True)
class Route:
    """How a model reaches one TensorRT."""

    name: RouteName
    tensorrt: TensorRTCapabilities
    decode: Decode | None = None
    plugins: tuple[str, ...] = ()
    """Folders of `plugins/` that the target must compile."""
    for_dla: bool = False
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class NativeSource:
    """A model as TensorRT's own Caffe or UFF parser takes it."""

    source: dict[str, Any]
    """The `source` of the build's job.json."""
    files: dict[str, Path]
    """The job's inputs, by the name that `source` gives them under `in/`."""
    outputs: dict[str, str]
    """For each output of the engine, the output of the reference graph that it must match."""
    uff_job: dict[str, Any] | None = None
    """A job.json that turns `files` into the `model.uff` that `source` names."""


@dataclass(frozen=True)
class EngineFileName:
    """The file name that existing programs load, in the parts that a variant goes between."""

    stem: str
    ending: str = ".engine"

    def file_name(self, variant: str = "") -> str:
        return f"{self.stem}-{variant}{self.ending}" if variant else self.stem + self.ending


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    """One network that becomes one engine."""

    format: ClassVar[str]
    default_generation: ClassVar[Generation]

    name: str
    files: dict[str, Path]
    """Every file that decides the engine, by role."""
    engine: EngineFileName
    settings: dict[str, Any] = field(default_factory=dict)
    """What else decides the network, such as size and batch, as JSON with defaults filled in."""
    preprocessing: Preprocessing | None = None
    layout: Layout | None = None
    profile: dict[str, ShapeRange] = field(default_factory=dict)
    """The range of each input that the graph leaves dynamic."""

    @abstractmethod
    def route(self, tensorrt: TensorRTCapabilities, options: Options) -> Route:
        """Choose the way to that TensorRT, cheaply, or raise `Blocked`."""

    @abstractmethod
    def graph(self, route: Route) -> Graph:
        """The FP32 graph for an ONNX route. Raises `InputError` or `Blocked`."""

    @abstractmethod
    def reference(self) -> Graph:
        """The FP32 graph whose outputs, in onnxruntime, an engine must match."""

    def native_source(self, route: Route, scratch: Path) -> NativeSource:
        """The parser's input for a native route; it may write files into `scratch`."""
        raise Blocked(f"{self.name} has no native route.", "Use --route onnx.")

    def describe(self) -> dict[str, Any]:
        """Facts of this format for `check` to show, as JSON."""
        return {}

    def refuse_native_route(self, options: Options) -> None:
        if options.route == "native":
            raise Blocked(
                f"TensorRT has no parser of its own for {self.name}, so there is no native route.",
                "Use --route onnx.",
            )


def locate(name: str, folders: Sequence[Path], file_names: Sequence[str]) -> Path:
    """The first of the files, in a subfolder named after the model or in a folder itself."""
    places = [place for folder in folders for place in (folder / name, folder)]
    for path in (place / file_name for place in places for file_name in file_names):
        if path.is_file():
            return path
    raise InputError(
        f"{name} needs {' or '.join(file_names)}, which is not in {', '.join(map(str, places))}.",
        "Name its folder with --models-dir.",
    )
