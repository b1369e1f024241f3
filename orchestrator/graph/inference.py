"""The types of one node's outputs, and whether its inputs' shapes fit it.

ONNX infers most of them. It overlooks some misfits, and loses the fixed axes of a shape that has
a dynamic one, so those rules are here.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto, defs, helper, numpy_helper

from orchestrator.arrays import Array
from orchestrator.graph.graph import ONNX_ERRORS
from orchestrator.graph.topology import attributes_of

Dims = tuple[int | str, ...]
"""A string is a symbol: axes with the same one are equal. `UNKNOWN` equals nothing."""

UNKNOWN = ""
_MAX_PARAMETER_VALUES = 64
_FLOAT_PARAMETERS = ("OneHot", "Range", "Resize", "Upsample")
"""The operators whose output shape depends on the values of a float input."""
_WINDOWED = ("AveragePool", "Conv", "LpPool", "MaxPool")
_MISFITS = re.compile(
    "Incompatible dimensions|Can't merge shape info|must be 1 instead of"
    "|sum of 'split'|not evenly splittable|less than the requested k"
)
"""ONNX's words for a misfit in: a broadcast or MatMul, Concat, Squeeze, Split (two) and TopK."""


class Misfit(Exception):
    """A node cannot run on its inputs. The text continues "its Reshape 'name' ..."."""


class TensorType(NamedTuple):
    element: int
    dims: Dims | None

    @classmethod
    def of(cls, proto: onnx.TypeProto) -> TensorType | None:
        if not (tensor := proto.tensor_type).elem_type:
            return None
        dims = (d.dim_value if d.HasField("dim_value") else d.dim_param for d in tensor.shape.dim)
        return cls(tensor.elem_type, tuple(dims) if tensor.HasField("shape") else None)

    @property
    def dtype(self) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self.element)

    @property
    def is_static(self) -> bool:
        return self.dims is not None and str not in map(type, self.dims)

    @property
    def shape(self) -> tuple[int, ...]:
        """The dims of a static type."""
        return cast(tuple[int, ...], self.dims)

    def to_proto(self) -> onnx.TypeProto:
        return helper.make_tensor_type_proto(self.element, self.dims)


def format_dims(dims: Sequence[int | str | None]) -> str:
    return "x".join(str(size) if isinstance(size, int) else "?" for size in dims) or "a scalar"


def infer_outputs(
    node: NodeProto, types: Sequence[TensorType | None], values: Sequence[Array | None], opset: int
) -> Sequence[TensorType | None]:
    """Raises `Misfit`. An input that is left out has no type, and one not known has no values."""
    op, first = node.op_type, types[0] if types else None
    if first and first.dims is not None and op in _CHECKS:
        _CHECKS[op](node, [each and each.dims for each in types], values)
    if first and op in _SHAPE_RULES and (output := _infer_by_rule(node, first, values)):
        return [output]
    if op == "Range":  # Runtimes take a vector of one value for a scalar, and ONNX does not.
        types = [t._replace(dims=()) if t and t.dims == (1,) else t for t in types]
    outputs = _infer_in_onnx(
        op,
        opset,
        tuple(attribute.SerializeToString() for attribute in node.attribute),
        tuple(zip(types, (_parameter(op, each) for each in values), strict=True)),
        len(node.output),
    )
    smallest = 1 if op in _WINDOWED else 0
    for dims in (output.dims for output in outputs if output and output.dims):
        if any(isinstance(size, int) and size < smallest for size in dims[2 * smallest :]):
            raise Misfit(f"would give {format_dims(dims)}, as its input is too small")
    return outputs


def _infer_by_rule(
    node: NodeProto, source: TensorType, values: Sequence[Array | None]
) -> TensorType | None:
    last = max(position for position, name in enumerate(node.input) if name)
    if not last or (target := values[last]) is None or target.ndim != 1:
        return None
    is_scales = node.op_type in ("Resize", "Upsample") and last < 3
    if target.dtype.kind not in ("f" if is_scales else "iO"):
        return None
    rule = _scale if is_scales else _SHAPE_RULES[node.op_type]
    return rule(node, source, tuple(target.tolist()))


