"""The interface of a model format. Nothing here reads weights until a graph is asked for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.data.files import read_names
from orchestrator.data.inputs import InputFiles
from orchestrator.errors import Blocked, InputError
from orchestrator.heads import RAW
from orchestrator.heads.base import Head
from orchestrator.options import (
    Constant,
    Decode,
    Generation,
    ModelOptions,
    Options,
    Preprocessing,
    Preset,
    RouteName,
    ShapeRange,
)

if TYPE_CHECKING:
    from orchestrator.data.batches import Batcher
    from orchestrator.graph.graph import Graph
    from orchestrator.job_format import CaffeSource, UffSource, UffSpec


class OtherTask(InputError):
    """The preset `yolov8`, for a file of another task. It once was the only preset for those."""

    preset: Preset
    """The one that the file implies."""


@dataclass(frozen=True)
class Format:
    """What a format's package declares about itself.

    Its `model` module has `load(path, options, name)` and `find(name, folders, options)`, and is
    imported only when one of them is needed.
    """

    name: str
    default_generation: Generation
    options: Collection[str]
    """The options that it takes, among those that only some formats take."""
    suffix: str | None = None
    weights_suffix: str | None = None

    def load(self, path: Path, options: ModelOptions, name: str | None) -> Model:
        return cast(Model, self._module().load(path, options, name))

    def find(self, name: str, folders: Sequence[Path], options: ModelOptions) -> list[Model]:
        """The models that a conventional name, such as `mtcnn`, stands for in this format."""
        return list(self._module().find(name, folders, options))

    def _module(self) -> Any:
        return import_module(f"orchestrator.formats.{self.name}.model")


@dataclass(frozen=True)
class Route:
    """Which parser, decode and plugins a model is built with on one TensorRT version."""

    name: RouteName
    tensorrt: TensorRTCapabilities
    decode: Decode | None = None
    plugins: tuple[str, ...] = ()
    """Folders of `plugins/` that the target must compile."""
    plugin_libraries: tuple[Path, ...] = ()
    """The user's own, which may supply operators that the parser lacks."""
    for_dla: bool = False
    end_to_end: bool = False
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class NativeSource:
    """A model as TensorRT's own Caffe or UFF parser takes it."""

    source: CaffeSource | UffSource
    files: dict[str, Path]
    """The job's inputs, by the name that `source` gives them under `in/`."""
    outputs: dict[str, str]
    """For each output of the engine, the output of the reference graph that it must match."""
    uff_job: UffSpec | None = None
    """The job that turns `files` into the `model.uff` that `source` names."""


@dataclass(frozen=True)
class EngineFileName:
    """The name that existing programs load. A variant, such as `int8`, goes after the stem."""

    stem: str
    ending: str = ".engine"
    precision: str | None = None
    """The one that was asked for, if the options no longer say it."""

    def file_name(self, variant: str = "") -> str:
        return f"{self.stem}-{variant}{self.ending}" if variant else self.stem + self.ending


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    """One network that becomes one engine."""

    format: ClassVar[str]
    reference_opset: ClassVar[int] = 13

    name: str
    files: InputFiles
    """Every file that decides the engine, by role. `load` adds each one before it reads it."""
    engine: EngineFileName
    settings: dict[str, Any] = field(default_factory=dict)
    """What else decides the network, such as size and batch, as JSON with defaults filled in."""
    preprocessing: Preprocessing | None = None
    head: Head = RAW
    profile: dict[str, ShapeRange] = field(default_factory=dict)
    """The range of each input that the graph leaves dynamic."""
    constants: dict[str, Constant] = field(default_factory=dict)
    """What the inputs beside the images are fed."""
    names: tuple[str, ...] = ()
    """The class names that its files hold."""
    notes: tuple[str, ...] = ()
    """What was read from its files or assumed, for the user to see."""

    @property
    def layout(self) -> str | None:
        """The head's name, as manifests record it."""
        return self.head.layout

    @property
    def is_quantised(self) -> bool:
        """Whether it came with Q/DQ nodes, which carry its INT8 scales."""
        return False

    @abstractmethod
    def route(self, tensorrt: TensorRTCapabilities, options: Options) -> Route:
        """Choose the route for that TensorRT without converting the model, or raise `Blocked`."""

    @abstractmethod
    def graph(self, route: Route) -> Graph:
        """The FP32 graph for an ONNX route. Raises `InputError` or `Blocked`."""

    @abstractmethod
    def reference(self) -> Graph:
        """The FP32 graph whose outputs, in onnxruntime, an engine must match."""

    def native_source(self, route: Route, scratch: Path) -> NativeSource:
        """The parser's input for a native route; it may write files into `scratch`."""
        raise Blocked(f"{self.name} has no native route.", "Use --route onnx.")

    def reading_from(self, copies: InputFiles) -> Model:
        """The same model, which takes whatever it has not yet read from copies of its files."""
        return replace(self, files=copies)

    def describe(self) -> dict[str, Any]:
        """Facts of this format for `check` to show, as JSON."""
        return {}

    def batcher(self, graph: Graph) -> Batcher:
        """Make the `Batcher` that feeds image files to `graph`, one of this model's graphs."""
        from orchestrator.data.batches import Batcher
        from orchestrator.data.constants import constant_tensors

        shapes = {
            spec.name: self.profile[spec.name].opt
            if spec.name in self.profile
            else tuple(side or 0 for side in spec.shape)
            for spec in graph.inputs
        }
        spec, *others = (spec for spec in graph.inputs if spec.name not in self.constants)
        sides = shapes[spec.name]
        if others or len(sides) != 4 or not all(sides) or not self.preprocessing:
            raise Blocked(
                f"{self.name} does not take one batch of pictures with a known preprocessing.",
                "Give --calib a TensorRT cache, and leave out --samples.",
            )
        size = self.preprocessing.size_of(sides)
        constants = constant_tensors(self.constants, graph.inputs, shapes, size)
        return Batcher(spec.name, sides, spec.dtype, self.preprocessing, constants)

    def constant_values(self) -> dict[str, list[float]]:
        """`constants` as numbers, at the usual size."""
        if not self.constants:
            return {}
        from orchestrator.data.constants import resolved

        usual = {name: shapes[1] for name, shapes in self.settings["shape"].items()}
        image = next((s for name, s in usual.items() if name not in self.constants), ())
        size = (self.preprocessing or Preprocessing()).size_of((1, 1, 1, *image))
        return {name: resolved(values, size) for name, values in self.constants.items()}

    def class_names(self, options: ModelOptions) -> tuple[str, ...]:
        """The lines of the `--names` file, or else the model's own."""
        return read_names(options.names) if options.names else self.names

    def refuse_native_route(self, options: Options) -> None:
        if options.route == "native":
            raise Blocked(
                f"TensorRT has no parser of its own for {self.name}, so there is no native route.",
                "Use --route onnx.",
            )


def locate(name: str, folders: Sequence[Path], file_names: Sequence[str]) -> Path:
    """Find the first of the files, in a subfolder named after the model or in a folder itself."""
    places = [place for folder in folders for place in (folder / name, folder)]
    for path in (place / file_name for place in places for file_name in file_names):
        if path.is_file():
            return path
    raise InputError(
        f"{name} needs {' or '.join(file_names)}, which is not in {', '.join(map(str, places))}.",
        "Name its folder with --models-dir.",
    )
