"""A folder for DeepStream's nvinfer element.

Files have fixed names, so no name of the user's has to fit into nvinfer's key file or a Makefile.
"""

from collections.abc import Sequence
from statistics import fmean

from orchestrator.errors import Blocked
from orchestrator.export.deepstream_parser import (
    DATA_TYPES,
    MAX_DETECTIONS,
    PARSER_LIBRARY,
    parser_files,
)
from orchestrator.export.engine import LABELS_FILE, ExportedEngine, only_engine
from orchestrator.export.folder import Content, ExportFolder
from orchestrator.heads import RAW
from orchestrator.heads.detections import NMS_THRESHOLD, SCORE_THRESHOLD
from orchestrator.heads.segment import SegmentHead
from orchestrator.options import Preprocessing
from orchestrator.values import Tensor, parse_version

Properties = dict[str, object]

MAX_BATCH = 1024
"""nvinfer's own limit."""
_ENGINE_FILE, _CONFIG_FILE = "model.engine", "nvinfer.txt"
_PATH_PROPERTIES = ("model-engine-file", "labelfile-path", "custom-lib-path")
_NETWORK_MODES = {"fp32": 0, "int8": 1, "fp16": 2}
_DETECTOR, _CLASSIFIER, _INSTANCE_SEGMENTER = 0, 1, 3
_NMS, _NO_CLUSTERING = 2, 4
_WHOLE_FRAMES = 1
_MASK_THRESHOLD = 0.5

MAX_SCALE_ERROR = 0.02
"""How far one scale may be from each channel's own. ImageNet's are within 1.4% of their mean."""
_COLOR_FORMATS = {"rgb": 0, "bgr": 1, "grey": 2}
_BILINEAR = 1


def deepstream_folder(engines: Sequence[ExportedEngine], installed_in: str = "") -> ExportFolder:
    """The config's paths are relative to it, unless the folder is to be `installed_in` a place."""
    engine = only_engine(engines, "nvinfer takes")
    engine.require_plain_tensorrt()
    if engine.manifest.end_to_end:
        raise Blocked(
            f"nvinfer does its own preprocessing, which {engine.name} has built in.",
            "Build it without --end-to-end, or use --format triton.",
        )
    tensorrt = engine.manifest.fingerprint.tensorrt
    if parse_version(tensorrt) < (7,):
        raise Blocked(
            f"{engine.name} is for TensorRT {tensorrt}, which is older than DeepStream 5's.",
            "Build it for TensorRT 7 or later; on a Jetson, that is JetPack 4.4 or later.",
        )
    _require_parser(engine)
    inputs, warnings = _input_properties(engine)
    _require_constant_inputs(engine)
    _require_readable_outputs(engine)
    if not (labels := engine.class_labels()):
        raise Blocked(f"{engine.name} does not say how many classes it has.", "Give --names.")
    if any(";" in label for label in labels):
        warnings.append("nvinfer splits labels at semicolons, so those have become commas.")
        labels = [label.replace(";", ",") for label in labels]
    files: dict[str, Content] = engine.files(_ENGINE_FILE)
    files[LABELS_FILE] = (";" if engine.head.is_classifier else "\n").join(labels) + "\n"
    groups = _output_groups(engine, len(labels))
    groups["property"] = _engine_properties(engine) | inputs | groups["property"]
    steps = [f"Give {_CONFIG_FILE} to nvinfer, in a DeepStream that has TensorRT {tensorrt}."]
    if engine.head.deepstream_parser or engine.constants or engine.manifest.plugins:
        files |= parser_files(engine)
        groups["property"]["custom-lib-path"] = PARSER_LIBRARY
        steps.insert(0, "Run `make` in this folder, where DeepStream is installed.")
    for key in groups["property"].keys() & _PATH_PROPERTIES if installed_in else ():
        path = f"{installed_in}/{groups['property'][key]}"
        groups["property"][key] = path.replace("\\", "\\\\")  # A key file's escape.
    files[_CONFIG_FILE] = _key_file(groups, warnings)
    return ExportFolder(engine.name, files, tuple(steps), tuple(warnings))