def _parameter(op: str, values: Array | None) -> tuple[Any, ...] | None:
    """An input's values, if they could decide a shape."""
    if values is None or values.size > _MAX_PARAMETER_VALUES:
        return None
    can_decide = values.dtype.kind == "i" or (op in _FLOAT_PARAMETERS and values.dtype != object)
    return tuple(values.ravel().tolist()) if can_decide else None


@lru_cache(maxsize=4096)
def _infer_in_onnx(
    op: str,
    opset: int,
    attributes: tuple[bytes, ...],
    inputs: tuple[tuple[TensorType | None, tuple[Any, ...] | None], ...],
    output_count: int,
) -> tuple[TensorType | None, ...]:
    """The node comes without its names, so that a network's repeated blocks share the answers."""
    names = [f"input {n}" if kind else "" for n, (kind, _) in enumerate(inputs)]
    node = helper.make_node(op, names, [f"output {n}" for n in range(output_count)])
    node.attribute.extend(map(AttributeProto.FromString, attributes))
    types, data = {}, {}
    for name, (kind, values) in zip(names, inputs, strict=True):
        if kind:
            types[name] = kind.to_proto()
        if kind and values is not None:
            data[name] = numpy_helper.from_array(np.array(values, kind.dtype).reshape(kind.shape))
    if op in _WINDOWED:  # Before opset 22, ONNX counts a last window that no runtime computes.
        opset = max(opset, 22)
    try:
        found = onnx.shape_inference.infer_node_outputs(
            defs.get_schema(op, opset),
            node,
            types,
            data,
            opset_imports=[helper.make_opsetid("", opset)],
        )
    except ONNX_ERRORS as error:
        shapes = [kind.dims for kind, _ in inputs if kind and kind.dims is not None]
        # TensorRT forgives other faults, such as mixed integer types, and skips empty tensors.
        if not _MISFITS.search(str(error)) or any(0 in dims for dims in shapes):
            return (None,) * output_count
        raise Misfit(f"cannot take {' and '.join(map(format_dims, shapes))}") from error
    return tuple(TensorType.of(found[name]) if name in found else None for name in node.output)


def _reshape(node: NodeProto, source: TensorType, target: Dims) -> TensorType | None:
    if source.dims is None:
        return None
    misfit = Misfit(f"cannot turn {format_dims(source.dims)} into {format_dims(target)}")
    if 0 in target and not attributes_of(node).get("allowzero"):
        if 0 in target[len(source.dims) :]:
            raise misfit
        target = tuple(size or source.dims[axis] for axis, size in enumerate(target))
    have, have_symbols = _volume(source.dims)
    want, want_symbols = _volume([size for size in target if size != -1])
    rest: int | str = UNKNOWN
    if have_symbols == want_symbols and want:
        rest, remainder = divmod(have, want)
        # A symbol may stand for 0, at which any shape fits.
        if not have_symbols and (remainder or (rest != 1 and -1 not in target)):
            raise misfit
    elif have == want and not want_symbols and have_symbols.total() == 1:
        [rest] = have_symbols
    return source._replace(dims=tuple(rest if size == -1 else size for size in target))


def _volume(dims: Sequence[int | str]) -> tuple[int, Counter[str]]:
    """A number of values, as a factor and the symbols that it is multiplied by."""
    factor = math.prod(size for size in dims if isinstance(size, int))
    return factor, Counter(size for size in dims if isinstance(size, str))


def _expand(_: NodeProto, source: TensorType, target: Dims) -> TensorType | None:
    if any(isinstance(size, int) and size < 0 for size in target):
        return None
    operands = ((TensorType(onnx.TensorProto.FLOAT, dims), None) for dims in (source.dims, target))
    [broadcast] = _infer_in_onnx("Add", 13, (), tuple(operands), 1)
    return broadcast and source._replace(dims=broadcast.dims)


