"""An SSD's settings, and reading them from the pipeline config that it was trained with."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar, cast

from orchestrator.errors import InputError
from orchestrator.formats.prototxt import Block, read_prototxt
from orchestrator.options import MAX_SIDE, Size

ScoreFunction = Literal["identity", "sigmoid", "softmax"]

MAX_DETECTIONS = 3840  # TensorRT's limit for TopK, which is under that of its NMS plugins.
MAX_FEATURE_MAPS = 32


T = TypeVar("T")
_Pairs = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class BoxScales:
    """What the predicted offsets are divided by."""

    y: float
    x: float
    height: float
    width: float

    def __post_init__(self) -> None:
        if not all(1e-3 <= scale <= 1e3 for scale in (self.y, self.x, self.height, self.width)):
            raise ValueError("each scale of the box coder must be from 0.001 to 1000")

    def __str__(self) -> str:
        return f"y {self.y:g}, x {self.x:g}, height {self.height:g}, width {self.width:g}"


@dataclass(frozen=True)
class Scoring:
    function: ScoreFunction
    logit_scale: float = 1.0
    """What the logits are first divided by."""
    with_background: bool = True
    """Whether the function sees the background's logit. The 2017 exporter drops it first."""

    def __post_init__(self) -> None:
        if not 1e-3 <= self.logit_scale <= 1e3:
            raise ValueError("the logit scale must be from 0.001 to 1000")

    def __str__(self) -> str:
        scale = f" of logits / {self.logit_scale:g}" if self.logit_scale != 1 else ""
        return self.function + scale


@dataclass(frozen=True)
class NmsSettings:
    score_threshold: float
    iou_threshold: float
    max_detections: int
    clips_first: bool = True
    """Whether boxes are clipped to the image before they are compared, or only afterwards."""

    def __post_init__(self) -> None:
        if not (0 <= self.score_threshold < 1e6 and 0 < self.iou_threshold <= 1):
            raise ValueError("NMS needs a score threshold from 0, and an IoU above 0 and up to 1")
        if not 0 < self.max_detections <= MAX_DETECTIONS:
            raise ValueError(f"max_total_detections must be from 1 to {MAX_DETECTIONS}")


def rounded(value: float) -> float:
    """Round to five digits, which recovers the number that was stored as float32."""
    return float(f"{value:.5g}")


@dataclass(frozen=True)
class AnchorSettings:
    """The settings of an `ssd_anchor_generator`. Pairs are height, then width."""

    scales: tuple[float, ...]
    """One for each feature map."""
    aspect_ratios: tuple[float, ...]
    interpolated_ratio: float = 1.0
    reduce_lowest_layer: bool = True
    base_size: tuple[float, float] = (1.0, 1.0)
    strides: _Pairs = ()
    offsets: _Pairs = ()

    def __post_init__(self) -> None:
        sizes = (*self.scales, *self.aspect_ratios, *self.base_size)
        if not all(1e-6 < size < 1e6 for size in sizes) or not self.interpolated_ratio < 1e6:
            raise ValueError("the scales, sizes and aspect ratios of anchors must be positive")
        if max(len(self.scales), len(self.aspect_ratios)) > MAX_FEATURE_MAPS:
            raise ValueError(f"anchors can have {MAX_FEATURE_MAPS} scales and ratios at most")
        if not {len(self.strides), len(self.offsets)} <= {0, len(self.scales)}:
            raise ValueError("anchors need a stride or an offset for every layer, or for none")


@dataclass(frozen=True)
class PipelineConfig:
    """A part is None where the config leaves it out, or uses a kind that is not read here."""

    path: Path | None = None
    classes: int | None = None
    """With the background."""
    size: Size | None = None
    anchors: AnchorSettings | None = None
    box_scales: BoxScales | None = None
    scoring: Scoring | None = None
    suppression: NmsSettings | None = None


