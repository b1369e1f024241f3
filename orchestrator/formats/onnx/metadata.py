"""What an ONNX file says about itself: Ultralytics' metadata, or an exporter's tensor names."""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from orchestrator.graph.graph import Graph
from orchestrator.graph.topology import reordered_outputs
from orchestrator.heads import head_of_preset
from orchestrator.heads.base import DeclaredOutputs
from orchestrator.options import KeypointShape, Preset, Size

_MAX_VALUE_LENGTH = 1 << 22
_TASKS: dict[str, Preset] = {
    "segment": "yolo-seg",
    "pose": "yolo-pose",
    "obb": "yolo-obb",
    "classify": "yolo-cls",
}
_EXPORTERS: dict[tuple[str, ...], tuple[Preset, str]] = {
    ("images", "orig_target_sizes", "labels", "boxes", "scores"): ("rtdetr", "RT-DETR or D-FINE"),
    ("input", "dets", "labels"): ("rfdetr", "RF-DETR"),
}
"""By the names of their inputs and outputs, since they write no metadata."""


@dataclass(frozen=True)
class Metadata:
    task: str | None = None
    preset: Preset | None = None
    names: tuple[str, ...] = ()
    size: Size | None = None
    keypoints: KeypointShape | None = None
    is_end_to_end: bool = False
    exporter: str | None = None
    """The exporter that its tensors' names suggest."""

    def __str__(self) -> str:
        shown = ", ".join([*self.names[:3], *(["..."] if self.names[3:] else [])])
        facts = (
            self.task and f"task {self.task}",
            self.is_end_to_end and "end to end",
            self.names and f"{len(self.names)} class{'es' if self.names[1:] else ''} ({shown})",
            self.size and f"size {self.size}",
            self.keypoints and f"keypoints {self.keypoints}",
        )
        return ", ".join(fact for fact in facts if fact)


def read_metadata(graph: Graph) -> Metadata:
    """An entry that cannot be read is left out."""
    entries = {entry.key: entry.value for entry in graph.proto.metadata_props}
    tensors = tuple(spec.name for spec in (*graph.inputs, *graph.outputs))
    preset, exporter = _EXPORTERS.get(tensors, (None, None))
    shapes = graph.item_shapes
    # Others use these names too, with other shapes.
    if preset and not head_of_preset(preset).adapt(DeclaredOutputs(shapes)).select(shapes):
        preset = exporter = None
    names = _names(entries)
    if "stride" not in entries or not (names or "task" in entries):  # It is not Ultralytics'.
        return Metadata(preset=preset, names=names, exporter=exporter)
    task = _printable(entries.get("task", ""))[:40]
    sides = _entry(entries, "imgsz", Size)
    arguments = _entry(entries, "args", dict[str, Any]) or {}
    # YOLOv10's own exporter writes neither entry.
    is_reordered = graph.outputs[0].name in reordered_outputs(graph)
    is_end_to_end = is_reordered or entries.get("end2end") == "True" or arguments.get("nms") is True
    if task == "detect":
        preset = (
            "rtdetr" if _is_rtdetr(entries, graph) else "yolov10" if is_end_to_end else "yolov8"
        )
    else:
        preset = _TASKS.get(task) if task else _yolov5_preset(graph)
    return Metadata(
        task=task or None,
        preset=preset,
        names=names,
        size=sides and Size(*reversed(sides)),
        keypoints=_entry(entries, "kpt_shape", KeypointShape),
        is_end_to_end=is_end_to_end,
    )


def _entry(entries: Mapping[str, str], key: str, kind: Any) -> Any:
    """Ultralytics writes Python literals. Tools that edit its files often write JSON."""
    if not isinstance(text := entries.get(key), str) or len(text) > _MAX_VALUE_LENGTH:
        return None
    for parse in (ast.literal_eval, json.loads):
        try:
            return TypeAdapter(kind).validate_python(parse(text))
        except (ValidationError, ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return None


def _names(entries: Mapping[str, str]) -> tuple[str, ...]:
    names = _entry(entries, "names", dict[int, str | int] | list[str | int]) or []
    if isinstance(names, dict):
        is_whole = names.keys() == set(range(len(names)))
        names = [names[number] for number in range(len(names))] if is_whole else []
    return tuple(_printable(str(name)) for name in names)


def _printable(text: object) -> str:
    """A name goes on one line of a labels file, and to a terminal."""
    return " ".join("".join(c if c.isprintable() else " " for c in str(text)).split())


def _is_rtdetr(entries: Mapping[str, str], graph: Graph) -> bool:
    if head := entries.get("head"):
        return "RTDETR" in str(head)
    has_deformable_attention = any(n.op_type == "GridSample" for n in graph.proto.graph.node)
    description = str(entries.get("description", ""))
    return has_deformable_attention and bool(re.search("(?i)rt-?detr", description))


def _yolov5_preset(graph: Graph) -> Preset:
    """YOLOv5's own exporter names no task, and its classifiers write the same entries."""
    return "imagenet" if len(graph.outputs[0].shape) == 2 else "yolov5"
