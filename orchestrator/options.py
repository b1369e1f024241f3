"""Every build option, each declared once.

A field of `Options` gives the flag, the key in orchestrate.toml, the Python keyword, the row in the
reference and the option's part in the build key.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, cast, get_args

from pydantic import BeforeValidator, Field, FiniteFloat

from orchestrate_runtime.decoding import DEFAULT_IOU, DEFAULT_THRESHOLD
from orchestrator.values import Setting

Precision = Literal["fp32", "fp16", "int8"]
Generation = Literal["trt5", "trt6", "trt7", "trt8", "trt10", "trt11", "rtx"]
RunnerName = Literal["docker", "native"]
RouteName = Literal["native", "onnx"]
Decode = Literal["graph", "plugin"]
Layout = Literal[  # Each has a head in heads/.
    "darknet",
    "yolov5",
    "yolov8",
    "ssd",
    "classes",
    "yolox",
    "segment",
    "pose",
    "oriented",
    "end_to_end",
    "end_to_end_segment",
    "end_to_end_pose",
    "end_to_end_oriented",
    "rtdetr",
    "rtdetr_scores",
    "detr",
    "detr_sigmoid",
    "detr_decoded",
]
Preset = Literal[
    "yolov5",
    "yolov8",
    "imagenet",
    "yolov10",
    "yolo-seg",
    "yolo-pose",
    "yolo-obb",
    "yolo-cls",
    "yolox",
    "rtdetr",
    "detr",
    "rfdetr",
]
TacticSource = Literal["cublas", "cublas_lt", "cudnn", "edge_mask_convolutions", "jit_convolutions"]

PerChannel = float | tuple[float, float, float]
Side = Literal["width", "height"]
Constant = tuple[FiniteFloat | Side, ...]
"""An input's values for one image. A side stands for that of the network's input."""

MAX_SIDE = 16384
MAX_BATCH = 4096
MAX_DETECTIONS = 1000  # The NMS plugins look at few more candidates than this.
MAX_TENSOR_VALUES = 2**31 - 1  # TensorRT's own limit


class Size(NamedTuple):
    width: Annotated[int, Field(ge=1, le=MAX_SIDE)]
    height: Annotated[int, Field(ge=1, le=MAX_SIDE)]

    def __str__(self) -> str:
        return str(self.width) if self.width == self.height else f"{self.width}x{self.height}"


class KeypointShape(NamedTuple):
    points: Annotated[int, Field(ge=1, le=10_000)]
    values: Annotated[int, Field(ge=2, le=3)]
    """x and y, and perhaps a score."""

    def __str__(self) -> str:
        return f"{self.points}x{self.values}"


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


def _parse_keypoints(value: Any) -> Any:
    if not isinstance(value, str | int):
        return value
    if not (match := re.fullmatch(r"(\d{1,9})(?:[xX]([23]))?", str(value).strip())):
        raise ValueError("write it as POINTSxVALUES, such as 17x3, or 17x2 if they have no scores")
    return KeypointShape(int(match[1]), int(match[2] or 3))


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


def _parse_values(text: str) -> list[float | str]:
    try:
        return [word if word in get_args(Side) else float(word) for word in text.split(",")]
    except ValueError:
        raise ValueError("write numbers, `width` or `height`, such as sizes=height,width") from None


def _parse_by_input(value: Any, form: str, parse: Callable[[str], Any]) -> Any:
    if isinstance(value, str):
        value = [value]
    if isinstance(value, list | tuple):
        if not all("=" in str(item) for item in value):
            raise ValueError(f"name the input: NAME={form}")
        value = dict(str(item).rsplit("=", 1) for item in value)
    if not isinstance(value, dict):
        return value
    return {k: parse(str(v)) if isinstance(v, str | int | float) else v for k, v in value.items()}


def _parse_shapes(value: Any) -> Any:
    return _parse_by_input(value, "MIN:OPT:MAX", _parse_range)


def _parse_constants(value: Any) -> Any:
    return _parse_by_input(value, "VALUES", _parse_values)


def _parse_several(value: Any) -> Any:
    return [value] if isinstance(value, str | Path) else value


def _parse_sources(value: Any) -> Any:
    if isinstance(value, str):
        value = [] if value == "none" else value.split(",")
    if isinstance(value, list | tuple):
        return tuple(sorted({str(name).strip().lower() for name in value}))
    return value


WrittenSize = Annotated[Size, BeforeValidator(parse_size)]
Patterns = Annotated[tuple[str, ...], BeforeValidator(_parse_several)]
Files = Annotated[tuple[Path, ...], BeforeValidator(_parse_several)]
TacticSources = Annotated[tuple[TacticSource, ...], BeforeValidator(_parse_sources)]


class Preprocessing(Setting):
    """How an image becomes an input tensor: resize, order channels, `(pixel - mean) * scale`."""

    resize: Literal["stretch", "letterbox", "crop", "pad"] = Field(
        "stretch", description="Always bilinear. `pad` is a letterbox in the top left corner."
    )
    color: Literal["rgb", "bgr"] = Field("rgb", description="The order of the channels.")
    mean: PerChannel = Field(0.0, description="Subtracted from 0-255: one number, or three.")
    scale: PerChannel = Field(1.0, description="Multiplies the result: one number, or three.")
    axes: Literal["nchw", "nhwc"] = Field("nchw", description="The input's axes.")
    fill: int = Field(127, ge=0, le=255, description="The grey of a letterbox's borders.")
    crop_fraction: float = Field(0.875, ge=0.1, le=1, description="The centre that `crop` keeps.")

    def size_of(self, shape: Sequence[int]) -> Size:
        """The width and height of an input with these axes."""
        height, width = shape[-2:] if self.axes == "nchw" else shape[-3:-1]
        return Size(width, height)


class Option(NamedTuple):
    """How a field of `Options` is offered and used."""

    help: str
    metavar: str | None = None  # By default, the choices.
    flag: bool = True  # False for one that only orchestrate.toml and Python can set.
    convert: bool = False  # Whether `convert` has the flag. `build` and `check` have them all.
    key: Literal["value", "content", "indirect", "never"] = "value"
    """What the build key takes of it. `indirect` is whatever the model or strategy makes of it."""
    repeatable: bool = False
    int8_only: bool = False
    to_builder: bool = False  # Whether job.json has it, under the same name.


def _option(default: Any, text: str, metavar: str | None = None, **more: Any) -> Any:
    """A field. `more` holds further fields of `Option`, and pydantic's limits such as `ge`."""
    traits = {name: more.pop(name) for name in Option._fields if name in more}
    return Field(
        default, description=text, json_schema_extra={"metavar": metavar, **traits}, **more
    )