def _resize(node: NodeProto, source: TensorType, sizes: Dims) -> TensorType | None:
    attributes = attributes_of(node)
    is_stretched = attributes.get("keep_aspect_ratio_policy", b"stretch") == b"stretch"
    return (
        source._replace(dims=sizes) if sizes and is_stretched and "axes" not in attributes else None
    )


def _scale(node: NodeProto, source: TensorType, scales: Sequence[Any]) -> TensorType | None:
    """Runtimes multiply in FP32, where 10 x 0.7 is 7. ONNX does it in FP64, and gets 6."""
    if len(source.dims or ()) != len(scales) or "axes" in attributes_of(node):
        return None
    dims: list[int | str] = []
    for size, scale in zip(source.dims or (), scales, strict=True):
        if isinstance(size, int) and math.isfinite(scale):
            dims.append(int(np.float32(size) * np.float32(scale)))
        else:
            dims.append(size if scale == 1 else UNKNOWN)
    return source._replace(dims=tuple(dims))


_SHAPE_RULES: dict[str, Callable[[NodeProto, TensorType, Dims], TensorType | None]] = {
    "Expand": _expand,
    "Reshape": _reshape,
    "Resize": _resize,
    "Upsample": _scale,
}
"""For the operators whose last input gives the output's shape."""


def _differ(one: int | str, other: int | str) -> bool:
    return isinstance(one, int) and isinstance(other, int) and one != other


def _check_gemm(node: NodeProto, dims: Sequence[Any], _: object) -> None:
    (left, right), flags = dims[:2], attributes_of(node)
    are_matrices = right and len(left) == len(right) == 2
    if are_matrices and _differ(left[not flags.get("transA")], right[bool(flags.get("transB"))]):
        raise Misfit(f"cannot multiply {format_dims(left)} by {format_dims(right)}")


def _check_conv(node: NodeProto, dims: Sequence[Any], _: object) -> None:
    source, kernel = dims[:2]
    if source[1:] and kernel and kernel[1:] and isinstance(kernel[1], int):
        channels = kernel[1] * attributes_of(node).get("group", 1)
        if _differ(source[1], channels):
            raise Misfit(f"takes {channels} channels, and gets {format_dims(source)}")


def _check_gather(node: NodeProto, dims: Sequence[Any], values: Sequence[Array | None]) -> None:
    axis, indices = attributes_of(node).get("axis", 0), values[1]
    if indices is None or indices.dtype.kind != "i" or not -len(dims[0]) <= axis < len(dims[0]):
        return
    if isinstance(size := dims[0][axis], int) and ((indices >= size) | (indices < -size)).any():
        raise Misfit(f"reads past the end of {format_dims(dims[0])}")


def _check_blocks(node: NodeProto, dims: Sequence[Any], _: object) -> None:
    block = attributes_of(node).get("blocksize") or 1
    if any(isinstance(size, int) and size % block for size in dims[0][2:]):
        raise Misfit(f"cannot cut {format_dims(dims[0])} into blocks of {block}")


def _check_gain(_: NodeProto, dims: Sequence[Any], __: object) -> None:
    source, gain = dims[:2]
    pairs = zip(reversed(source), reversed(gain or ()), strict=False)
    # TensorRT also takes a gain that has the normalised axes flattened.
    is_flat = gain and any(_volume(source[n:]) == _volume(gain) for n in range(len(source)))
    if not is_flat and any(size != 1 and _differ(axis, size) for axis, size in pairs):
        raise Misfit(f"cannot scale {format_dims(source)} by {format_dims(gain)}")


_CHECKS: dict[str, Callable[[NodeProto, Sequence[Any], Sequence[Array | None]], None]] = {
    "Conv": _check_conv,
    "Gather": _check_gather,
    "Gemm": _check_gemm,
    "LayerNormalization": _check_gain,
    "SpaceToDepth": _check_blocks,
}
