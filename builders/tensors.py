"""Descriptions of an engine's tensors, and files of their values."""

import io
import zipfile
from pathlib import Path
from typing import Any, Dict

import numpy as np

from orchestrate_runtime.arrays import Tensors
from orchestrate_runtime.execution import Binding


def describe(tensor: Binding) -> Dict[str, Any]:
    return {
        "name": tensor.name,
        "direction": "input" if tensor.is_input else "output",
        "dtype": tensor.dtype,
        "shape": list(tensor.shape),
    }


def load_tensors(path: str) -> Tensors:
    with np.load(path) as archive:
        return {name: archive[name] for name in archive.files}


def save_tensors(path: Path, arrays: Tensors) -> None:
    """As `np.savez`, which cannot take a tensor called `file`."""
    with zipfile.ZipFile(str(path), "w") as archive:
        for name, array in arrays.items():
            content = io.BytesIO()
            np.save(content, array)
            # A bare name would be dated by the clock, and ZIP refuses a board's 1970.
            archive.writestr(zipfile.ZipInfo(name + ".npy"), content.getvalue())
