"""The record that is kept beside every engine. docs/manifest.schema.json is generated from it."""

import json
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from pydantic import AwareDatetime, Field, ValidationError

from orchestrator.dla.approximation import Approximation
from orchestrator.errors import InputError
from orchestrator.platforms.facts import Facts, Fingerprint
from orchestrator.text import read_text
from orchestrator.values import Check, Record, Seconds, Tensor

SCHEMA_VERSION = 1
MAX_CLASSES = 1 << 24
PLUGIN_NAME = r"lib[A-Za-z0-9_]+\.so"
"""Such names also go into Makefiles and command lines."""

Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
FileName = Annotated[str, Field(pattern=r"^[^/\x00]*[^/\x00.][^/\x00]*$")]
Bytes = Annotated[int, Field(ge=0, lt=1 << 50)]


class SourceFile(Record):
    path: str
    sha256: Sha256
    size: Bytes


class DeliveredFile(Record):
    """A file that lies beside the manifest."""

    file: FileName
    sha256: Sha256
    size: Bytes


class PluginFile(DeliveredFile):
    file: str = Field(pattern=f"^{PLUGIN_NAME}$")


class EngineFile(DeliveredFile):
    tensors: tuple[Tensor, ...] = Field(description="In binding order.")
    implicit_batch: int | None = Field(None, description="The largest batch, if shapes omit it.")
    compute_capabilities: tuple[str, ...] = Field((), description="For a portable RTX engine.")


class ModelRecord(Record):
    name: str
    format: str
    source: str = Field(description="The path or conventional name that it was found by.")
    folders: tuple[str, ...] = Field(description="Where a conventional name was looked up.")
    files: dict[str, SourceFile]
    onnx_network: Sha256 | None = Field(
        None, description="A hash of the ONNX file without its metadata, doc strings and producer."
    )
    settings: dict[str, Any]
    preprocessing: dict[str, Any] | None = None
    layout: str | None = None
    classes: int | None = Field(None, ge=0, le=MAX_CLASSES)
    class_names: tuple[str, ...] = ()
    keypoints: tuple[int, int] | None = Field(None, description="Points, and values for each.")
    constants: dict[str, list[float]] = Field(
        {}, description="What to feed each input beside the images, for one image."
    )


class Command(Record):
    argv: tuple[str, ...]
    folder: str


class TargetRecord(Record):
    name: str
    host: str
    facts: Facts


class ImageRecord(Record):
    reference: str
    digest: str | None = None
    base_digest: str | None = None


class BuildRecord(Record):
    runner: str
    generation: str
    tensorrt: str = Field(
        description="The builder's version; the fingerprint has the application's."
    )
    route: str
    decode: str | None = None
    precision: str
    fp32_layers: dict[str, tuple[str, ...]] = Field(
        {}, description="The layers pinned in FP32, by reason. A box decode is not listed."
    )
    dla_core: int | None = None
    approximation: Approximation | None = Field(
        None, description="The activations that were replaced by close fits, for the DLA."
    )
    workspace_mib: int
    image: ImageRecord | None = None
    recipe: dict[str, str] = Field(description="How it was made. This is not part of the key.")


class EndToEndRecord(Record):
    """The preprocessing and NMS inside the engine. `model` describes the network between them."""

    frame: tuple[int, int] | None = Field(description="Width and height, if the engine resizes.")
    preprocessing: dict[str, Any] = Field(description="What is left to do before the engine.")
    network_box: tuple[float, float, float, float] = Field(
        description="Left, top, right and bottom of the network's input, in fractions of the "
        "engine's. A segmenter's prototypes cover it."
    )
    score_threshold: float
    iou_threshold: float | None = Field(description="None if the model's boxes are final.")
    max_detections: int
    nms: str | None


class ReuseRecord(Record):
    """The engine was built for another key. `target`, `build` and `timings` describe that."""

    key: Sha256 = Field(description="The key that it was taken from.")
    built: AwareDatetime
    checks_repeated: tuple[str, ...] = Field((), description="The others were carried over.")
    checked_on: str | None = Field(None, description="The target that repeated them.")


class Manifest(Record):
    """What an engine was made from, where and how, and what is known about it."""

    schema_version: int = SCHEMA_VERSION
    key: Sha256 = Field(description="The SHA-256 of `identity`.")
    identity: dict[str, Any] = Field(description="All that makes a new entry necessary.")
    created: AwareDatetime
    model: ModelRecord
    options: dict[str, Any]
    command: Command
    target: TargetRecord
    fingerprint: Fingerprint
    build: BuildRecord
    engine: EngineFile
    end_to_end: EndToEndRecord | None = None
    plugins: tuple[PluginFile, ...] = ()
    calibration: dict[str, Any] | None = None
    checks: dict[str, Check]
    warnings: tuple[str, ...] = ()
    timings: dict[str, Seconds] = Field({}, description="In seconds.")
    reused: ReuseRecord | None = None

    @property
    def built(self) -> datetime:
        """When the engine was built, which is before `created` if it was reused."""
        return self.reused.built if self.reused else self.created

    @property
    def delivered(self) -> tuple[DeliveredFile, ...]:
        return (self.engine, *self.plugins)

    def delivered_paths(self, engine: Path) -> list[Path]:
        """An engine's file, whatever it is named, then the plugins beside it."""
        return [engine, *(engine.with_name(plugin.file) for plugin in self.plugins)]

    def check(self, name: str) -> Check:
        return self.checks.get(name) or Check.not_run("the manifest does not have that check")

    def delivered_as(
        self, file: str, model: str | None = None, plugins: Iterable[PluginFile] | None = None
    ) -> "Manifest":
        """The same build, under the names and with the plugins that it has in another folder."""
        return self.model_copy(
            update={
                "engine": self.engine.model_copy(update={"file": file}),
                "model": self.model.model_copy(update={"name": model or self.model.name}),
                "plugins": self.plugins if plugins is None else tuple(plugins),
            }
        )

    def to_json(self) -> str:
        return json.dumps(self.model_dump(mode="json"), indent=2) + "\n"


def manifest_path(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")


def read_manifest(path: str | Path) -> Manifest:
    return parse_manifest(read_text(Path(path)), str(path))


def parse_manifest(text: str, origin: str) -> Manifest:
    try:
        values = json.loads(text)
        if isinstance(values, dict) and values.get("schema_version", 0) > SCHEMA_VERSION:
            raise InputError(f"{origin} comes from a later release.", "Upgrade orchestrate.")
        return Manifest.model_validate(values)
    except (ValidationError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{origin} is not a whole manifest.", "Build the engine again.") from error
