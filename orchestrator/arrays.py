"""numpy for modules that a cached build imports, and the names of its types.

Importing numpy would be a fifth of a cached build's time, so `np` loads it on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["Array", "Tensors", "item_of", "np"]


class _LazyNumpy:
    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("numpy"), name)


if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:
    np, Array = _LazyNumpy(), Any

Tensors = dict[str, Array]


def item_of(outputs: Tensors, index: int, batch: int) -> Tensors:
    """One image's outputs. An output with no batch axis is the same for each image."""
    return {k: v[index] if v.shape[:1] == (batch,) else v for k, v in outputs.items()}
