"""numpy, loaded on first use, and the names of its types.

`orchestrate` imports this package too, and loading numpy would be a fifth of a cached build's time.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any, Dict, Tuple

__all__ = ["Array", "Shape", "Tensors", "item_of", "np"]


class _LazyNumpy:
    def __getattr__(self, name: str) -> Any:
        member = getattr(import_module("numpy"), name)
        setattr(self, name, member)
        return member


if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:
    np, Array = _LazyNumpy(), Any

Shape = Tuple[int, ...]
Tensors = Dict[str, Array]


def item_of(outputs: Tensors, index: int, batch: int) -> Tensors:
    """One image's outputs. An output with no batch axis is the same for each image."""
    return {k: v[index] if v.shape[:1] == (batch,) else v for k, v in outputs.items()}
