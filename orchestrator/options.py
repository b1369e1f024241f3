"""Every build option, each declared once.

A field of `Options` gives the flag, the key in orchestrate.toml, the Python keyword, the row in the
reference and the option's part in the build key.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from orchestrator.values import Setting

Precision = Literal["fp32", "fp16", "int8"]
Generation = Literal["trt5", "trt6", "trt7", "trt8", "trt10", "trt11", "rtx"]
RunnerName = Literal["docker", "native"]
RouteName = Literal["native", "onnx"]
Decode = Literal["graph", "plugin"]
Layout = Literal["darknet", "yolov5", "yolov8", "ssd", "classes"]  # Each is a module of heads/.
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


@dataclass(frozen=True)
class Option:
    """How a field of `Options` is offered and used."""

    help: str
    metavar: str | None = None
    """By default, the choices."""
    flag: bool = True
    """False for one that only orchestrate.toml and Python can set."""
    convert: bool = False
    """Whether `convert` has the flag. `build` and `check` have them all."""
    key: Literal["value", "content", "indirect", "never"] = "value"
    """What the build key takes: the value, the file's hash, what the model or the strategy makes
    of it, or nothing."""
    int8_only: bool = False
    to_builder: bool = False
    """Whether job.json has it, under the same name."""


class ModelOptions(Setting):
    """What decides the network, whatever it is built for."""

    weights: Annotated[
        Path | None,
        Option(
            "The weights, if not beside the model's file.", "FILE", convert=True, key="indirect"
        ),
    ] = None
    size: Annotated[
        Annotated[Size, BeforeValidator(parse_size)] | None,
        Option("The input size, width first.", "WxH", convert=True, key="indirect"),
    ] = None
    batch: Annotated[int | None, Option("The batch size.", "N", convert=True, key="indirect")] = (
        Field(None, ge=1, le=MAX_BATCH)
    )
    shape: Annotated[
        dict[str, ShapeRange],
        BeforeValidator(_parse_shapes),
        Option(
            "A dynamic ONNX input's range, as in x=1x3:4x3:8x3. Repeatable.",
            "NAME=MIN:OPT:MAX",
            convert=True,
            key="indirect",
        ),
    ] = {}
    preset: Annotated[
        Preset | None, Option("An ONNX model's preprocessing and output layout.", convert=True)
    ] = None
    preprocessing: Annotated[Preprocessing | None, Option("A table; see below.", flag=False)] = None
    layout: Annotated[Layout | None, Option("How to read the first output.", flag=False)] = None
    names: Annotated[
        Path | None, Option("Class names, one a line, for the manifest.", "FILE", key="content")
    ] = None
    pipeline_config: Annotated[
        Path | None, Option("An SSD's pipeline config.", "FILE", convert=True, key="indirect")
    ] = None
    raw_outputs: Annotated[
        bool, Option("End an SSD at its boxes and scores, with no NMS.", convert=True)
    ] = False


class Options(ModelOptions):
    """Everything that can be chosen for one build."""

    precision: Annotated[Precision, Option("The precision; fp16 by default.", to_builder=True)] = (
        "fp16"
    )
    # Strict, or else `false` would be core 0.
    dla: Annotated[int | None, Option("Build for this DLA core.", "N")] = Field(
        None, ge=0, strict=True
    )
    dla_strict: Annotated[bool, Option("Fail rather than let layers fall back to the GPU.")] = False
    calib: Annotated[
        Path | None,
        Option(
            "Images or a cache to calibrate INT8 with.",
            "DIR|CACHE",
            convert=True,
            key="indirect",
            int8_only=True,
        ),
    ] = None
    samples: Annotated[
        Path | None, Option("Images to compare detections on.", "DIR", key="indirect")
    ] = None
    labels: Annotated[
        Path | None,
        Option(
            "Darknet or COCO labels, to measure INT8 by mAP.",
            "PATH",
            key="indirect",
            int8_only=True,
        ),
    ] = None
    max_drop: Annotated[
        float, Option("The accuracy that INT8 may cost; 1 by default.", "POINTS", int8_only=True)
    ] = Field(1.0, ge=0, le=100)
    route: Annotated[RouteName | None, Option("TensorRT's Caffe or UFF parser, or ONNX.")] = None
    decode: Annotated[Decode | None, Option("How YOLO's boxes are decoded.")] = None
    generation: Annotated[
        Generation | None,
        Option("trt5, trt6, trt7, trt8, trt10, trt11 or rtx.", "NAME", convert=True),
    ] = None
    image: Annotated[str | None, Option("Build in this container image of your own.", "REF")] = None
    runner: Annotated[RunnerName | None, Option("Docker where it is usable, by default.")] = None
    via: Annotated[
        str | None, Option("The x86 Docker host that turns an SSD into UFF.", "HOST", key="never")
    ] = None
    workspace: Annotated[
        int | None, Option("TensorRT's workspace; sized to the GPU by default.", "MIB")
    ] = Field(None, ge=1)
    optimization_level: Annotated[
        int | None, Option("Build time against speed, from 8.6.", "0-5", to_builder=True)
    ] = Field(None, ge=0, le=5)
    tactic_sources: Annotated[
        Annotated[tuple[TacticSource, ...], BeforeValidator(_parse_sources)] | None,
        Option(
            "The only tactic sources to use, such as cublas,cudnn, or none.",
            "LIST",
            to_builder=True,
        ),
    ] = None


OPTIONS: dict[str, Option] = {
    name: next(item for item in field.metadata if isinstance(item, Option))
    for name, field in Options.model_fields.items()
}


def flag_of(option: str) -> str:
    return f"--{option.replace('_', '-')}"
