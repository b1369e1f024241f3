"""What a model's outputs mean. Only this package knows one output layout from another.

Each name in `options.Layout` has a module here, whose `HEAD` handles that layout.
"""

from importlib import import_module
from typing import get_args

from orchestrator.heads.base import Head
from orchestrator.options import Layout, Preset

HEADS: dict[str, Head] = {
    layout: import_module(f"{__name__}.{layout}").HEAD for layout in get_args(Layout)
}
RAW = Head()


def head_for(layout: str | None) -> Head:
    """With no layout, or one from a later version's manifest, the outputs are plain tensors."""
    return HEADS.get(layout or "", RAW)


def head_of_preset(preset: Preset) -> Head:
    return next(head for head in HEADS.values() if preset in head.presets)
