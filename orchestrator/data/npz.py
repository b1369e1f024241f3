"""The .npz files that carry tensors to and from a job."""

import zipfile
import zlib
from pathlib import Path
from typing import BinaryIO

import numpy as np

from orchestrator.arrays import Tensors
from orchestrator.errors import BuildFailed

MAX_UNPACKED_BYTES = 4 << 30
_FAULTS = (OSError, ValueError, TypeError, EOFError, MemoryError, RuntimeError, OverflowError)


def write_tensors(file: Path | BinaryIO, tensors: Tensors) -> None:
    # np.savez takes names as keywords, so it fails on a tensor that is called `file`.
    with zipfile.ZipFile(file, "w") as archive:
        for name, values in tensors.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, values, allow_pickle=False)


def read_tensors(path: Path) -> Tensors:
    """Read a file from a device, refusing pickles and anything too large."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            if sum(member.file_size for member in archive.zip.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError("it is too large")
            tensors = {name: np.asarray(archive[name]) for name in archive.files}
        if any(values.dtype.kind not in "biuf" for values in tensors.values()):
            raise ValueError("it holds something other than numbers")
    except (*_FAULTS, zipfile.BadZipFile, zlib.error) as error:
        raise BuildFailed(
            f"The builder's {path.name} cannot be read: {error}.", "Run the command again."
        ) from error
    return tensors


def read_outputs(out: Path, feed: int) -> Tensors:
    return read_tensors(out / f"outputs-{feed}.npz")