# One that changes the converted graph: `convert` has it, and the key takes it from the model.
_graph_option = partial(_option, convert=True, key="indirect")


class ModelOptions(Setting):
    """What decides the network, whatever it is built for."""

    weights: Path | None = _graph_option(None, "The weights, if not beside the model.", "FILE")
    size: WrittenSize | None = _graph_option(None, "The input size, width first.", "WxH")
    batch: int | None = _graph_option(None, "The batch size.", "N", ge=1, le=MAX_BATCH)
    shape: Annotated[dict[str, ShapeRange], BeforeValidator(_parse_shapes)] = _graph_option(
        {},
        "A dynamic ONNX input's range, as in x=1x3:4x3:8x3. Repeatable.",
        "NAME=MIN:OPT:MAX",
        repeatable=True,
    )
    preset: Preset | None = _option(
        None, "An ONNX model's preprocessing and layout, if its metadata lacks them.", convert=True
    )
    preprocessing: Preprocessing | None = _option(None, "A table; see below.", flag=False)
    layout: Layout | None = _option(None, "How to read the outputs.", flag=False)
    keypoints: Annotated[KeypointShape, BeforeValidator(_parse_keypoints)] | None = _option(
        None, "A pose model's keypoints and their values, as in 17x3.", "NxV", convert=True
    )
    constant: Annotated[dict[str, Constant], BeforeValidator(_parse_constants)] = _graph_option(
        {},
        "What to feed an input beside the images, as in sizes=width,height. Repeatable.",
        "NAME=VALUES",
        repeatable=True,
    )
    names: Path | None = _option(None, "Class names, one a line.", "FILE", key="content")
    pipeline_config: Path | None = _graph_option(None, "An SSD's pipeline config.", "FILE")
    raw_outputs: bool = _option(
        False, "End an SSD at its boxes and scores, with no NMS.", convert=True
    )


