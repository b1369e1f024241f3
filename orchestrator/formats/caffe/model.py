"""Finding Caffe models, and preparing them for TensorRT's Caffe or ONNX parser."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.data.inputs import InputFiles
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.base import EngineFileName, Model, NativeSource, Route, locate
from orchestrator.formats.caffe.network import CaffeNetwork, CaffeTensor, read_network
from orchestrator.formats.caffe.operations import padded
from orchestrator.formats.caffe.parsers import choose_parser, native_prototxt
from orchestrator.formats.prototxt import read_prototxt
from orchestrator.heads import head_for
from orchestrator.job_format import CaffeSource
from orchestrator.options import (
    MAX_TENSOR_VALUES,
    Layout,
    ModelOptions,
    Options,
    Preprocessing,
    ShapeRange,
    Size,
)
from orchestrator.text import require_file

if TYPE_CHECKING:
    from orchestrator.formats.nms import OutputForm
    from orchestrator.graph.graph import Graph

_BATCH_AXIS_WARNING = (
    "Through ONNX, every tensor gains a batch axis. A program written for the Caffe parser's "
    "engines, whose tensors have 3 dimensions, must be changed to load this one."
)
_CLIP_WARNING = (
    "TensorRT's Caffe parser does not know DetectionOutput's `clip`. Boxes are clipped after NMS "
    "instead of before it, so a few at the image's edge may be kept or dropped differently."
)
_TRANSPOSED_WARNING = (
    "This is the original PNet, which takes its picture transposed. Programs written for "
    "det1_relu do not transpose it, so give them an engine built from that file."
)


@dataclass(frozen=True)
class Convention:
    """What existing programs expect of a well-known network."""

    outputs: tuple[str, ...] = ()
    """In binding order."""
    batch: int | None = None
    preprocessing: Preprocessing | None = None
    layout: Layout | None = None
    engine: str | None = None
    size: Size | None = None


_FACES = Preprocessing(mean=127.5, scale=1 / 128)
GOOGLENET = Convention(("prob",), 1, Preprocessing(color="bgr", mean=(104, 117, 123)), "classes")
# PNet takes nine scales of a frame, stacked into one image.
PNET = Convention(("prob1", "conv4-2"), 1, _FACES, engine="det1", size=Size(384, 710))
RNET = Convention(("prob1", "conv5-2"), 256, _FACES, engine="det2")
ONET = Convention(("prob1", "conv6-2", "conv6-3"), 64, _FACES, engine="det3")

_BY_FILE = {
    f"{convention.engine}{ending}": convention
    for convention in (PNET, RNET, ONET)
    for ending in ("", "_relu")
}

# A prototxt does not say how images are fed, so the well-known SSDs go by their names.
_SSD_BY_NAME = {
    "MobileNet-SSD": Preprocessing(color="bgr", mean=127.5, scale=1 / 127.5),
    r"VGG_\w+_SSD_\w+": Preprocessing(color="bgr", mean=(104, 117, 123)),
}
# OpenCV's face detector has no name. The mean, with its 177, is that of OpenCV's samples.
_RES10_LAYERS = {"data_bn", "conv1_h", "layer_64_1_conv1_h", "layer_512_1_conv1_h"}
_RES10 = Preprocessing(color="bgr", mean=(104, 177, 123))


@dataclass(frozen=True, kw_only=True)
class CaffeModel(Model):
    format = "caffe"

    network: CaffeNetwork
    raw_outputs: bool = False
    warnings: tuple[str, ...] = ()

    def route(self, tensorrt: TensorRTCapabilities, options: Options) -> Route:
        name = choose_parser(self.network, tensorrt, options.route, raw=self.raw_outputs)
        warnings, ssd = self.warnings, self.network.detection_output
        # The ONNX parsers of TensorRT 5 and 6 drop the batch axis, as the Caffe parser does.
        if name == "onnx" and tensorrt.at_least(7) and not options.end_to_end:
            warnings += (_BATCH_AXIS_WARNING,)
        if name == "native" and ssd and ssd.parameters["clip"]:
            warnings += (_CLIP_WARNING,)
        if options.labels and ssd and ssd.parameters["background_label_id"] != 0:
            raise Blocked(
                f"--labels needs class 0 to be the background, and in {self.name} it is not.",
                "Leave out --labels, to judge INT8 against FP32's own detections.",
            )
        return Route(name, tensorrt, for_dla=options.dla is not None, warnings=warnings)

    def graph(self, route: Route) -> Graph:
        form: OutputForm = "operator" if route.tensorrt.at_least(10) else "plugin"
        return self._graph(route.tensorrt.opset, form)

    def reference(self) -> Graph:
        return self._graph(self.reference_opset, "operator")

    def native_source(self, route: Route, scratch: Path) -> NativeSource:
        from orchestrator.formats.caffe.caffemodel import encode_blobs, read_blobs

        prototxt, caffemodel = scratch / "model.prototxt", scratch / "model.caffemodel"
        prototxt.write_text(native_prototxt(self.network), encoding="utf-8")
        caffemodel.write_bytes(encode_blobs(read_blobs(self.files["weights"], self.network)))
        outputs = [tensor.name for tensor in self.network.outputs]
        source = CaffeSource(
            prototxt=f"in/{prototxt.name}",
            caffemodel=f"in/{caffemodel.name}",
            outputs=outputs,
            max_batch=self.settings["batch"],
        )
        files = {path.name: path for path in (prototxt, caffemodel)}
        return NativeSource(source, files, {name: name for name in outputs})

    def describe(self) -> dict[str, Any]:
        layers = self.network.layers
        details = {
            "layers": dict(Counter(layer.kind for layer in layers).most_common()),
            "parameters": sum(math.prod(shape) for layer in layers for shape in layer.blobs),
            "max_batch": self.settings["batch"],
        }
        if ssd := self.network.detection_output:
            details["classes"] = ssd.parameters["num_classes"]
            details["priors"] = ssd.bottoms[2].shape[2] // 4
        return details

    def class_names(self, options: ModelOptions) -> tuple[str, ...]:
        names, ssd = super().class_names(options), self.network.detection_output
        if names and ssd:
            classes = ssd.parameters["num_classes"]
            fewest = classes - (ssd.parameters["background_label_id"] == 0)
            if not fewest <= len(names) <= classes:
                raise InputError(
                    f"{options.names} has {len(names)} names, "
                    f"but {self.name} has {classes} classes, counting any background.",
                    "Write one name a line, for each class.",
                )
        return names

    def _graph(self, opset: int, form: OutputForm) -> Graph:
        from orchestrator.formats.caffe.caffemodel import read_blobs
        from orchestrator.formats.caffe.to_onnx import to_onnx

        blobs = read_blobs(self.files["weights"], self.network)
        form = "raw" if self.raw_outputs else form
        return to_onnx(self.network, blobs, opset, form, dynamic_batch=bool(self.profile))


def load(path: Path, options: ModelOptions, name: str | None = None) -> Model:
    if options.shape:
        raise InputError("--shape is for ONNX models.", "Use --size and --batch.")
    files = InputFiles({"prototxt": path})
    network, convention = _read(path, options.size)
    first_input = network.inputs[0].shape
    batch = options.batch or convention.batch or first_input[0]
    _refuse_oversized(network, batch)
    _check_ssd_options(network, options)
    engine = name or convention.engine or path.stem
    size = {"size": str(Size(first_input[3], first_input[2]))} if len(first_input) == 4 else {}
    is_original_pnet = convention is PNET and any(x.kind == "PReLU" for x in network.layers)
    files.add("weights", _weights_of(path, options))
    return CaffeModel(
        name=engine,
        files=files,
        engine=EngineFileName(engine),
        settings={**size, "batch": batch} | ({"raw_outputs": True} if options.raw_outputs else {}),
        preprocessing=options.preprocessing or convention.preprocessing,
        head=head_for(None if options.raw_outputs else options.layout or convention.layout),
        profile={t.name: _batch_range(t, batch) for t in network.inputs} if batch > 1 else {},
        network=network,
        raw_outputs=options.raw_outputs,
        warnings=(_TRANSPOSED_WARNING,) if is_original_pnet else (),
    )


def find(name: str, folders: Sequence[Path], options: ModelOptions) -> list[Model]:
    if name == "googlenet":
        path = locate(name, folders, ["deploy.prototxt"])
        return [replace(load(path, options), name=name)]
    if name == "mtcnn":
        return _find_mtcnn(folders, options)
    return []


def _find_mtcnn(folders: Sequence[Path], options: ModelOptions) -> list[Model]:
    """--size applies to PNet. RNet and ONet have fixed inputs, and take --batch."""
    if options.weights:
        raise InputError(
            "mtcnn is three networks, so --weights cannot name their weights.",
            "Put each caffemodel beside its prototxt, under the same name.",
        )
    first = locate("mtcnn", folders, ["det1_relu.prototxt", "det1.prototxt"])
    return [
        load(
            first.with_name(first.name.replace("det1", net)),
            options.model_copy(update={"batch" if net == "det1" else "size": None}),
            net,
        )
        for net in ("det1", "det2", "det3")
    ]


def _read(path: Path, size: Size | None) -> tuple[CaffeNetwork, Convention]:
    """A convention applies by the network's or the file's name, provided that the outputs match."""
    root = read_prototxt(path)
    network = read_network(root, size)
    if any(layer.kind == "PriorBox" for layer in network.layers):
        return network, _ssd_convention(network)
    convention = GOOGLENET if network.name.lower() == "googlenet" else _BY_FILE.get(path.stem)
    if not convention or set(convention.outputs) != {tensor.name for tensor in network.outputs}:
        return network, Convention()
    if convention.size and not size:
        network = read_network(root, convention.size)
    outputs = sorted(network.outputs, key=lambda tensor: convention.outputs.index(tensor.name))
    return replace(network, outputs=outputs), convention


def _ssd_convention(network: CaffeNetwork) -> Convention:
    known = (each for name, each in _SSD_BY_NAME.items() if re.fullmatch(name, network.name))
    is_res10 = _RES10_LAYERS.issubset(layer.name for layer in network.layers)
    return Convention(
        batch=1,
        preprocessing=next(known, _RES10 if is_res10 else None),
        layout="ssd" if network.detection_output else None,
    )


def _check_ssd_options(network: CaffeNetwork, options: ModelOptions) -> None:
    if options.batch not in (None, 1) and any(x.kind == "PriorBox" for x in network.layers):
        raise InputError(
            f"{network.path} is an SSD, which is built for batch 1.", "Leave out --batch."
        )
    if not network.detection_output:
        if options.raw_outputs:
            raise InputError(
                f"--raw-outputs does not apply to {network.path}, which has no DetectionOutput.",
                "Leave it out.",
            )
        return
    added = ("boxes", "scores") if options.raw_outputs else ("rows",)
    for layer in network.layers:
        is_replaced = options.raw_outputs and layer is network.detection_output
        for tensor in [*layer.bottoms, *([] if is_replaced else layer.tops)]:
            if tensor.name in added:
                raise InputError(
                    f"{network.locate(layer)} has a blob named {tensor.name!r}, "
                    "which is the name of a tensor that the conversion adds.",
                    "Rename the blob. Weights go by their layers' names, so they still fit.",
                )


def _weights_of(prototxt: Path, options: ModelOptions) -> Path:
    path = options.weights or prototxt.with_suffix(".caffemodel")
    if not options.weights and not path.exists():
        nearby = sorted(prototxt.parent.glob("*.caffemodel"))
        example = f", such as {nearby[0]}" if nearby else ""
        raise InputError(f"{path} does not exist.", f"Name the caffemodel with --weights{example}.")
    require_file(path)
    return path


def _refuse_oversized(network: CaffeNetwork, batch: int) -> None:
    for tensor in [*network.inputs, *(top for layer in network.layers for top in layer.tops)]:
        if batch * math.prod(tensor.shape[1:]) > MAX_TENSOR_VALUES:
            raise InputError(
                f"At a batch of {batch}, {tensor.name!r} has over {MAX_TENSOR_VALUES:,} values.",
                "Use a smaller --batch or --size.",
            )


def _batch_range(tensor: CaffeTensor, batch: int) -> ShapeRange:
    item = padded(tensor.shape)[1:]
    return ShapeRange((1, *item), (batch, *item), (batch, *item))
