"""Finding image files, which needs no image library."""

import os
from collections.abc import Iterator
from pathlib import Path

from orchestrator.errors import InputError

SUFFIXES = (".jpg", ".jpeg", ".png")


def list_images(folder: Path) -> list[Path]:
    """The JPEG and PNG files at any depth, hidden ones aside, in the same order everywhere."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.", "Name a folder of JPEG or PNG files.")
    found = [path for path in _files_in(folder) if path.suffix.lower() in SUFFIXES]
    if not found:
        raise InputError(f"{folder} holds no JPEG or PNG file.", "Name a folder of pictures.")
    return sorted(found, key=lambda path: path.relative_to(folder).parts)


def _files_in(folder: Path) -> Iterator[Path]:
    """Linked folders are entered too, each once. A broken link stays, so that it is reported."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in files if not name.startswith("."))
        yield from (path for path in paths if path.is_file() or not path.exists())
