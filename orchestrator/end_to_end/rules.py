"""What `--end-to-end` needs of a model and a TensorRT. A cached build asks, so nothing is heavy."""

from typing import Literal

from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.base import Model
from orchestrator.formats.lookup import FORMATS
from orchestrator.heads.detector import DetectorHead
from orchestrator.options import Options, flag_of

NmsForm = Literal["EfficientNMS_TRT", "BatchedNMSDynamic_TRT", "NonMaxSuppression", "Fast NMS"]
"""The last is for oriented boxes, and needs only arithmetic."""

_NEED_THE_FLAG = ("frame", "score_threshold", "iou_threshold", "max_detections")
_PLAIN = "Leave out --end-to-end: the runtime then does that work on the CPU."


def check_end_to_end(model: Model, options: Options) -> None:
    chosen = [n for n in _NEED_THE_FLAG if getattr(options, n) != Options.model_fields[n].default]
    if not options.end_to_end:
        if chosen:
            raise InputError(
                f"{flag_of(chosen[0])} needs --end-to-end.", "Add --end-to-end, or leave it out."
            )
        return
    if options.raw_outputs:
        raise InputError(
            "--end-to-end gives final boxes, which --raw-outputs leaves out.", "Choose one of them."
        )
    if not model.head.is_detector or not model.preprocessing:
        lacks = "preprocessing" if model.head.is_detector else "detector's output layout"
        has_presets = "preset" in FORMATS[model.format].options
        declare = "add its --preset" if has_presets else "declare that in orchestrate.toml"
        raise InputError(
            f"--end-to-end is for detectors, and {model.name} declares no {lacks}.",
            f"If it is a detector, {declare}. If not, leave out --end-to-end.",
        )
    if model.head.includes_nms and "iou_threshold" in chosen:
        raise InputError(
            f"{model.name} gives final boxes, so --iou-threshold would do nothing.", "Leave it out."
        )
    if model.profile:
        raise InputError(
            "An end-to-end engine has one input shape, not a range.",
            "Give --size and --batch, or one shape with --shape.",
        )
    for flag, is_given in (
        ("--route native", options.route == "native"),
        ("--decode plugin", options.decode == "plugin"),
        ("--dla-strict", options.dla_strict),
    ):
        if is_given:
            raise Blocked(
                f"--end-to-end adds ONNX nodes that run on the GPU, which {flag} rules out.",
                "Leave out one of them.",
            )


def require_buildable(model: Model, tensorrt: TensorRTCapabilities) -> None:
    if not tensorrt.at_least(8):
        raise Blocked(
            f"--end-to-end needs TensorRT 8, as in JetPack 4.6, and this is {tensorrt}.", _PLAIN
        )
    if tensorrt.generation == "rtx" and nms_form(model, tensorrt) == "NonMaxSuppression":
        raise Blocked(f"{tensorrt} can build neither an NMS plugin nor NonMaxSuppression.", _PLAIN)


def input_type(tensorrt: TensorRTCapabilities) -> str:
    return "uint8" if tensorrt.at_least(8, 5) else "float32"


def nms_form(model: Model, tensorrt: TensorRTCapabilities) -> NmsForm | None:
    assert isinstance(model.head, DetectorHead)
    if model.head.includes_nms:
        return None
    if model.head.decoder.task.kind == "angle":
        return "Fast NMS"
    if tensorrt.strongly_typed:
        return "NonMaxSuppression"
    # EfficientNMS_TRT fails on a Nano in 8.0, and gives negative scores in 8.2.1.
    return "EfficientNMS_TRT" if tensorrt.at_least(8, 4) else "BatchedNMSDynamic_TRT"


def end_to_end_warnings(options: Options, tensorrt: TensorRTCapabilities) -> list[str]:
    if input_type(tensorrt) == "uint8":
        return []
    warning = (
        f"{tensorrt} has no uint8 input, so the engine takes the same BGR pixels as float32, from "
        "0 to 255. The runtime converts them."
    )
    if options.frame:
        warning += " Converting a whole frame costs more than resizing it, so try without --frame."
    return [warning]
