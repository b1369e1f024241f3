"""How an ONNX model is fed and read: from the user's options, and else from its metadata."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.data.files import read_names
from orchestrator.errors import InputError
from orchestrator.formats.onnx.metadata import Metadata
from orchestrator.formats.onnx.shapes import is_channels_last
from orchestrator.graph.graph import Graph, TensorSpec
from orchestrator.graph.topology import reordered_outputs
from orchestrator.heads import HEADS, RAW, head_for, head_of_preset
from orchestrator.heads.base import DeclaredOutputs, Head
from orchestrator.options import Constant, ModelOptions, Preprocessing, Preset, Size

_AS_TENSORS = "its outputs are taken as plain tensors"


@dataclass(frozen=True)
class ChosenHead:
    head: Head
    classes: int | None
    names: tuple[str, ...]
    """The metadata's, if they belong to this head."""
    note: str | None


def image_input(graph: Graph) -> TensorSpec | None:
    return next((spec for spec in graph.inputs if len(spec.shape) == 4), None)


def choose_preprocessing(
    graph: Graph, options: ModelOptions, metadata: Metadata
) -> Preprocessing | None:
    """A table amends `--preset`, but replaces what the metadata implies."""
    image, table = image_input(graph), options.preprocessing
    if options.preset:
        changes = table.model_dump(exclude_unset=True) if table else {}
        chosen = _of_preset(options.preset).model_copy(update=changes)
    elif table:
        chosen = table
    else:
        # Metadata survives tools that put the preprocessing into the graph.
        is_as_exported = image and image.dtype.startswith("float") and image.shape[1] in (1, 3)
        is_as_exported = is_as_exported and (len(graph.inputs) == 1 or bool(metadata.exporter))
        return _of_preset(metadata.preset) if metadata.preset and is_as_exported else None
    if image and is_channels_last(image) and not (table and "axes" in table.model_fields_set):
        return chosen.model_copy(update={"axes": "nhwc"})
    return chosen


def declared_outputs(graph: Graph, size: Size | None, metadata: Metadata) -> DeclaredOutputs:
    nodes, first = graph.proto.graph.node, graph.outputs[0].name
    joins = (node for node in nodes if node.op_type == "Concat" and first in node.output)
    return DeclaredOutputs(
        shapes={spec.name: [side or -1 for side in spec.shape[1:]] for spec in graph.outputs},
        is_reordered=first in reordered_outputs(graph),
        parts=next((len(node.input) for node in joins), 1),
        operators={node.op_type for node in nodes},
        size=size,
        classes=len(metadata.names) or None,
        keypoints=metadata.keypoints,
    )


def choose_head(
    path: Path, in_file: DeclaredOutputs, options: ModelOptions, metadata: Metadata
) -> ChosenHead:
    """An option that does not fit the outputs is an error. Metadata that does not is set aside."""
    declared = replace(
        in_file,
        classes=len(read_names(options.names)) if options.names else in_file.classes,
        keypoints=options.keypoints or in_file.keypoints,
    )
    suggested = head_of_preset(metadata.preset).adapt(in_file) if metadata.preset else RAW
    doubt = suggested.misfit(in_file)
    read = f"read from the file: {metadata}" if str(metadata) else None
    if options.layout or options.preset:
        head = _asked_for(options, declared)
        note = read and f"{read}; the layout is {head.layout}, as asked"
    elif suggested is RAW:
        head, note = RAW, read and f"{read}; {_AS_TENSORS}"
    elif doubt and suggested.adapt(declared).misfit(declared):
        note = f"the file suggests the {suggested.layout} layout, but {doubt}, so {_AS_TENSORS}"
        return ChosenHead(RAW, None, (), note)
    else:
        head = suggested.adapt(declared)
        note = read or f"its tensors are {metadata.exporter}'s, so the preset is {metadata.preset}"

    if problem := head.misfit(declared):
        if options.names and not head.misfit(replace(declared, classes=in_file.classes)):
            remedy = f"Correct {options.names} or the preset, or leave out --names."
        elif suggested is not RAW and not doubt:
            remedy = f"Leave out the preset, layout and keypoints: the file says {metadata}."
        else:
            fitting = ", ".join(fitting_presets(declared))
            remedy = "For plain tensors, declare only `preprocessing` in orchestrate.toml."
            remedy = f"These presets fit its outputs: {fitting}. {remedy}" if fitting else remedy
        raise InputError(f"{path} is not laid out as {head.layout} is: {problem}.", remedy)
    if options.keypoints and not head.keypoints:
        raise InputError(f"{path} is not read as a pose model.", "Add --preset yolo-pose.")
    classes = head.class_count(declared.shapes) or in_file.classes
    return ChosenHead(head, classes, metadata.names, note)


def require_network_size(head: Head, constants: Mapping[str, Constant]) -> None:
    """Boxes that the model scales by another size would be misread."""
    for name, values in constants.items() if head.scales_by_input else ():
        if len(values) == 2 and not all(isinstance(value, str) for value in values):
            raise InputError(
                f"Boxes of the {head.layout} layout are read in the network's pixels, "
                f"so {name!r} must be the network's size.",
                "Give --constant `width,height` or `height,width` for it.",
            )


def fitting_presets(declared: DeclaredOutputs) -> Iterator[Preset]:
    for preset in dict.fromkeys(name for head in HEADS.values() for name in head.presets):
        head = head_of_preset(preset).adapt(declared)
        if head.select(declared.shapes) and not head.misfit(declared):
            yield preset


def _of_preset(preset: Preset) -> Preprocessing:
    return head_of_preset(preset).presets[preset]


def _asked_for(options: ModelOptions, declared: DeclaredOutputs) -> Head:
    if not options.layout:
        assert options.preset
        return head_of_preset(options.preset).adapt(declared)
    head = head_for(options.layout)
    adapted = head.adapt(declared)
    # A layout names one form of a family, so it takes settings from the file but not another form.
    return adapted if type(adapted) is type(head) else head
