"""numpy for modules that a cached build imports: `np` loads it on first use."""

from orchestrate_runtime.arrays import Array, Tensors, item_of, np

__all__ = ["Array", "Tensors", "item_of", "np"]
