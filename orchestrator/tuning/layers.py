"""From the names that TensorRT gives an engine's layers back to the model's own."""

import re
from collections.abc import Collection, Sequence
from typing import Any, Literal

from orchestrator.dla.placement import layer_names, span_of, subgraph_members
from orchestrator.quantisation.report import computes_in_int8
from orchestrator.tuning.results import ProfiledLayer

Inspected = dict[str, Any]

_REFORMATS = [
    re.compile(pattern)
    for pattern in (
        r"Reformatting CopyNode for (?P<side>Input|Output) Tensor \d+ to (?P<of>.+)",
        r"Reformatting CopyNode for Network (?:Input|Output) (?P<of>.+)",
        r"(?P<of>.+) (?P<side>input|output) (?:reformatter|to be reformatted) \d+(?: finish)?",
        # A tensor is copied into a concatenation, or to or from a DLA's memory.
        r"(?P<of>.+?)(?:_output(?:_\d+)?)? (?:copy(?: finish)?|(?:to|from) nvm)",
    )
]
_MYELIN_COPY = re.compile(r"__myl_(?:Move|Tran|Cast|Resh)+_.*")
_ONNX_LAYER = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|\[ONNX Layer: |$)")
_ADDED_LAYER = re.compile(r"\(Unnamed Layer\* \d+\)|ONNXTRT_|__my[el]")
_DECORATION = re.compile(
    r"^(?:copied_)?(?:(?:un)?squeeze|reshape)(?:_node)?_(?:before|after)_|_clone_\d+$|_myl\d+_\d+$"
)
_TYPES = {
    "uint8": "uint8",
    "int8": "int8",
    "bf16": "bf16|bfloat",
    "fp16": "fp16|half",
    "fp8": "fp8",
    "fp32": "fp32|float",
    "int32": "int32",
    "int64": "int64",
    "bool": "bool",
}


def profile_layers(
    times: Sequence[tuple[str, float]],
    inspected: Sequence[Any] | None,
    dla_subgraphs: Collection[str] | None,
) -> tuple[ProfiledLayer, ...]:
    """`dla_subgraphs` are those of the build's placement, or `None` if that is not known."""
    details = {str(each.get("Name")): each for each in inspected or () if isinstance(each, dict)}
    return tuple(_profiled(name, ms, details.get(name, {}), dla_subgraphs) for name, ms in times)


def _profiled(
    name: str, ms: float, layer: Inspected, dla_subgraphs: Collection[str] | None
) -> ProfiledLayer:
    reformat = next(filter(None, (each.fullmatch(name) for each in _REFORMATS)), None)
    fused = reformat["of"] if reformat else name
    # The compiler names its kernels after their operations, and only this says whose they are.
    listed = [] if reformat else _ONNX_LAYER.findall(str(layer.get("Metadata", "")))
    names = tuple(dict.fromkeys(listed or _model_layers(fused)))
    is_added_copy = layer.get("Metadata") == "" and _MYELIN_COPY.fullmatch(name)
    is_reformat = bool(reformat or is_added_copy or layer.get("LayerType") == "Reformat")

    if fused.startswith("{") and len(names) > 1:  # A subgraph, which may have hundreds.
        shown = f"{names[0]} ... {names[-1]}"
    else:
        shown = ", ".join(names) or fused
    if is_reformat:
        side = reformat and reformat.groupdict().get("side")
        shown = f"reformat: {side.lower()} of {shown}" if side else f"reformat: {shown}"
    return ProfiledLayer(
        name=shown,
        model_layers=names,
        tensorrt_name=name,
        is_reformat=is_reformat,
        precision=_conversion(layer) if is_reformat else _precision(layer),
        device=_device(name, layer, dla_subgraphs),
        ms=ms,
    )


def _model_layers(fused: str) -> list[str]:
    subgraph = re.fullmatch(r"(\{.*\})(?: finish)?", fused)
    parts = subgraph_members(subgraph[1]) if subgraph else [fused]
    names = (_DECORATION.sub("", name) for part in parts for name in layer_names(part))
    return [name for name in names if not _ADDED_LAYER.match(name)]


def _device(
    name: str, layer: Inspected, dla_subgraphs: Collection[str] | None
) -> Literal["GPU", "DLA"] | None:
    """The GPU has foreign nodes too, so a name alone does not tell."""
    subgraph = re.fullmatch(r"(\{.*\})(?: finish)?", name)
    if layer.get("LayerType") == "DLA" or (
        subgraph and span_of(subgraph_members(subgraph[1])) in (dla_subgraphs or ())
    ):
        return "DLA"
    return "GPU" if "LayerType" in layer or dla_subgraphs is not None else None


def _precision(layer: Inspected) -> str | None:
    source = _tensor_type(layer, "Inputs")
    if source != "uint8" and computes_in_int8(layer):
        return "int8"
    weights = layer.get("Weights")
    of_weights = _type_in(weights.get("Type")) if isinstance(weights, dict) else None
    return source or of_weights or _tensor_type(layer, "Outputs")


def _conversion(layer: Inspected) -> str | None:
    ends = (_tensor_type(layer, side) for side in ("Inputs", "Outputs"))
    return ">".join(dict.fromkeys(filter(None, ends))) or None


def _tensor_type(layer: Inspected, side: str) -> str | None:
    tensors = layer.get(side)
    if not (isinstance(tensors, list) and tensors and isinstance(first := tensors[0], dict)):
        return None
    return _type_in(first.get("Datatype") or first.get("Format/Datatype"))


def _type_in(text: object) -> str | None:
    return next((name for name, words in _TYPES.items() if re.search(words, str(text), re.I)), None)
