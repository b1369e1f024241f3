"""Reading a prototxt into the network that Caffe would run at test time, with every shape."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.errors import InputError, suggest
from orchestrator.formats.caffe import operations, ssd_operations
from orchestrator.formats.caffe.operations import MAX_RANK, Operation, Shape, format_shape
from orchestrator.formats.prototxt import Block
from orchestrator.options import MAX_BATCH, MAX_TENSOR_VALUES, Size

MAX_LAYERS = 10_000
MAX_BOTTOMS = 1000


class LayerKind(NamedTuple):
    parameter_block: str
    read: Callable[[Block, list[Shape]], Operation]
    """Takes the layer's parameter block and the shapes of its bottoms."""
    min_bottoms: int = 1
    max_bottoms: int = 1
    max_tops: int = 1


KINDS = {
    "BatchNorm": LayerKind("batch_norm_param", operations.batch_norm),
    "Concat": LayerKind("concat_param", operations.concat, 1, MAX_BOTTOMS),
    "Convolution": LayerKind("convolution_param", operations.convolution),
    "Crop": LayerKind("crop_param", operations.crop, 2, 2),
    "Deconvolution": LayerKind(
        "convolution_param", partial(operations.convolution, transposed=True)
    ),
    "DetectionOutput": LayerKind(
        "detection_output_param", ssd_operations.detection_output, 3, 3, max_tops=2
    ),
    "Dropout": LayerKind("dropout_param", operations.unchanged),
    "Eltwise": LayerKind("eltwise_param", operations.eltwise, 2, MAX_BOTTOMS),
    "Flatten": LayerKind("flatten_param", operations.flatten),
    "InnerProduct": LayerKind("inner_product_param", operations.inner_product),
    "LRN": LayerKind("lrn_param", operations.lrn),
    "Normalize": LayerKind("norm_param", operations.normalize),
    "Permute": LayerKind("permute_param", operations.permute),
    "Pooling": LayerKind("pooling_param", operations.pooling),
    "PReLU": LayerKind("prelu_param", operations.prelu),
    "PriorBox": LayerKind("prior_box_param", ssd_operations.prior_box, 2, 2),
    "ReLU": LayerKind("relu_param", operations.relu),
    "Reshape": LayerKind("reshape_param", operations.reshape),
    "Scale": LayerKind("scale_param", operations.scale, 1, 2),
    "Sigmoid": LayerKind("sigmoid_param", operations.unchanged),
    "Slice": LayerKind("slice_param", operations.slice_into, max_tops=MAX_LAYERS),
    "Softmax": LayerKind("softmax_param", operations.softmax),
}

