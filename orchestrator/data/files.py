"""Finding and hashing image files, and reading class names. None of it needs numpy or OpenCV."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.files import Digest
from orchestrator.options import Options
from orchestrator.text import read_text
from orchestrator.values import digest_of

SUFFIXES = (".jpg", ".jpeg", ".png")
MAX_SAMPLES = 16

Listing = Callable[[Path], list[Path]]


def list_images(folder: Path) -> list[Path]:
    """The JPEG and PNG files at any depth, hidden ones aside, in the same order everywhere."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.", "Name a folder of JPEG or PNG files.")
    found = [path for path in _files_in(folder) if path.suffix.lower() in SUFFIXES]
    if not found:
        raise InputError(f"{folder} holds no JPEG or PNG file.", "Name a folder of pictures.")
    return sorted(found, key=lambda path: path.relative_to(folder).parts)


def _files_in(folder: Path) -> Iterator[Path]:
    """Follow links to folders, each once. Keep a broken link, so that it is reported later."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in files if not name.startswith("."))
        yield from (path for path in paths if path.is_file() or not path.exists())


def read_names(path: Path) -> tuple[str, ...]:
    if not (text := read_text(path).strip()):
        raise InputError(f"{path} is empty.", "Write one name a line.")
    return tuple(line.strip() for line in text.split("\n"))


def label_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*.[tT][xX][tT]") if path.is_file())


def spread_samples(images: list[Path]) -> list[Path]:
    """The few samples that the verifier runs, from all through the folder."""
    return images[:: -(-len(images) // MAX_SAMPLES)]


@dataclass(frozen=True)
class DataSource:
    """A file, or the files that `listing` finds in a folder."""

    path: Path
    listing: Listing = list_images
    used: Callable[[list[Path]], list[Path]] = list
    """Picks the files that a build reads. All of them count in the hash."""

    def digest(self, digest: Digest) -> str:
        """Hash the content, wherever it is."""
        path = self.path
        if path.is_dir():
            files = self.listing(path)
            return digest_of([(str(f.relative_to(path)), _if_readable(f, digest)) for f in files])
        if not path.is_file():
            raise InputError(f"{path} does not exist.", "Check the path.")
        return digest(path)


def _if_readable(path: Path, digest: Digest) -> str:
    """An image that cannot be opened is reported and left out later, so it is no error here."""
    try:
        return digest(path) if path.is_file() else "unreadable"
    except (OSError, InputError):
        return "unreadable"


def samples_of(options: Options) -> Path | None:
    """`--samples`, or else the images that lie beside their labels, as darknet keeps them."""
    labels, calib = options.labels, options.calib
    if options.samples or not labels or not labels.is_dir():
        return options.samples
    if calib and calib.is_dir() and calib.resolve().is_relative_to(labels.resolve()):
        return None
    return labels if any(path.suffix.lower() in SUFFIXES for path in labels.rglob("*")) else None
