"""Reading and writing the weights file."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from orchestrator.arrays import Array
from orchestrator.errors import InputError
from orchestrator.formats.caffe.network import CaffeLayer, CaffeNetwork
from orchestrator.formats.caffe.operations import Shape, format_shape
from orchestrator.formats.protobuf import message_class
from orchestrator.graph.graph import PROTOBUF_LIMIT
from orchestrator.text import require_file

Blobs = dict[str, list[Array]]
"""The float32 arrays of each layer that has any, by the layer's name."""

# Packed numbers are taken as bytes, for numpy to view.
_SCHEMA = {
    "Shape": {"dim": (1, "[int64]")},
    "Blob": {
        "num": (1, "int32"),
        "channels": (2, "int32"),
        "height": (3, "int32"),
        "width": (4, "int32"),
        "floats": (5, "[bytes]"),
        "shape": (7, "Shape"),
        "doubles": (8, "[bytes]"),
        "raw_type": (10, "int32"),
        "raw": (12, "bytes"),
    },
    "Layer": {"name": (1, "bytes"), "blobs": (7, "[Blob]")},
    "V1Layer": {"name": (4, "bytes"), "blobs": (6, "[Blob]")},
    "Net": {"v1_layers": (2, "[V1Layer]"), "layers": (100, "[Layer]")},
}
_Net = message_class(_SCHEMA, "Net")
_RAW_TYPES = {0: "<f8", 1: "<f4", 2: "<f2"}  # NVCaffe's, in which OpenCV ships FP16 models.
_WRONG_PAIR = "Use the caffemodel that was trained with this prototxt, at the size it expects."


def read_blobs(path: Path, network: CaffeNetwork) -> Blobs:
    """Read the weights that `network` needs, skipping those of training-only layers."""
    stored = _stored_layers(path)
    blobs = {}
    for layer in network.layers:
        if not layer.blobs:
            continue
        found = stored.get(layer.name.encode(), [])
        if len(found) != len(layer.blobs):
            raise InputError(
                f"{network.locate(layer)} needs {len(layer.blobs)} blobs of weights, "
                f"but {path} has {len(found)} under that name.",
                _WRONG_PAIR,
            )
        subject = f"{path}: a blob of {network.locate(layer)}"
        arrays = [_array(*pair, subject) for pair in zip(found, layer.blobs, strict=True)]
        blobs[layer.name] = _normalised(layer, arrays, subject)
    return blobs


def encode_blobs(blobs: Blobs) -> bytes:
    net = _Net()
    for name, arrays in blobs.items():
        layer = net.layers.add(name=name.encode())
        for array in arrays:
            layer.blobs.add(floats=[array.astype("<f4").tobytes()], shape={"dim": array.shape})
    return bytes(net.SerializeToString())


def _stored_layers(path: Path) -> dict[bytes, Any]:
    if (size := require_file(path)) > PROTOBUF_LIMIT:
        raise InputError(
            f"{path} has {size:,} bytes; a caffemodel has at most {PROTOBUF_LIMIT:,}.",
            "Check that it is the file you meant.",
        )
    try:
        net = _Net.FromString(path.read_bytes())
    except DecodeError as error:
        raise InputError(
            f"{path} is cut short or damaged, or is not a caffemodel.", "Copy or download it again."
        ) from error
    return {layer.name: layer.blobs for layer in (*net.v1_layers, *net.layers) if layer.blobs}


def _array(blob: Any, shape: Shape, subject: str) -> Array:
    # Before blobs had a `shape`, they all had these four dimensions.
    legacy = (blob.num, blob.channels, blob.height, blob.width)
    declared = legacy if any(legacy) else tuple(blob.shape.dim)
    if _without_ones(declared) != _without_ones(shape):
        raise InputError(
            f"{subject} is {format_shape(declared[:9])}, not {format_shape(shape)}.", _WRONG_PAIR
        )
    if blob.raw and blob.raw_type in _RAW_TYPES:
        dtype, raw = np.dtype(_RAW_TYPES[blob.raw_type]), blob.raw
    else:
        dtype = np.dtype("<f8" if blob.doubles else "<f4")
        raw = b"".join(blob.doubles or blob.floats)
    if len(raw) != math.prod(shape) * dtype.itemsize:
        raise InputError(
            f"{subject} has {len(raw) // dtype.itemsize:,} values, not {math.prod(shape):,}.",
            "Save it again from Caffe, with float weights.",
        )
    values = np.frombuffer(raw, dtype).reshape(shape)
    return values.astype(np.promote_types(dtype, np.float32), copy=False)


def _normalised(layer: CaffeLayer, arrays: list[Array], subject: str) -> list[Array]:
    """Convert to finite float32. A batch norm's running sums become its mean and variance."""
    with np.errstate(all="ignore"):
        if layer.kind == "BatchNorm":
            mean, variance, count = arrays
            share = 1 / count if count[0] else count
            arrays = [mean * share, variance * share, np.ones(1)]
            if (arrays[1] + layer.parameters["eps"] <= 0).any():
                raise InputError(f"{subject} holds a variance below zero.", _WRONG_PAIR)
        arrays = [array.astype(np.float32, copy=False) for array in arrays]
    if not all(np.isfinite(array).all() for array in arrays):
        raise InputError(
            f"{subject} holds NaN or infinity.", "Use a snapshot from before training diverged."
        )
    return arrays


def _without_ones(shape: Iterable[int]) -> list[int]:
    return [dim for dim in shape if dim != 1]