def find_config(graph: Path) -> Path | None:
    candidates = [graph.with_suffix(".config"), graph.with_suffix(".pipeline.config")]
    # Beside several graphs, nothing says which of them a plain pipeline.config is for.
    if len(list(graph.parent.glob("*.pb"))) == 1:
        candidates.append(graph.with_name("pipeline.config"))
    return next((path for path in candidates if path.is_file()), None)


def spread_scales(smallest: float, largest: float, layers: int) -> tuple[float, ...]:
    if not 2 <= layers <= MAX_FEATURE_MAPS:
        raise ValueError(f"num_layers must be from 2 to {MAX_FEATURE_MAPS}")
    return tuple(smallest + (largest - smallest) * i / (layers - 1) for i in range(layers))


def read_config(path: Path) -> PipelineConfig:
    """Defaults are those of the Object Detection API's .proto files."""
    model = read_prototxt(path).block("model")
    if "ssd" not in model:
        raise InputError(
            f"{path} has no `model {{ ssd {{ ... }} }}` section.",
            "Give --pipeline-config the pipeline.config that the SSD was trained with.",
        )
    ssd = model.block("ssd")
    return PipelineConfig(
        path,
        ssd.integer("num_classes", least=1) + 1,
        _read_part(ssd.block("image_resizer"), "fixed_shape_resizer", _size),
        _read_part(ssd.block("anchor_generator"), "ssd_anchor_generator", _anchors),
        _read_part(ssd.block("box_coder"), "faster_rcnn_box_coder", _box_scales),
        _read_part(ssd, "post_processing", _scoring),
        _read_part(ssd.block("post_processing"), "batch_non_max_suppression", _suppression),
    )


def _read_part(parent: Block, key: str, read: Callable[[Block], T]) -> T | None:
    try:
        return read(parent.block(key)) if key in parent else None
    except ValueError as error:
        raise parent.error(str(error), "Correct that block.", key) from error


def _size(resizer: Block) -> Size:
    size = Size(resizer.integer("width", 300, least=1), resizer.integer("height", 300, least=1))
    if max(size) > MAX_SIDE:
        raise ValueError(f"height and width can be {MAX_SIDE} at most")
    return size


def _anchors(block: Block) -> AnchorSettings:
    def pairs(what: str) -> _Pairs:
        heights, widths = block.integers(f"height_{what}"), block.integers(f"width_{what}")
        if len(heights) != len(widths):
            raise ValueError(f"each height_{what} needs its width_{what}")
        return tuple(zip(heights, widths, strict=True))

    smallest, largest = (
        rounded(block.number("min_scale", 0.2)),
        rounded(block.number("max_scale", 0.95)),
    )
    layers = block.integer("num_layers", 6)
    settings = AnchorSettings(
        tuple(map(rounded, block.numbers("scales"))) or spread_scales(smallest, largest, layers),
        tuple(map(rounded, block.numbers("aspect_ratios"))),
        block.number("interpolated_scale_aspect_ratio", 1),
        block.flag("reduce_boxes_in_lowest_layer", True),
        (block.number("base_anchor_height", 1), block.number("base_anchor_width", 1)),
        pairs("stride"),
        pairs("offset"),
    )
    block.refuse_others()
    return settings


def _box_scales(coder: Block) -> BoxScales:
    defaults = {"y_scale": 10, "x_scale": 10, "height_scale": 5, "width_scale": 5}
    scales = BoxScales(*(rounded(coder.number(key, value)) for key, value in defaults.items()))
    coder.refuse_others()
    return scales


def _scoring(block: Block) -> Scoring:
    converter = block.choice("score_converter", ("IDENTITY", "SIGMOID", "SOFTMAX"), "IDENTITY")
    return Scoring(cast(ScoreFunction, converter.lower()), rounded(block.number("logit_scale", 1)))


def _suppression(block: Block) -> NmsSettings:
    return NmsSettings(
        rounded(block.number("score_threshold", 0)),
        rounded(block.number("iou_threshold", 0.6)),
        block.integer("max_total_detections", 100),
    )
