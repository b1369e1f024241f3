"""How an ONNX model is fed and read: from the user's options, and else from its metadata."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import get_args

from orchestrator.data.constants import choose_constants, constant_tensors
from orchestrator.data.files import read_names
from orchestrator.errors import InputError
from orchestrator.formats.base import OtherTask
from orchestrator.formats.onnx.metadata import Metadata
from orchestrator.formats.onnx.shapes import ShapedGraph, is_channels_last
from orchestrator.graph.graph import Graph, TensorSpec
from orchestrator.graph.topology import reordered_outputs
from orchestrator.heads import RAW, head_for, head_of_preset
from orchestrator.heads.base import DeclaredOutputs, Head
from orchestrator.options import Constant, ModelOptions, Preprocessing, Preset, Size

_OTHER_TASKS = ("yolo-seg", "yolo-pose", "yolo-obb")
_AS_TENSORS = "its outputs are taken as plain tensors"


@dataclass(frozen=True)
class Meaning:
    head: Head = RAW
    classes: int | None = None
    names: tuple[str, ...] = ()
    """The metadata's, if they belong to this head."""
    notes: tuple[str, ...] = ()
    constants: dict[str, Constant] = field(default_factory=dict)
    fitting_presets: tuple[Preset, ...] = ()
    """For an image model that has no head."""


def choose_preprocessing(
    path: Path, graph: Graph, options: ModelOptions, metadata: Metadata
) -> Preprocessing | None:
    """A table amends `--preset`, but replaces what the metadata implies."""
    image, table = _image_input(graph), options.preprocessing
    if not image:
        if options.preset or table:
            raise InputError(
                f"{path} does not take a batch of pictures, so it cannot have preprocessing.",
                "Leave out the preset and the preprocessing.",
            )
        return None
    if options.preset:
        changes = table.model_dump(exclude_unset=True) if table else {}
        chosen = _of_preset(options.preset).model_copy(update=changes)
    elif table:
        chosen = table
    else:
        # Metadata survives tools that put the preprocessing into the graph.
        is_as_exported = image.dtype.startswith("float") and image.shape[1] in (1, 3)
        is_as_exported &= len(graph.inputs) == 1 or bool(metadata.exporter)
        return _of_preset(metadata.preset) if metadata.preset and is_as_exported else None
    if is_channels_last(image) and not (table and "axes" in table.model_fields_set):
        return chosen.model_copy(update={"axes": "nhwc"})
    return chosen


def read_meaning(
    path: Path,
    shaped: ShapedGraph,
    preprocessing: Preprocessing | None,
    options: ModelOptions,
    metadata: Metadata,
) -> Meaning:
    graph, image = shaped.graph, _image_input(shaped.graph)
    fed = image.name if image and preprocessing else None
    sizes = [preprocessing.size_of(s) for s in shaped.ranges[fed]] if fed and preprocessing else []
    declared = _declared_outputs(graph, sizes[0] if len(set(sizes)) == 1 else None, metadata)
    meaning = _choose_head(path, declared, options, metadata)
    if image and meaning.head is RAW:
        meaning = replace(meaning, fitting_presets=tuple(_fitting_presets(declared)))

    constants = choose_constants(graph.inputs, options.constant, fed)
    _require_network_size(meaning.head, options.constant)
    # Wrong values are reported now, and not when the first image is fed.
    usual = {name: ends.opt for name, ends in shaped.ranges.items()}
    constant_tensors(constants, graph.inputs, usual, sizes[1] if sizes else Size(1, 1))
    notes = [f"{name} is fed {', '.join(map(_written, each))}" for name, each in constants.items()]
    return replace(meaning, constants=constants, notes=(*meaning.notes, *notes))


def _image_input(graph: Graph) -> TensorSpec | None:
    return next((spec for spec in graph.inputs if len(spec.shape) == 4), None)


def _written(value: float | str) -> str:
    return f"the network's {value}" if isinstance(value, str) else f"{value:g}"


