"""Checking that an engine has the tensors that its model promises."""

from collections.abc import Sequence

from orchestrator.builder_result import Tensor
from orchestrator.checks import Check
from orchestrator.graph.graph import TensorSpec

# Before TensorRT 10, these come out as their 32-bit kin.
_NARROWED = {"int64": "int32", "float64": "float32"}


def compare_bindings(
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    tensors: Sequence[Tensor],
    *,
    implicit_batch: bool,
) -> Check:
    problems = []
    for direction, specs in (("input", inputs), ("output", outputs)):
        found = {tensor.name: tensor for tensor in tensors if tensor.direction == direction}
        if set(found) != {spec.name for spec in specs}:
            wanted = [spec.name for spec in specs]
            problems.append(f"its {direction}s are {list(found)}, not {wanted}")
            continue
        for spec in specs:
            tensor = found[spec.name]
            if not _shapes_agree(spec, tensor, implicit_batch):
                problems.append(f"{spec.name} has the shape {tensor.shape}, not {spec.shape}")
            if tensor.dtype not in (spec.dtype, _NARROWED.get(spec.dtype)) and not implicit_batch:
                problems.append(f"{spec.name} is {tensor.dtype}, not {spec.dtype}")
    return Check.judged("; ".join(problems) or None, tensors=len(tensors))


def _shapes_agree(spec: TensorSpec, tensor: Tensor, implicit_batch: bool) -> bool:
    if implicit_batch:  # Caffe's and UFF's parsers pad every shape to three dimensions with ones.
        wanted = [size for size in spec.shape[1:] if size != 1]
        return None in wanted or wanted == [size for size in tensor.shape if size != 1]
    if not spec.shape:  # A file need not state an output's rank.
        return True
    return len(spec.shape) == len(tensor.shape) and all(
        size in (None, actual) or (actual == -1 and tensor.direction == "output")
        for size, actual in zip(spec.shape, tensor.shape, strict=True)
    )
