"""A model's preprocessing as nvinfer's properties.

nvinfer scales a frame to the network's size and computes `net-scale-factor * (pixel - offsets)`.
"""

from statistics import fmean

from orchestrator.errors import Blocked
from orchestrator.export.engine import ExportedEngine
from orchestrator.options import Preprocessing
from orchestrator.values import parse_version

Properties = dict[str, object]

MAX_SCALE_ERROR = 0.02
"""How far one scale may be from each channel's own. ImageNet's are within 1.4% of their mean."""
_COLOR_FORMATS = {"rgb": 0, "bgr": 1, "grey": 2}
_BILINEAR = 1


def input_properties(engine: ExportedEngine) -> tuple[Properties, list[str]]:
    """The properties, and a warning for each way in which they differ from the model's own."""
    if engine.manifest.model.preprocessing is None:
        raise Blocked(
            f"{engine.name} does not say how a picture becomes its input.",
            "Build it with --preset, or with `preprocessing` in orchestrate.toml.",
        )
    wanted = Preprocessing.model_validate(engine.manifest.model.preprocessing)
    channels, height, width = _image_shape(engine, wanted)
    scale, warnings = _one_scale(engine, _per_channel(wanted.scale, channels))
    properties: Properties = {
        "model-color-format": _COLOR_FORMATS["grey" if channels == 1 else wanted.color],
        "net-scale-factor": scale,
        "offsets": ";".join(map(str, _per_channel(wanted.mean, channels))),
        "scaling-filter": _BILINEAR,
        "maintain-aspect-ratio": int(wanted.resize == "letterbox"),
    }
    if wanted.axes == "nhwc":
        properties |= {"network-input-order": 1, "infer-dims": f"{channels};{height};{width}"}
    if wanted.resize == "letterbox":
        properties["symmetric-padding"] = 1
        if wanted.fill:
            warnings.append(f"nvinfer pads with black, where the model expects grey {wanted.fill}.")
    if wanted.resize == "crop":
        warnings.append("nvinfer stretches the whole picture, where the model expects its centre.")
    return properties, warnings


def _image_shape(engine: ExportedEngine, wanted: Preprocessing) -> tuple[int, int, int]:
    """Channels, height and width."""
    image = engine.manifest.engine.tensors[0]
    shape = engine.item_shape(image)
    if wanted.axes == "nhwc":
        if parse_version(engine.manifest.fingerprint.tensorrt) < (8,):
            raise Blocked(
                f"{engine.name} takes channels last, which nvinfer feeds from DeepStream 6.",
                "Build it for TensorRT 8 or later, or export the model with channels first.",
            )
        shape = shape[-1:] + shape[:-1]
    if -1 in shape:
        raise Blocked(
            f"{engine.name} takes pictures of any size, but nvinfer needs one.",
            "Build it with --size WxH.",
        )
    is_image = len(shape) == 3 and shape[0] in (1, 3) and image.dtype == "float32"
    if engine.inputs != [image] or not is_image:
        found = ", ".join(f"{t.name} ({t.dtype}, {list(t.shape)})" for t in engine.inputs)
        raise Blocked(
            f"nvinfer feeds one float32 picture of 1 or 3 channels; {engine.name} takes {found}.",
            "Export the model with such an input, or use --format triton.",
        )
    return shape[0], shape[1], shape[2]


def _per_channel(value: float | tuple[float, ...], channels: int) -> tuple[float, ...]:
    values = value if isinstance(value, tuple) else (value,)
    return values * channels if len(values) == 1 else values


def _one_scale(engine: ExportedEngine, scales: tuple[float, ...]) -> tuple[float, list[str]]:
    mean = fmean(scales)
    if min(scales) <= 0 or (error := max(abs(mean / s - 1) for s in scales)) > MAX_SCALE_ERROR:
        raise Blocked(
            f"nvinfer has one positive scale for all channels, but {engine.name} needs "
            f"{', '.join(f'{scale:.4g}' for scale in scales)}.",
            "Move the scaling into the model, and build it again.",
        )
    if len(set(scales)) == 1:
        return scales[0], []
    return mean, [f"nvinfer has one scale for all channels; their mean is up to {error:.1%} off."]
