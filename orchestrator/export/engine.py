"""An engine that is about to be exported, and what its manifest implies."""

from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import Blocked, InputError
from orchestrator.export.folder import Content, FileCopy
from orchestrator.files import sha256_of
from orchestrator.heads import head_for
from orchestrator.heads.base import Head, Shapes
from orchestrator.store.manifest import Manifest
from orchestrator.values import Tensor

LABELS_FILE = "labels.txt"
_REBUILD = "Build the engine again."


@dataclass(frozen=True)
class ExportedEngine:
    manifest: Manifest
    path: Path
    names: tuple[str, ...] = ()
    """Class names that replace the manifest's."""

    @property
    def name(self) -> str:
        """The engine's name, which tells variants apart: `yolov4-int8-416`."""
        return Path(self.manifest.engine.file).stem.strip(". ") or "model"

    @property
    def head(self) -> Head:
        return head_for(self.manifest.model.layout)

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor for tensor in self.manifest.engine.tensors if tensor.direction == "input"]

    @property
    def outputs(self) -> list[Tensor]:
        return [tensor for tensor in self.manifest.engine.tensors if tensor.direction == "output"]

    def item_shape(self, tensor: Tensor) -> tuple[int, ...]:
        """The shape without the batch."""
        return tensor.shape if self.manifest.engine.implicit_batch else tensor.shape[1:]

    def batch_range(self, tensor: Tensor) -> tuple[int, int]:
        """The smallest and largest batch that an input takes."""
        if largest := self.manifest.engine.implicit_batch:
            return 1, largest
        if tensor.shape[0] != -1:
            return tensor.shape[0], tensor.shape[0]
        settings = self.manifest.model.settings
        if profile := settings.get("shape", {}).get(tensor.name):
            return profile[0][0], profile[-1][0]
        return 1, settings.get("batch", 1)

    def result(self) -> Tensor | None:
        """The first output that fits the model's head. TensorRT may have reordered them."""
        names = self.head.select(self.shapes)
        return next((tensor for tensor in self.outputs if tensor.name in names[:1]), None)

    @property
    def shapes(self) -> Shapes:
        """Of the outputs whose shape is fixed."""
        shapes = {tensor.name: self.item_shape(tensor) for tensor in self.outputs}
        return {name: shape for name, shape in shapes.items() if -1 not in shape}

    def class_labels(self) -> list[str]:
        """The classes' names, else their numbers. Empty if not even their count is known."""
        model = self.manifest.model
        names = list(self.names or model.class_names)
        count = model.classes or self.head.class_count(self.shapes) or len(names)
        if self.head.has_background_class and names and len(names) == count - 1:
            names.insert(0, "background")
        if names and len(names) != count:
            raise InputError(
                f"{self.name} has {count} classes, but there are {len(names)} names for them.",
                "Give --names a file with one line for each class.",
            )
        # nvinfer skips an empty line, which would shift every later label.
        return [" ".join(name.split()) or str(i) for i, name in enumerate(names or [""] * count)]

    def files(self, engine_name: str) -> dict[str, Content]:
        """The engine under a new name, its plugins, and a manifest that goes by that name."""
        manifest = self.manifest.delivered_as(engine_name)
        return {**self._binaries(engine_name), f"{engine_name}.json": manifest.to_json()}

    def _binaries(self, engine_name: str) -> dict[str, FileCopy]:
        plugins = self.manifest.plugins
        files = {p.file: FileCopy(self.path.with_name(p.file), p.sha256) for p in plugins}
        return files | {engine_name: FileCopy(self.path, self.manifest.engine.sha256)}

    def require_exportable(self) -> None:
        for file in self._binaries(self.path.name).values():
            if not file.path.is_file():
                raise InputError(f"{file.path} is missing.", _REBUILD)
            if sha256_of(file.path) != file.sha256:
                raise InputError(f"{file.path} does not match its manifest's hash.", _REBUILD)
        if self.manifest.build.generation == "rtx":
            raise Blocked(
                f"{self.name} is a TensorRT-RTX engine, which Triton and DeepStream cannot load.",
                "Build it with --target for the machine that will serve it.",
            )