def _require_parser(engine: ExportedEngine) -> None:
    head = engine.head
    if head is RAW:
        raise Blocked(
            f"{engine.name} does not say what its outputs mean.",
            "Build it with --preset, or with `layout` in orchestrate.toml; or use --format triton.",
        )
    if not (head.is_classifier or head.deepstream_parser):
        raise Blocked(
            f"nvinfer has no parser for the {head.layout} layout, which {engine.name} has.",
            'Use --format triton, or `export = "triton"` in a [[deploy]] table.',
        )


def _require_constant_inputs(engine: ExportedEngine) -> None:
    """nvinfer takes the first axis of every input for the batch."""
    image, *others = engine.inputs
    for tensor in others:
        is_batched = tensor.shape and engine.batch_range(tensor) == engine.batch_range(image)
        if not is_batched or tensor.dtype not in DATA_TYPES or -1 in engine.fixed_shape(tensor):
            raise Blocked(
                f"nvinfer cannot fill {_describe([tensor])}, an input of {engine.name}. It needs "
                f"the image's batch, a fixed shape, and one of {', '.join(DATA_TYPES)}.",
                "Export the model with such an input, or use --format triton.",
            )


def _require_readable_outputs(engine: ExportedEngine) -> None:
    head, results = engine.head, engine.results
    # nvinfer asks TensorRT for the shapes. Before NMS, they can depend only on the input's size.
    settled = [] if head.includes_nms else results
    if unknown := [t for t in engine.outputs if -1 in engine.item_shape(t) and t not in settled]:
        is_earlier = any(engine.fixed_shape(t) != engine.item_shape(t) for t in engine.inputs)
        raise Blocked(
            f"nvinfer needs outputs of fixed shapes; {engine.name} gives {_describe(unknown)}.",
            "Build it again with --force: an earlier version left its shapes open."
            if is_earlier
            else "Build it with --batch 1. If the shape depends on what the model finds, "
            "export the model without NMS, or use --format triton.",
        )
    types = [tensor.dtype for tensor in results]
    is_readable = types[:1] == ["float32"] and set(types) <= set(DATA_TYPES)
    if is_readable and head.is_classifier:  # nvinfer takes each output's first axis for classes.
        is_readable = len(engine.outputs) == 1 and set(engine.item_shape(results[0])[1:]) <= {1}
    if not is_readable:
        raise Blocked(
            f"nvinfer needs float32 outputs in the {head.layout} layout; "
            f"{engine.name} gives {_describe(engine.outputs)}.",
            "Correct the model's layout or outputs, or use --format triton.",
        )


def _describe(tensors: Sequence[Tensor]) -> str:
    return ", ".join(f"{t.name} ({t.dtype}, {list(t.shape)})" for t in tensors)


def _output_groups(engine: ExportedEngine, classes: int) -> dict[str, Properties]:
    head = engine.head
    if head.is_classifier:
        return {"property": {"network-type": _CLASSIFIER, "classifier-threshold": SCORE_THRESHOLD}}
    parsing: Properties
    limits: Properties = {"pre-cluster-threshold": SCORE_THRESHOLD}
    if isinstance(head, SegmentHead):
        parsing = {
            "network-type": _INSTANCE_SEGMENTER,
            "parse-bbox-instance-mask-func-name": head.deepstream_parser,
            "cluster-mode": _NO_CLUSTERING,  # nvinfer allows no other, so the parser does NMS.
            "output-instance-mask": 1,
            "segmentation-threshold": _MASK_THRESHOLD,
        }
    else:
        parsing = {
            "network-type": _DETECTOR,
            "parse-bbox-func-name": head.deepstream_parser,
            "cluster-mode": _NO_CLUSTERING if head.includes_nms else _NMS,
        }
        limits["nms-iou-threshold"] = NMS_THRESHOLD
    return {
        "property": parsing | {"num-detected-classes": classes},
        "class-attrs-all": limits | {"topk": MAX_DETECTIONS},
    }


