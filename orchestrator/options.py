"""What a user can say about a model and a build, spelt as the flags are."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from orchestrator.values import Setting

Precision = Literal["fp32", "fp16", "int8"]
Generation = Literal["trt5", "trt6", "trt7", "trt8", "trt10", "trt11", "rtx"]
RunnerName = Literal["docker", "native"]
RouteName = Literal["native", "onnx"]
Decode = Literal["graph", "plugin"]
Layout = Literal["darknet", "yolov5", "yolov8", "ssd", "classes"]
Preset = Literal["yolov5", "yolov8", "imagenet"]
TacticSource = Literal["cublas", "cublas_lt", "cudnn", "edge_mask_convolutions", "jit_convolutions"]

PerChannel = float | tuple[float, float, float]

MAX_SIDE = 16384
MAX_BATCH = 4096
MAX_TENSOR_VALUES = 2**31 - 1  # TensorRT's own limit


class Size(NamedTuple):
    width: Annotated[int, Field(ge=1, le=MAX_SIDE)]
    height: Annotated[int, Field(ge=1, le=MAX_SIDE)]

    def __str__(self) -> str:
        return str(self.width) if self.width == self.height else f"{self.width}x{self.height}"


class ShapeRange(NamedTuple):
    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]


def parse_size(value: Any) -> Any:
    if not isinstance(value, str | int):
        return value
    if not (match := re.fullmatch(r"(\d{1,9})(?:[xX](\d{1,9}))?", str(value).strip())):
        raise ValueError("write it as WIDTHxHEIGHT, such as 416x256, or as one number")
    return Size(int(match[1]), int(match[2] or match[1]))


def _parse_range(text: str) -> ShapeRange:
    parts = text.split(":")
    if len(parts) not in (1, 3) or not all(re.fullmatch(r"[1-9]\d*(x[1-9]\d*)*", p) for p in parts):
        raise ValueError("write it as NAME=MIN:OPT:MAX, such as x=1x3x64x64:4x3x64x64:8x3x64x64")
    low, usual, high = (tuple(map(int, part.split("x"))) for part in (parts * 3)[:3])
    if not len(low) == len(usual) == len(high):
        raise ValueError("MIN, OPT and MAX need the same number of dimensions")
    if not all(a <= b <= c for a, b, c in zip(low, usual, high, strict=True)):
        raise ValueError("each dimension needs MIN <= OPT <= MAX")
    return ShapeRange(low, usual, high)


def _parse_shapes(value: Any) -> Any:
    if isinstance(value, str):
        value = [value]
    if isinstance(value, list | tuple):
        if not all("=" in str(item) for item in value):
            raise ValueError("name the input: NAME=MIN:OPT:MAX")
        value = dict(str(item).rsplit("=", 1) for item in value)
    if not isinstance(value, dict):
        return value
    return {name: _parse_range(v) if isinstance(v, str) else v for name, v in value.items()}


def _parse_sources(value: Any) -> Any:
    if isinstance(value, str):
        value = [] if value == "none" else value.split(",")
    if isinstance(value, list | tuple):
        return tuple(sorted({str(name).strip().lower() for name in value}))
    return value


class Preprocessing(Setting):
    """How an image becomes an input tensor: resize, order channels, `(pixel - mean) * scale`."""

    resize: Literal["stretch", "letterbox", "crop"] = Field(
        "stretch", description="Always bilinear."
    )
    color: Literal["rgb", "bgr"] = Field("rgb", description="The order of the channels.")
    mean: PerChannel = Field(0.0, description="Subtracted from 0-255: one number, or three.")
    scale: PerChannel = Field(1.0, description="Multiplies the result: one number, or three.")
    axes: Literal["nchw", "nhwc"] = Field("nchw", description="The input's axes.")
    fill: int = Field(127, ge=0, le=255, description="The grey of a letterbox's borders.")
    crop_fraction: float = Field(0.875, ge=0.1, le=1, description="The centre that `crop` keeps.")


class ModelOptions(Setting):
    """What decides the network, whatever it is built for."""

    weights: Path | None = None
    size: Annotated[Size, BeforeValidator(parse_size)] | None = None
    batch: int | None = Field(None, ge=1, le=MAX_BATCH)
    shape: Annotated[dict[str, ShapeRange], BeforeValidator(_parse_shapes)] = {}
    preset: Preset | None = None
    preprocessing: Preprocessing | None = Field(None, description="A table; see below.")
    layout: Layout | None = Field(None, description="How to read the first output.")
    names: Path | None = Field(None, description="Class names, one a line.")
    pipeline_config: Path | None = None
    raw_outputs: bool = False


class Options(ModelOptions):
    """Everything that can be chosen for one build."""

    precision: Precision = "fp16"
    dla: int | None = Field(None, ge=0, strict=True)  # Or else `false` would be core 0.
    dla_strict: bool = False
    calib: Path | None = None
    samples: Path | None = None
    labels: Path | None = None
    max_drop: float = Field(1.0, ge=0, le=100, description="The INT8 budget, in mAP points.")
    route: RouteName | None = None
    decode: Decode | None = None
    generation: Generation | None = None
    image: str | None = None
    runner: RunnerName | None = None
    via: str | None = Field(None, description="The x86 Docker host that makes UFF files.")
    workspace: int | None = Field(None, ge=1, description="In MiB.")
    optimization_level: int | None = Field(None, ge=0, le=5)
    tactic_sources: Annotated[tuple[TacticSource, ...], BeforeValidator(_parse_sources)] | None = (
        None
    )


PATH_OPTIONS = ("weights", "names", "pipeline_config", "calib", "samples", "labels")