class Options(ModelOptions):
    """Everything that can be chosen for one build."""

    precision: Precision = _option("fp16", "The precision; fp16 by default.", to_builder=True)
    # Strict, or else `false` would be core 0.
    dla: int | None = _option(
        None, "Build for this DLA core.", "N", convert=True, ge=0, strict=True
    )
    dla_strict: bool = _option(False, "Fail rather than let layers fall back to the GPU.")
    dla_exact: bool = _option(
        False, "Leave Mish and its like on the GPU, not fitted to the DLA.", convert=True
    )
    calib: Path | None = _option(
        None,
        "Images or a cache to calibrate INT8 with.",
        "DIR|CACHE",
        convert=True,
        key="indirect",
        int8_only=True,
    )
    samples: Path | None = _option(
        None, "Images to compare detections on.", "DIR", convert=True, key="indirect"
    )
    labels: Path | None = _option(
        None, "Darknet or COCO labels, for INT8's mAP.", "PATH", key="indirect", int8_only=True
    )
    max_drop: float = _option(
        1.0,
        "The accuracy that INT8 may cost; 1 by default.",
        "POINTS",
        int8_only=True,
        ge=0,
        le=100,
    )
    keep_fp32: Patterns = _option(
        (),
        "Layers to pin in FP32, such as '/model.23/*'. Repeatable.",
        "PATTERN",
        convert=True,
        repeatable=True,
    )
    tolerance: float | None = _option(
        None, "The accuracy check's limit; 0.05 for FP16 by default.", "ERROR", gt=0, le=1
    )
    plugin_library: Files = _option(
        (),
        "A library of your own plugins. Repeatable.",
        "FILE",
        convert=True,
        key="content",
        repeatable=True,
    )
    end_to_end: bool = _option(
        False, "Put a detector's preprocessing and NMS in the engine.", convert=True
    )
    frame: WrittenSize | None = _option(
        None, "With --end-to-end: resize frames of this size in the engine.", "WxH", convert=True
    )
    score_threshold: float = _option(
        DEFAULT_THRESHOLD,
        f"With --end-to-end: the lowest score; {DEFAULT_THRESHOLD} by default.",
        "SCORE",
        convert=True,
        gt=0,
        lt=1,
    )
    iou_threshold: float = _option(
        DEFAULT_IOU,
        f"With --end-to-end: the overlap at which NMS drops a box; {DEFAULT_IOU} by default.",
        "IOU",
        convert=True,
        gt=0,
        le=1,
    )
    max_detections: int = _option(
        100,
        "With --end-to-end: the most for one frame; 100 by default.",
        "N",
        convert=True,
        ge=1,
        le=MAX_DETECTIONS,
    )
    route: RouteName | None = _option(None, "TensorRT's Caffe or UFF parser, or ONNX.")
    decode: Decode | None = _option(None, "How YOLO's boxes are decoded.")
    generation: Generation | None = _option(
        None, "trt5, trt6, trt7, trt8, trt10, trt11 or rtx.", "NAME", convert=True
    )
    image: str | None = _option(None, "Build in this container image of your own.", "REF")
    runner: RunnerName | None = _option(None, "Docker where it is usable, by default.")
    via: str | None = _option(None, "The x86 Docker host that makes UFF.", "HOST", key="never")
    workspace: int | None = _option(
        None, "TensorRT's workspace; sized to the GPU by default.", "MIB", ge=1
    )
    optimization_level: int | None = _option(
        None, "Build time against speed, from 8.6.", "0-5", to_builder=True, ge=0, le=5
    )
    tactic_sources: TacticSources | None = _option(
        None, "The only tactic sources, such as cublas,cudnn, or none.", "LIST", to_builder=True
    )


OPTIONS = {
    name: Option(str(field.description), **cast(dict[str, Any], field.json_schema_extra))
    for name, field in Options.model_fields.items()
}


def flag_of(option: str) -> str:
    return f"--{option.replace('_', '-')}"
