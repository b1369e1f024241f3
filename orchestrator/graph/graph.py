"""An ONNX graph whose large tensors stay on disk until it is written, one at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper, numpy_helper

from orchestrator.arrays import Array
from orchestrator.files import replacing

Shape = tuple[int | None, ...]

PROTOBUF_LIMIT = 2**31 - 1
STANDARD_DOMAINS = ("", "ai.onnx")
ONNX_ERRORS = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    RuntimeError,
    ValueError,
)
_SMALL_TENSOR_VALUES = 256
_MODEL_GRAPH, _GRAPH_INITIALIZER, _TENSOR_RAW_DATA = 7, 5, 9  # protobuf field numbers


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    read: Callable[[], Array]
    dtype: np.dtype[Any] = field(default_factory=lambda: np.dtype(np.float32))

    @classmethod
    def of(cls, array: Array) -> Weight:
        return cls(array.shape, lambda: array, array.dtype)

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class TensorSpec:
    """An input or output; `None` is a dynamic dimension."""

    name: str
    shape: Shape
    dtype: str


@dataclass(frozen=True)
class Graph:
    proto: onnx.ModelProto
    """Nodes and small constants."""
    weights: dict[str, Weight] = field(default_factory=dict)
    """The initializers that `proto` leaves out."""
    fp32_tensors: frozenset[str] = frozenset()
    """Outputs of the nodes that must compute in FP32 at any precision, such as a box decode."""
    plugin_tail: dict[str, Any] | None = None
    """Plugins that the builder appends to the outputs: the `tail` of job.json's source."""

    @classmethod
    def from_proto(cls, proto: onnx.ModelProto) -> Graph:
        """Take over a whole model, moving its large float tensors into `weights`."""
        tensors = proto.graph.initializer
        large = filter(is_large_float, tensors)
        weights = {tensor.name: Weight.of(numpy_helper.to_array(tensor)) for tensor in large}
        set_items(tensors, [tensor for tensor in tensors if tensor.name not in weights])
        return cls(proto, weights)

    @property
    def opset(self) -> int:
        return opset_of(self.proto)

    @property
    def inputs(self) -> list[TensorSpec]:
        constants = {tensor.name for tensor in self.proto.graph.initializer} | set(self.weights)
        return [spec_of(value) for value in self.proto.graph.input if value.name not in constants]

    @property
    def outputs(self) -> list[TensorSpec]:
        return [spec_of(value) for value in self.proto.graph.output]

    @property
    def item_shapes(self) -> dict[str, list[int]]:
        """Each output's shape for one item of the batch, with -1 for an unknown length."""
        return {spec.name: [side or -1 for side in spec.shape[1:]] for spec in self.outputs}

    def to_proto(self) -> onnx.ModelProto:
        """The whole model in memory."""
        model = copy_of(self.proto)
        for name, weight in self.weights.items():
            model.graph.initializer.append(numpy_helper.from_array(weight.read(), name))
        return model

    def without_weights(self) -> onnx.ModelProto:
        """The model with its weights as inputs, which is all that shape inference needs."""
        model = copy_of(self.proto)
        declared = {value.name for value in model.graph.input}
        model.graph.input.extend(
            helper.make_tensor_value_info(name, _onnx_type(weight), weight.shape)
            for name, weight in self.weights.items()
            if name not in declared
        )
        return model

    def infer_values(self, *, data_prop: bool = False) -> list[onnx.ValueInfoProto]:
        """The type and shape of each tensor, as far as ONNX can infer them."""
        inferred = onnx.shape_inference.infer_shapes(
            self.without_weights(), data_prop=data_prop
        ).graph
        return [*inferred.input, *inferred.value_info, *inferred.output]

    def save(self, path: Path, *, limit: int = PROTOBUF_LIMIT) -> list[Path]:
        """Write the model and return its files. Past protobuf's limit, weights get their own."""
        headers = {name: _initializer_header(name, w) for name, w in self.weights.items()}
        weight_bytes = sum(len(headers[name]) + w.size_bytes for name, w in self.weights.items())
        if self.proto.ByteSize() + weight_bytes + 16 > limit:
            return self._save_with_external_data(path)
        shell = copy_of(self.proto)
        nodes = shell.graph.SerializeToString()
        shell.ClearField("graph")
        # Every size is known from the shapes, so the message is framed by hand and streamed.
        with replacing(path) as stream:
            stream.write(shell.SerializeToString())
            stream.write(_field_header(_MODEL_GRAPH, len(nodes) + weight_bytes) + nodes)
            for name, weight in self.weights.items():
                stream.write(headers[name])
                _write_values(stream, weight)
        return [path]

    def _save_with_external_data(self, path: Path) -> list[Path]:
        model = copy_of(self.proto)
        data_path = path.with_name(path.name + ".data")
        with replacing(data_path) as stream:
            for name, weight in self.weights.items():
                tensor = model.graph.initializer.add(
                    name=name, dims=weight.shape, data_type=_onnx_type(weight)
                )
                tensor.data_location = onnx.TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value=data_path.name)
                tensor.external_data.add(key="offset", value=str(stream.tell()))
                tensor.external_data.add(key="length", value=str(weight.size_bytes))
                _write_values(stream, weight)
        with replacing(path) as stream:
            stream.write(model.SerializeToString())
        return [path, data_path]


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def set_items(repeated: Any, items: Sequence[Any]) -> None:
    """Replace the contents of a repeated protobuf field, which cannot be assigned to."""
    del repeated[:]
    repeated.extend(items)


def is_large_float(tensor: onnx.TensorProto) -> bool:
    is_float = tensor.data_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
    return is_float and math.prod(tensor.dims) > _SMALL_TENSOR_VALUES


def is_large_weight(weight: Weight) -> bool:
    """Whether a computed constant is of the kind that `Graph.weights` holds."""
    return is_large_float(onnx.TensorProto(dims=weight.shape, data_type=_onnx_type(weight)))


def opset_of(model: onnx.ModelProto) -> int:
    return next((i.version for i in model.opset_import if i.domain in STANDARD_DOMAINS), 0)


def spec_of(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    return TensorSpec(value.name, shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type).name)


def _onnx_type(weight: Weight) -> int:
    return int(helper.np_dtype_to_tensor_dtype(weight.dtype))


def _write_values(stream: BinaryIO, weight: Weight) -> None:
    stream.write(np.ascontiguousarray(weight.read(), weight.dtype).reshape(weight.shape).data)


def _initializer_header(name: str, weight: Weight) -> bytes:
    """All of an initializer's encoding that comes before its values."""
    tensor = onnx.TensorProto(name=name, dims=weight.shape, data_type=_onnx_type(weight))
    start: bytes = tensor.SerializeToString() + _field_header(_TENSOR_RAW_DATA, weight.size_bytes)
    return _field_header(_GRAPH_INITIALIZER, len(start) + weight.size_bytes) + start


def _field_header(number: int, length: int) -> bytes:
    """The tag and varint length of a length-delimited protobuf field."""
    header = bytearray([number << 3 | 2])
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length])
