"""What an INT8 build needs and depends on. Cheap, because a cached build asks too."""

from collections.abc import Callable
from pathlib import Path

from orchestrator.data.image_files import SUFFIXES, list_images
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.base import Model, Route
from orchestrator.options import Options
from orchestrator.values import digest_of

Digest = Callable[[Path], str]
"""The SHA-256 of a file."""


def require_calibration(model: Model, route: Route, options: Options) -> None:
    if not options.calib:
        raise Blocked(
            "INT8 needs calibration data.",
            "Give --calib a folder of 500 or more typical pictures, or a TensorRT cache.",
        )
    if not options.calib.exists():
        raise InputError(f"{options.calib} does not exist.", "Check the path given to --calib.")
    if not model.preprocessing and (options.calib.is_dir() or samples_of(options)):
        raise Blocked(
            f"{model.name} declares no preprocessing, so pictures cannot be fed to it.",
            "Give it a preset or a preprocessing table, or give --calib a TensorRT cache alone.",
        )
    if route.name == "native" and not options.calib.is_dir():
        raise Blocked(
            "The Caffe and UFF parsers name tensors their own way, so a calibration cache cannot "
            f"be checked against {model.name}.",
            "Give --calib a folder of pictures.",
        )
    if options.labels and model.layout in (None, "classes"):
        raise InputError(
            f"--labels holds boxes, but {model.name} is not declared as a detector.",
            "Leave out --labels, or give the model a preset or a layout.",
        )
    if options.labels and not samples_of(options) and not options.calib.is_dir():
        raise InputError("--labels has no pictures to go with.", "Name them with --samples.")


def input_digests(options: Options, digest: Digest) -> dict[str, str]:
    """The content of the calibration data, samples and labels, wherever they are kept."""
    digests = {}
    for role, path in (("calib", options.calib), ("samples", samples_of(options))):
        if path and path.is_dir():
            digests[role] = _digest_of_files(path, list_images(path), digest)
        elif path:
            digests[role] = _digest_of_file(path, digest)
    if options.labels and options.labels.is_dir():
        digests["labels"] = _digest_of_files(options.labels, label_files(options.labels), digest)
    elif options.labels:
        digests["labels"] = _digest_of_file(options.labels, digest)
    return digests


def samples_of(options: Options) -> Path | None:
    """`--samples`, or else the images that lie beside their labels, as darknet keeps them."""
    labels, calib = options.labels, options.calib
    if options.samples or not labels or not labels.is_dir():
        return options.samples
    if calib and calib.is_dir() and calib.resolve().is_relative_to(labels.resolve()):
        return None
    return labels if any(path.suffix.lower() in SUFFIXES for path in labels.rglob("*")) else None


def label_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*.[tT][xX][tT]") if path.is_file())


def _digest_if_readable(path: Path, digest: Digest) -> str:
    """An image that cannot be opened is reported and left out later, so it is no error here."""
    try:
        return digest(path) if path.is_file() else "unreadable"
    except (OSError, InputError):
        return "unreadable"


def _digest_of_file(path: Path, digest: Digest) -> str:
    if not path.is_file():
        raise InputError(f"{path} does not exist.", "Check the path.")
    return digest(path)


def _digest_of_files(folder: Path, files: list[Path], digest: Digest) -> str:
    return digest_of([(str(f.relative_to(folder)), _digest_if_readable(f, digest)) for f in files])
