"""A folder for DeepStream's nvinfer element.

Files have fixed names and the parser finds its output by position, so no name of the user's has
to fit into nvinfer's key file or a Makefile.
"""

from collections.abc import Sequence
from pathlib import Path

from orchestrator.builder_result import Tensor
from orchestrator.errors import Blocked, InputError
from orchestrator.export.engine import LABELS_FILE, ExportedEngine, class_labels
from orchestrator.export.folder import Content, Folder
from orchestrator.export.nvinfer_input import Properties, input_properties
from orchestrator.heads import RAW
from orchestrator.heads.base import Head
from orchestrator.values import parse_version

MAX_BATCH = 1024
"""nvinfer's own limit."""
_PARSER_SOURCES = Path(__file__).with_name("parser")
_ENGINE_FILE, _CONFIG_FILE, _PARSER_LIBRARY = "model.engine", "nvinfer.txt", "libparser.so"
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


def deepstream_folder(engines: Sequence[ExportedEngine]) -> Folder:
    engine = _only(engines)
    tensorrt = engine.manifest.fingerprint.tensorrt
    if parse_version(tensorrt) < (7,):
        raise Blocked(
            f"{engine.name} is for TensorRT {tensorrt}, which is older than DeepStream 5's.",
            "Build it for TensorRT 7 or later; on a Jetson, that is JetPack 4.4 or later.",
        )
    feeding, warnings = input_properties(engine)
    result, labels = _result(engine), _labels(engine, warnings)
    files: dict[str, Content] = engine.files(_ENGINE_FILE)
    groups = {"property": _engine_properties(engine) | feeding}
    steps = [f"Give {_CONFIG_FILE} to nvinfer, in a DeepStream that has TensorRT {tensorrt}."]
    if engine.head.is_classifier:
        files[LABELS_FILE] = ";".join(labels) + "\n"
        groups["property"] |= {"network-type": _CLASSIFIER, "classifier-threshold": _THRESHOLD}
    else:
        files[LABELS_FILE] = "\n".join(labels) + "\n"
        files |= _parser_files(engine, result)
        groups["property"] |= _detector_properties(engine.head, len(labels))
        groups["class-attrs-all"] = _CLUSTERING
        steps.insert(0, "Run `make` in this folder, where DeepStream is installed.")
    files[_CONFIG_FILE] = _key_file(groups, warnings)
    return Folder(engine.name, files, tuple(steps), tuple(warnings))


def _only(engines: Sequence[ExportedEngine]) -> ExportedEngine:
    if len(engines) > 1:
        raise InputError(
            f"{len(engines)} engines are named {engines[0].name}, but nvinfer takes one.",
            "Export each with an --out of its own.",
        )
    return engines[0]


def _result(engine: ExportedEngine) -> Tensor:
    head, result = engine.head, engine.result()
    if head is RAW:
        raise Blocked(
            f"{engine.name} does not say what its outputs mean.",
            "Build it with --preset, or with `layout` in orchestrate.toml; or use --format triton.",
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


def _labels(engine: ExportedEngine, warnings: list[str]) -> list[str]:
    if not (labels := class_labels(engine)):
        raise Blocked(f"{engine.name} does not say how many classes it has.", "Give --names.")
    if any(";" in label for label in labels):
        warnings.append("nvinfer splits labels at semicolons, so those have become commas.")
    return [label.replace(";", ",") for label in labels]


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


def _detector_properties(head: Head, classes: int) -> Properties:
    return {
        "network-type": _DETECTOR,
        "num-detected-classes": classes,
        "custom-lib-path": _PARSER_LIBRARY,
        "parse-bbox-func-name": head.deepstream_parser,
        "cluster-mode": _NO_CLUSTERING if head.includes_nms else _NMS,
    }


def _parser_files(engine: ExportedEngine, result: Tensor) -> dict[str, Content]:
    settings = {
        "LIBRARY": _PARSER_LIBRARY,
        "OUTPUT_INDEX": engine.outputs.index(result),
        "PLUGINS": " ".join(plugin.file for plugin in engine.manifest.plugins),
    }
    head = "".join(f"{name} := {value}".rstrip() + "\n" for name, value in settings.items())
    return {
        "parser.cpp": (_PARSER_SOURCES / "parser.cpp").read_text(),
        "Makefile": f"{head}\n{(_PARSER_SOURCES / 'rules.mk').read_text()}",
    }


def _key_file(groups: dict[str, Properties], comments: Sequence[str]) -> str:
    blocks = [[f"# {comment}" for comment in comments]] if comments else []
    for group, properties in groups.items():
        blocks.append([f"[{group}]", *(f"{key}={value}" for key, value in properties.items())])
    return "\n\n".join("\n".join(lines) for lines in blocks) + "\n"