def _engine_properties(engine: ExportedEngine) -> Properties:
    build = engine.manifest.build
    smallest, largest = engine.batch_range(engine.inputs[0])
    if smallest > MAX_BATCH:
        raise Blocked(
            f"{engine.name} needs batches of {smallest}, and nvinfer's limit is {MAX_BATCH}.",
            "Build it with a smaller --batch.",
        )
    on_dla = {} if build.dla_core is None else {"enable-dla": 1, "use-dla-core": build.dla_core}
    return {
        "gie-unique-id": 1,
        "process-mode": _WHOLE_FRAMES,
        "model-engine-file": _ENGINE_FILE,
        "labelfile-path": LABELS_FILE,
        "network-mode": _NETWORK_MODES[build.precision],
        "batch-size": min(largest, MAX_BATCH),
        **on_dla,
    }


def _key_file(groups: dict[str, Properties], comments: Sequence[str]) -> str:
    blocks = [[f"# {comment}" for comment in comments]] if comments else []
    for group, properties in groups.items():
        blocks.append([f"[{group}]", *(f"{key}={value}" for key, value in properties.items())])
    return "\n\n".join("\n".join(lines) for lines in blocks) + "\n"


def _input_properties(engine: ExportedEngine) -> tuple[Properties, list[str]]:
    """nvinfer's preprocessing, and a warning for each way that it differs from the model's."""
    if engine.manifest.model.preprocessing is None:
        raise Blocked(
            f"{engine.name} does not say how an image becomes its input.",
            "Build it with --preset, or with `preprocessing` in orchestrate.toml.",
        )
    preprocessing = Preprocessing.model_validate(engine.manifest.model.preprocessing)
    channels, height, width = _image_shape(engine, preprocessing)
    scale, warnings = _one_scale(engine, _per_channel(preprocessing.scale, channels))
    is_padded = preprocessing.resize in ("letterbox", "pad")
    properties: Properties = {
        "model-color-format": _COLOR_FORMATS["grey" if channels == 1 else preprocessing.color],
        "net-scale-factor": scale,
        "offsets": ";".join(map(str, _per_channel(preprocessing.mean, channels))),
        "scaling-filter": _BILINEAR,
        "maintain-aspect-ratio": int(is_padded),
    }
    if preprocessing.axes == "nhwc":
        properties |= {"network-input-order": 1, "infer-dims": f"{channels};{height};{width}"}
    if preprocessing.resize == "letterbox":  # By default it pads on the right and at the bottom.
        properties["symmetric-padding"] = 1
    if is_padded and (fill := preprocessing.fill):
        warnings.append(f"nvinfer pads with black, where the model expects grey {fill}.")
    if preprocessing.resize == "crop":
        warnings.append("nvinfer stretches the whole image, where the model expects its centre.")
    return properties, warnings


def _image_shape(engine: ExportedEngine, preprocessing: Preprocessing) -> tuple[int, int, int]:
    """Channels, height and width."""
    image, *others = engine.inputs
    if image.name in engine.constants or any(t.name not in engine.constants for t in others):
        raise Blocked(
            "nvinfer feeds the image to the first input, and constants to any others; "
            f"{engine.name} takes {_describe(engine.inputs)}.",
            "Export the model with the image as its first input, or use --format triton.",
        )
    shape = engine.fixed_shape(image)
    if preprocessing.axes == "nhwc":
        if parse_version(engine.manifest.fingerprint.tensorrt) < (8,):
            raise Blocked(
                f"{engine.name} takes channels last, which nvinfer feeds from DeepStream 6.",
                "Build it for TensorRT 8 or later, or export the model with channels first.",
            )
        shape = shape[-1:] + shape[:-1]
    if -1 in shape:
        raise Blocked(
            f"{engine.name} takes images of any size, but nvinfer needs one.",
            "Build it with --size WxH.",
        )
    if len(shape) != 3 or shape[0] not in (1, 3) or image.dtype != "float32":
        raise Blocked(
            f"nvinfer feeds a float32 image of 1 or 3 channels; "
            f"{engine.name} takes {_describe([image])}.",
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