# Fields for training, for choosing among Caffe's own kernels, or for saving and showing results.
_HARMLESS_LAYER_FIELDS = frozenset(
    {"blob_share_mode", "blobs_lr", "loss_weight", "param", "propagate_down", "weight_decay"}
    | {kind.parameter_block for kind in KINDS.values()}
)
_HARMLESS_PARAMETERS = frozenset(
    {"bias_filler", "filler", "weight_filler", "engine", "force_nd_im2col"}
    | {"dropout_ratio", "moving_average_fraction", "stable_prod_grad", "scale_filler"}
    | {"save_output_param", "save_file", "visualize", "visualize_threshold"}
)
# V1 files spell InnerProduct as INNER_PRODUCT.
_V1_NAMES = {re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", name).upper(): name for name in KINDS}


@dataclass(eq=False)
class CaffeTensor:
    """One value of a blob. A layer that works in place gives the blob a new one."""

    name: str
    shape: Shape
    """With the batch that the prototxt declares."""


@dataclass(frozen=True)
class CaffeLayer:
    name: str
    kind: str
    line: int
    bottoms: list[CaffeTensor]
    tops: list[CaffeTensor]
    parameters: dict[str, Any]
    blobs: tuple[Shape, ...]


@dataclass(frozen=True)
class CaffeNetwork:
    path: Path
    name: str
    inputs: list[CaffeTensor]
    layers: list[CaffeLayer]
    outputs: list[CaffeTensor]

    @property
    def detection_output(self) -> CaffeLayer | None:
        return next((layer for layer in self.layers if layer.kind == "DetectionOutput"), None)

    def locate(self, layer: CaffeLayer) -> str:
        return f"layer {layer.name!r} ({self.path}:{layer.line})"

    def prior_boxes(self, detection_output: CaffeLayer) -> list[CaffeLayer]:
        """The PriorBox layers that make its priors, in order."""
        makers = {top: layer for layer in self.layers for top in layer.tops}
        priors = [detection_output.bottoms[2]]
        join = makers.get(priors[0])
        if join and join.kind == "Concat" and join.parameters["axis"] == 2:
            priors = join.bottoms
        if not all(tensor in makers and makers[tensor].kind == "PriorBox" for tensor in priors):
            raise InputError(
                f"{self.locate(detection_output)} has priors that are not supported.",
                "Make its third bottom a PriorBox, or one Concat of them with `axis: 2`.",
            )
        return [makers[tensor] for tensor in priors]


def read_network(root: Block, size: Size | None = None) -> CaffeNetwork:
    """`size` replaces the height and width of the first input."""
    if "layer" in root and "layers" in root:
        raise root.error("`layer` and the older `layers` are mixed", "Use one form.", "layers")
    blocks = root.blocks("layer") or root.blocks("layers")
    if len(blocks) > MAX_LAYERS:
        raise root.error(f"there are more than {MAX_LAYERS:,} layers", "Use a smaller model.")
    builder = _NetworkBuilder(size)
    builder.add_inputs(root, root.texts("input"), _declared_shapes(root))
    stages = set(root.block("state").texts("stage"))
    name = root.text("name")
    root.refuse_others(("force_backward", "debug_info"))
    for block in blocks:
        if _runs_at_test_time(block, stages):
            builder.add_layer(block)
    if not builder.layers:
        raise root.error("no layer computes anything", "Check that this is the deploy prototxt.")
    network = CaffeNetwork(root.path, name, builder.inputs, builder.layers, builder.finish())
    return _with_detections_first(network)


def _with_detections_first(network: CaffeNetwork) -> CaffeNetwork:
    """Check an SSD's ending. A head reads the first output, so the rows go there."""
    if not (first := network.detection_output):
        return network
    for layer in network.layers:
        is_another = layer.kind == first.kind and layer is not first
        if is_another or set(layer.bottoms) & set(first.tops):
            raise InputError(
                f"{network.locate(layer)} follows a DetectionOutput, which is not supported.",
                "Remove it, so that one DetectionOutput ends the network.",
            )
    network.prior_boxes(first)
    others = [tensor for tensor in network.outputs if tensor not in first.tops]
    return replace(network, outputs=[*first.tops, *others])


def _declared_shapes(root: Block) -> list[Shape]:
    dims = root.integers("input_dim", least=1)
    shapes = [operations.read_dims(block, least=1) for block in root.blocks("input_shape")]
    if len(dims) % 4 or (dims and shapes):
        raise root.error("each input needs four `input_dim` or one `input_shape`", key="input_dim")
    return shapes or [tuple(dims[start : start + 4]) for start in range(0, len(dims), 4)]


def _runs_at_test_time(layer: Block, stages: set[str]) -> bool:
    def matches(rule: Block) -> bool:
        conditions = [
            rule.choice("phase", ("TRAIN", "TEST"), "TEST") == "TEST",
            rule.integer("min_level", 0) <= 0,
            rule.integer("max_level", 0) >= 0,
            stages.issuperset(rule.texts("stage")),
            stages.isdisjoint(rule.texts("not_stage")),
        ]
        rule.refuse_others()
        return all(conditions)

    include, exclude = layer.blocks("include"), layer.blocks("exclude")
    if include and exclude:
        raise layer.error("a layer takes `include` or `exclude`, not both", key="exclude")
    return any(map(matches, include)) if include else not any(map(matches, exclude))


class _NetworkBuilder:
    """Connects layers through the names of their blobs."""

    def __init__(self, size: Size | None) -> None:
        self.inputs: list[CaffeTensor] = []
        self.layers: list[CaffeLayer] = []
        self._size = size
        self._blobs: dict[str, CaffeTensor] = {}
        self._unread: dict[str, CaffeTensor] = {}
        self._weighted: set[str] = set()

    def add_inputs(self, block: Block, names: list[str], shapes: list[Shape]) -> None:
        if len(names) != len(shapes):
            raise block.error(
                f"{len(names)} inputs are declared with {len(shapes)} shapes",
                "Give each input a shape.",
                "input",
            )
        for name, shape in zip(names, shapes, strict=True):
            if self._size and not self.inputs:
                if len(shape) != 4:
                    raise block.error(f"{name!r} is not a picture", "Leave out --size.")
                shape = (*shape[:2], self._size.height, self._size.width)
            if len(shape) < 2 or shape[0] > MAX_BATCH:
                raise block.error(f"{name!r} needs a batch of up to {MAX_BATCH}, then other axes")
            if self.inputs and shape[0] != self.inputs[0].shape[0]:
                raise block.error("the inputs differ in batch size", "Give them all the same.")
            self.inputs.append(self._write(block, CaffeTensor(name, shape), name))

    def add_layer(self, block: Block) -> None:
        kind, name = _kind_of(block), block.text("name")
        bottoms, tops = block.texts("bottom"), block.texts("top")
        if kind == "Input":
            shapes = [
                operations.read_dims(s, least=1) for s in block.block("input_param").blocks("shape")
            ]
            self.add_inputs(block, tops, shapes * len(tops) if len(shapes) == 1 else shapes)
            return
        sources = [self._read(block, blob) for blob in bottoms]
        operation = _read_operation(kind, block, [source.shape for source in sources], len(tops))
        block.refuse_others(_HARMLESS_LAYER_FIELDS)
        if kind == "DetectionOutput" and len(tops) == 1:
            tops.append(
                f"{tops[0]}_count" if "keep_count" in (*self._blobs, *tops) else "keep_count"
            )
        if operation.blobs:
            if name in self._weighted:
                raise block.error(f"two layers with weights are named {name!r}", key="name")
            self._weighted.add(name)
        results = [CaffeTensor(*top) for top in zip(tops, operation.tops, strict=True)]
        if kind == "Dropout":
            results = sources
        else:
            parameters, blobs = operation.parameters, operation.blobs
            self.layers.append(
                CaffeLayer(name, kind, block.line, sources, results, parameters, blobs)
            )
        for index, (blob, tensor) in enumerate(zip(tops, results, strict=True)):
            self._write(block, tensor, blob, in_place=bottoms[index : index + 1] == [blob])

    def finish(self) -> list[CaffeTensor]:
        """Give every tensor a unique name, and return those that no layer reads."""
        inputs = set(self.inputs)
        outputs = {tensor: blob for blob, tensor in self._unread.items() if tensor not in inputs}
        taken = {tensor.name for tensor in self.inputs}
        made = [top for layer in reversed(self.layers) for top in layer.tops if top not in outputs]
        # Outputs keep their names, then each blob's last value: programs and caches use those.
        for number, tensor in enumerate([*outputs, *made]):
            name = outputs.get(tensor, tensor.name)
            while name in taken:
                name += f"_{number}"
            tensor.name = name
            taken.add(name)
        return list(outputs)

    def _read(self, block: Block, blob: str) -> CaffeTensor:
        if blob not in self._blobs:
            remedy = suggest(blob[:80], self._blobs) if self._blobs else "Declare the input."
            raise block.error(f"no input or earlier layer makes {blob[:80]!r}", remedy, "bottom")
        self._unread.pop(blob, None)
        return self._blobs[blob]

    def _write(
        self, block: Block, tensor: CaffeTensor, blob: str, *, in_place: bool = False
    ) -> CaffeTensor:
        if not blob or (blob in self._blobs and not in_place):
            raise block.error(f"the blob {blob[:80]!r} needs a name of its own", key="top")
        if min(tensor.shape) < 1:
            raise block.error(
                f"{blob!r} would be empty: the input is too small for this layer",
                "Use a larger --size.",
            )
        if math.prod(tensor.shape) > MAX_TENSOR_VALUES or len(tensor.shape) > MAX_RANK:
            raise block.error(
                f"{blob!r} would be {format_shape(tensor.shape)}; the limits are "
                f"{MAX_TENSOR_VALUES:,} values and {MAX_RANK} dimensions",
                "Use a smaller size.",
            )
        self._blobs[blob] = self._unread[blob] = tensor
        return tensor


def _kind_of(layer: Block) -> str:
    written = layer.text("type")
    name = _V1_NAMES.get(written, written)
    if name not in KINDS and name != "Input":
        raise layer.error(
            f"layer {layer.text('name')[:80]!r} has the type {name[:80]!r}, which is not supported",
            f"Use the model's deploy prototxt. These types are supported: {', '.join(KINDS)}.",
            "type",
        )
    return name


def _read_operation(name: str, layer: Block, bottoms: list[Shape], tops: int) -> Operation:
    kind = KINDS[name]
    if not kind.min_bottoms <= len(bottoms) <= kind.max_bottoms:
        raise layer.error(f"this {name} cannot have {len(bottoms)} bottoms", key="bottom")
    if not 1 <= tops <= kind.max_tops:
        raise layer.error(f"this {name} cannot have {tops} tops", key="top")
    if layer.text("phase") == "TRAIN" and name in ("BatchNorm", "Dropout"):
        raise layer.error(f"`phase: TRAIN` makes a {name} act as in training", key="phase")
    block = layer.block(kind.parameter_block)
    read = partial(operations.slice_into, tops=tops) if name == "Slice" else kind.read
    operation = read(block, bottoms)
    block.refuse_others(_HARMLESS_PARAMETERS)
    return operation
