"""An engine that is about to be exported, and what its manifest implies."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import Blocked, InputError
from orchestrator.export.folder import Content, FileCopy
from orchestrator.files import sha256_of
from orchestrator.heads import head_for
from orchestrator.heads.base import DeclaredOutputs, Head, Shapes
from orchestrator.options import KeypointShape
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
        """The layout's head, with this model's number of keypoints or mask prototypes."""
        head, keypoints = head_for(self.manifest.model.layout), self.manifest.model.keypoints
        declared = DeclaredOutputs(
            self.shapes, head.includes_nms, keypoints=keypoints and KeypointShape(*keypoints)
        )
        return head.configured(declared)

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor for tensor in self.manifest.engine.tensors if tensor.direction == "input"]

    @property
    def outputs(self) -> list[Tensor]:
        return [tensor for tensor in self.manifest.engine.tensors if tensor.direction == "output"]

    @property
    def constants(self) -> dict[str, list[float]]:
        """What to feed each input beside the image."""
        values = self.manifest.model.constants
        return {tensor.name: values[tensor.name] for tensor in self.inputs if tensor.name in values}

    def item_shape(self, tensor: Tensor) -> tuple[int, ...]:
        """The shape without the batch."""
        return tensor.shape if self.manifest.engine.implicit_batch else tensor.shape[1:]

    def fixed_shape(self, tensor: Tensor) -> tuple[int, ...]:
        """An input's `item_shape`. Earlier versions left -1 on the axes that the profile fixes."""
        shape = self.item_shape(tensor)
        profile = self.manifest.model.settings.get("shape", {}).get(tensor.name)
        if -1 not in shape or not profile:
            return shape
        ends = zip(profile[0][1:], profile[-1][1:], strict=True)
        return tuple(low if low == high else -1 for low, high in ends)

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

    @property
    def results(self) -> list[Tensor]:
        """The outputs that the model's head reads, in its order."""
        outputs = {tensor.name: tensor for tensor in self.outputs}
        return [outputs[name] for name in self.head.select(self.shapes)]

    @property
    def shapes(self) -> Shapes:
        return {tensor.name: self.item_shape(tensor) for tensor in self.outputs}

    def class_labels(self) -> list[str]:
        """The classes' names, else their numbers. Empty if not even their count is known."""
        model = self.manifest.model
        names: Sequence[str] = self.names or model.class_names
        shapes = {} if self.manifest.end_to_end else self.shapes  # Those are not the head's.
        count = model.classes or self.head.class_count(shapes) or len(names)
        names = self.head.with_background(names, count)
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

    def require_plain_tensorrt(self) -> None:
        if self.manifest.build.generation == "rtx":
            raise Blocked(
                f"{self.name} is a TensorRT-RTX engine, which Triton and DeepStream cannot load.",
                "Build it with --target for the machine that will serve it.",
            )


def only_engine(engines: Sequence[ExportedEngine], user_takes: str) -> ExportedEngine:
    if engines[1:]:
        raise InputError(
            f"{len(engines)} engines are named {engines[0].name}, but {user_takes} one.",
            "Export each with an --out of its own.",
        )
    return engines[0]
