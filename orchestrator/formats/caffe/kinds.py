"""The layer types that are supported, and how each is read."""

import re
from functools import partial
from typing import NamedTuple

from orchestrator.formats.caffe import arithmetic, shaping, spatial
from orchestrator.formats.caffe.operation import Operation, Reader, Shape
from orchestrator.formats.prototxt import Block

MAX_BOTTOMS = 1000


class Kind(NamedTuple):
    parameter_block: str
    read: Reader
    min_bottoms: int = 1
    max_bottoms: int = 1


KINDS = {
    "BatchNorm": Kind("batch_norm_param", arithmetic.batch_norm),
    "Concat": Kind("concat_param", shaping.concat, 1, MAX_BOTTOMS),
    "Convolution": Kind("convolution_param", spatial.convolution),
    "Crop": Kind("crop_param", shaping.crop, 2, 2),
    "Deconvolution": Kind("convolution_param", spatial.deconvolution),
    "Dropout": Kind("dropout_param", arithmetic.unchanged),
    "Eltwise": Kind("eltwise_param", arithmetic.eltwise, 2, MAX_BOTTOMS),
    "Flatten": Kind("flatten_param", shaping.flatten),
    "InnerProduct": Kind("inner_product_param", arithmetic.inner_product),
    "LRN": Kind("lrn_param", spatial.lrn),
    "Permute": Kind("permute_param", shaping.permute),
    "Pooling": Kind("pooling_param", spatial.pooling),
    "PReLU": Kind("prelu_param", arithmetic.prelu),
    "ReLU": Kind("relu_param", arithmetic.relu),
    "Reshape": Kind("reshape_param", shaping.reshape),
    "Scale": Kind("scale_param", arithmetic.scale, 1, 2),
    "Sigmoid": Kind("sigmoid_param", arithmetic.unchanged),
    "Slice": Kind("slice_param", shaping.slice_into),
    "Softmax": Kind("softmax_param", arithmetic.softmax),
}

# Fields for training, or for choosing among Caffe's own kernels.
HARMLESS_IN_A_LAYER = frozenset(
    {"blob_share_mode", "blobs_lr", "loss_weight", "param", "propagate_down", "weight_decay"}
    | {kind.parameter_block for kind in KINDS.values()}
)
_HARMLESS_PARAMETERS = frozenset(
    {"bias_filler", "filler", "weight_filler", "engine", "force_nd_im2col"}
    | {"dropout_ratio", "moving_average_fraction", "stable_prod_grad"}
)
# V1 files spell InnerProduct as INNER_PRODUCT.
_V1_NAMES = {re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", name).upper(): name for name in KINDS}


def kind_of(layer: Block) -> str:
    written = layer.text("type")
    name = _V1_NAMES.get(written, written)
    if name not in KINDS and name != "Input":
        raise layer.error(
            f"layer {layer.text('name')[:80]!r} has the type {name[:80]!r}, which is not supported",
            f"Use the model's deploy prototxt. These types are supported: {', '.join(KINDS)}.",
            "type",
        )
    return name


def read_operation(name: str, layer: Block, bottoms: list[Shape], tops: int) -> Operation:
    kind = KINDS[name]
    if not kind.min_bottoms <= len(bottoms) <= kind.max_bottoms:
        raise layer.error(f"this {name} cannot have {len(bottoms)} bottoms", key="bottom")
    if tops == 0 or (tops > 1 and name != "Slice"):
        raise layer.error(f"this {name} cannot have {tops} tops", key="top")
    if layer.text("phase") == "TRAIN" and name in ("BatchNorm", "Dropout"):
        raise layer.error(f"`phase: TRAIN` makes a {name} act as in training", key="phase")
    block = layer.block(kind.parameter_block)
    read = partial(shaping.slice_into, tops=tops) if name == "Slice" else kind.read
    operation = read(block, bottoms)
    block.refuse_others(_HARMLESS_PARAMETERS)
    return operation
