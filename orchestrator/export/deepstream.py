"""A folder for DeepStream's nvinfer element.

Files have fixed names and the parser finds its output by position, so no name of the user's has
to fit into nvinfer's key file or a Makefile.
"""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from orchestrator.errors import Blocked, InputError
from orchestrator.export.engine import LABELS_FILE, ExportedEngine
from orchestrator.export.folder import Content, ExportFolder
from orchestrator.heads import RAW
from orchestrator.options import Preprocessing
from orchestrator.values import Tensor, parse_version

Properties = dict[str, object]

MAX_BATCH = 1024
"""nvinfer's own limit."""
_PARSER_SOURCES = Path(__file__).with_name("parser")
_ENGINE_FILE, _CONFIG_FILE, PARSER_LIBRARY = "model.engine", "nvinfer.txt", "libparser.so"
_PATH_PROPERTIES = ("model-engine-file", "labelfile-path", "custom-lib-path")
_NETWORK_MODES = {"fp32": 0, "int8": 1, "fp16": 2}
_DETECTOR, _CLASSIFIER = 0, 1
_NMS, _NO_CLUSTERING = 2, 4
_WHOLE_FRAMES = 1
_THRESHOLD = 0.3
_CLUSTERING: Properties = {
    "pre-cluster-threshold": _THRESHOLD,
    "nms-iou-threshold": 0.5,
    "topk": 300,
}

MAX_SCALE_ERROR = 0.02
"""How far one scale may be from each channel's own. ImageNet's are within 1.4% of their mean."""
_COLOR_FORMATS = {"rgb": 0, "bgr": 1, "grey": 2}
_BILINEAR = 1


def deepstream_folder(engines: Sequence[ExportedEngine], installed_in: str = "") -> ExportFolder:
    """The config's paths are relative to it, unless the folder is to be `installed_in` a place."""
    engine, *others = engines
    if others:
        raise InputError(
            f"{len(engines)} engines are named {engine.name}, but nvinfer takes one.",
            "Export each with an --out of its own.",
        )
    tensorrt = engine.manifest.fingerprint.tensorrt
    if parse_version(tensorrt) < (7,):
        raise Blocked(
            f"{engine.name} is for TensorRT {tensorrt}, which is older than DeepStream 5's.",
            "Build it for TensorRT 7 or later; on a Jetson, that is JetPack 4.4 or later.",
        )
    inputs, warnings = _input_properties(engine)
    result = _result_tensor(engine)
    if not (labels := engine.class_labels()):
        raise Blocked(f"{engine.name} does not say how many classes it has.", "Give --names.")
    if any(";" in label for label in labels):
        warnings.append("nvinfer splits labels at semicolons, so those have become commas.")
        labels = [label.replace(";", ",") for label in labels]
    files: dict[str, Content] = engine.files(_ENGINE_FILE)
    groups = {"property": _engine_properties(engine) | inputs}
    steps = [f"Give {_CONFIG_FILE} to nvinfer, in a DeepStream that has TensorRT {tensorrt}."]
    if engine.head.is_classifier:
        files[LABELS_FILE] = ";".join(labels) + "\n"
        groups["property"] |= {"network-type": _CLASSIFIER, "classifier-threshold": _THRESHOLD}
    else:
        files[LABELS_FILE] = "\n".join(labels) + "\n"
        files |= _parser_files(engine, result)
        groups["property"] |= {
            "network-type": _DETECTOR,
            "num-detected-classes": len(labels),
            "custom-lib-path": PARSER_LIBRARY,
            "parse-bbox-func-name": engine.head.deepstream_parser,
            "cluster-mode": _NO_CLUSTERING if engine.head.includes_nms else _NMS,
        }
        groups["class-attrs-all"] = _CLUSTERING
        steps.insert(0, "Run `make` in this folder, where DeepStream is installed.")
    for key in groups["property"].keys() & _PATH_PROPERTIES if installed_in else ():
        path = f"{installed_in}/{groups['property'][key]}"
        groups["property"][key] = path.replace("\\", "\\\\")  # A key file's escape.
    files[_CONFIG_FILE] = _key_file(groups, warnings)
    return ExportFolder(engine.name, files, tuple(steps), tuple(warnings))


def _result_tensor(engine: ExportedEngine) -> Tensor:
    head, result = engine.head, engine.result()
    if head is RAW:
        raise Blocked(
            f"{engine.name} does not say what its outputs mean.",
            "Build it with --preset, or with `layout` in orchestrate.toml; or use --format triton.",
        )
    if not (head.is_classifier or head.deepstream_parser):
        raise Blocked(
            f"nvinfer has no parser for the {head.layout} layout.", "Use --format triton."
        )
    is_readable = result is not None and result.dtype == "float32"
    if result and head.is_classifier:  # nvinfer takes each output's first axis for classes.
        is_readable &= len(engine.outputs) == 1 and set(engine.item_shape(result)[1:]) <= {1}
    if not result or not is_readable or any(-1 in engine.item_shape(t) for t in engine.outputs):
        found = ", ".join(f"{t.name} ({t.dtype}, {list(t.shape)})" for t in engine.outputs)
        raise Blocked(
            f"nvinfer needs fixed shapes and a float32 output in the {head.layout} layout; "
            f"{engine.name} gives {found}.",
            "Correct the model's layout or outputs, or use --format triton.",
        )
    return result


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


def _parser_files(engine: ExportedEngine, result: Tensor) -> dict[str, Content]:
    settings = {
        "LIBRARY": PARSER_LIBRARY,
        "OUTPUT_INDEX": engine.outputs.index(result),
        "PLUGINS": " ".join(plugin.file for plugin in engine.manifest.plugins),
    }
    header = "".join(f"{name} := {value}".rstrip() + "\n" for name, value in settings.items())
    return {
        "parser.cpp": (_PARSER_SOURCES / "parser.cpp").read_text(),
        "Makefile": f"{header}\n{(_PARSER_SOURCES / 'rules.mk').read_text()}",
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
            f"{engine.name} does not say how a picture becomes its input.",
            "Build it with --preset, or with `preprocessing` in orchestrate.toml.",
        )
    preprocessing = Preprocessing.model_validate(engine.manifest.model.preprocessing)
    channels, height, width = _image_shape(engine, preprocessing)
    scale, warnings = _one_scale(engine, _per_channel(preprocessing.scale, channels))
    properties: Properties = {
        "model-color-format": _COLOR_FORMATS["grey" if channels == 1 else preprocessing.color],
        "net-scale-factor": scale,
        "offsets": ";".join(map(str, _per_channel(preprocessing.mean, channels))),
        "scaling-filter": _BILINEAR,
        "maintain-aspect-ratio": int(preprocessing.resize == "letterbox"),
    }
    if preprocessing.axes == "nhwc":
        properties |= {"network-input-order": 1, "infer-dims": f"{channels};{height};{width}"}
    if preprocessing.resize == "letterbox":
        properties["symmetric-padding"] = 1
        if fill := preprocessing.fill:
            warnings.append(f"nvinfer pads with black, where the model expects grey {fill}.")
    if preprocessing.resize == "crop":
        warnings.append("nvinfer stretches the whole picture, where the model expects its centre.")
    return properties, warnings


def _image_shape(engine: ExportedEngine, preprocessing: Preprocessing) -> tuple[int, int, int]:
    """Channels, height and width."""
    image = engine.manifest.engine.tensors[0]
    shape = engine.item_shape(image)
    if preprocessing.axes == "nhwc":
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