def _declared_outputs(graph: Graph, size: Size | None, metadata: Metadata) -> DeclaredOutputs:
    nodes, first = graph.proto.graph.node, graph.outputs[0].name
    joins = (node for node in nodes if node.op_type == "Concat" and first in node.output)
    return DeclaredOutputs(
        shapes=graph.item_shapes,
        is_reordered=first in reordered_outputs(graph),
        parts=next((len(node.input) for node in joins), 1),
        operators={node.op_type for node in nodes},
        size=size,
        classes=len(metadata.names) or None,
        keypoints=metadata.keypoints,
    )


def _choose_head(
    path: Path, in_file: DeclaredOutputs, options: ModelOptions, metadata: Metadata
) -> Meaning:
    """An option that does not fit the outputs is an error. Metadata that does not is set aside."""
    declared = replace(
        in_file,
        classes=len(read_names(options.names)) if options.names else in_file.classes,
        keypoints=options.keypoints or in_file.keypoints,
    )
    suggested = head_of_preset(metadata.preset).adapt(in_file) if metadata.preset else RAW
    doubt = suggested.misfit(in_file)
    read = f"read from the file: {metadata}" if str(metadata) else None
    if options.layout:
        head = head_for(options.layout).configured(declared)
        note = read and f"{read}; the layout is {head.layout}, as asked"
    elif options.preset:
        head = head_of_preset(options.preset).adapt(declared)
        note = read and f"{read}; the preset is {options.preset}, as asked"
    elif suggested is RAW:
        head, note = RAW, read and f"{read}; {_AS_TENSORS}"
    elif doubt and suggested.adapt(declared).misfit(declared):
        note = f"the file suggests the {suggested.layout} layout, but {doubt}, so {_AS_TENSORS}"
        return Meaning(notes=(note,))
    else:
        head = suggested.adapt(declared)
        note = read or f"its tensors are {metadata.exporter}'s, so the preset is {metadata.preset}"

    if problem := head.misfit(declared):
        if options.names and not head.misfit(replace(declared, classes=in_file.classes)):
            remedy = f"Correct {options.names} or the preset, or leave out --names."
        elif suggested is not RAW and not doubt:
            remedy = f"Leave out the preset, layout and keypoints: the file says {metadata}."
        else:
            fitting = ", ".join(_fitting_presets(declared))
            remedy = "For plain tensors, declare only `preprocessing` in orchestrate.toml."
            remedy = f"These presets fit its outputs: {fitting}. {remedy}" if fitting else remedy
        cause = f"{path} is not laid out as {head.layout} is: {problem}."
        if options.preset == "yolov8" and metadata.preset in _OTHER_TASKS and not doubt:
            error = OtherTask(cause, remedy)
            error.preset = metadata.preset
            raise error
        raise InputError(cause, remedy)
    if options.keypoints and not head.keypoints:
        raise InputError(f"{path} is not read as a pose model.", "Add --preset yolo-pose.")
    classes = head.class_count(declared.shapes) or in_file.classes
    return Meaning(head, classes, metadata.names, (note,) if note else ())


def _require_network_size(head: Head, constants: Mapping[str, Constant]) -> None:
    """Boxes that the model scales by another size would be misread."""
    for name, values in constants.items() if head.scales_by_input else ():
        if len(values) == 2 and not all(isinstance(value, str) for value in values):
            raise InputError(
                f"Boxes of the {head.layout} layout are read in the network's pixels, "
                f"so {name!r} must be the network's size.",
                "Give --constant `width,height` or `height,width` for it.",
            )


def _fitting_presets(declared: DeclaredOutputs) -> list[Preset]:
    """Of those that fit, the ones that read the most outputs."""
    read = {}
    for preset in get_args(Preset):
        head = head_of_preset(preset).adapt(declared)
        read[preset] = 0 if head.misfit(declared) else len(head.select(declared.shapes))
    return [preset for preset, count in read.items() if count == max(*read.values(), 1)]


def _of_preset(preset: Preset) -> Preprocessing:
    return head_of_preset(preset).presets[preset]
