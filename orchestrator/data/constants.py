"""The inputs that a model takes beside its images, such as a DETR's `orig_target_sizes`."""

import math
import shlex
from collections.abc import Mapping, Sequence

import numpy as np

from orchestrator.arrays import Tensors
from orchestrator.errors import InputError, suggest
from orchestrator.graph.graph import TensorSpec
from orchestrator.options import Constant, Size

NETWORK_SIZE: Constant = ("width", "height")
_CONVENTIONS: dict[str, Constant] = {
    "pixel_mask": (1,),  # Hugging Face: no pixel is padding.
    "im_shape": ("height", "width"),  # PaddleDetection, as is the next.
    "scale_factor": (1,),
}


def choose_constants(
    inputs: Sequence[TensorSpec], declared: Mapping[str, Constant], image: str | None
) -> dict[str, Constant]:
    """Those `declared`, and if images are fed to the input `image`, one for every other."""
    others = {spec.name: spec for spec in inputs if spec.name != image}
    for name in declared.keys() - others.keys():
        if name == image:
            raise InputError(f"{name!r} takes the images.", "Give --constant another input.")
        raise InputError(f"The model has no input {name!r}.", suggest(name, others))
    constants = dict(declared)
    for name, spec in others.items() if image else ():
        if name in declared:
            continue
        if not (usual := _CONVENTIONS.get(name, NETWORK_SIZE if spec.shape[-1:] == (2,) else ())):
            raise InputError(
                f"Images go to {image!r}, but nothing says what {name!r} takes.",
                f"Give its values, as in --constant {shlex.quote(f'{name}=1')}.",
            )
        constants[name] = usual
    return constants


def resolved(values: Constant, size: Size) -> list[float]:
    return [getattr(size, value) if isinstance(value, str) else value for value in values]


def constant_tensors(
    constants: Mapping[str, Constant],
    inputs: Sequence[TensorSpec],
    shapes: Mapping[str, Sequence[int]],
    size: Size,
) -> Tensors:
    """Each constant's values, repeated to fill its input."""
    tensors = {}
    for spec in (spec for spec in inputs if spec.name in constants):
        values, shape = np.array(resolved(constants[spec.name], size)), tuple(shapes[spec.name])
        if len(values) not in (1, *(math.prod(shape[axis:]) for axis in range(len(shape)))):
            raise InputError(
                f"{len(values)} values do not fill the input {spec.name!r}, "
                f"of {'x'.join(map(str, shape)) or 'one value'}.",
                "Give --constant one value, or those for one image.",
            )
        typed = values.astype(spec.dtype)
        if not np.allclose(typed, values, rtol=1e-3):
            raise InputError(
                f"The input {spec.name!r} is {spec.dtype}, which cannot hold {values.tolist()}.",
                "Give --constant values of that type.",
            )
        tensors[spec.name] = np.resize(typed, shape)
    return tensors
