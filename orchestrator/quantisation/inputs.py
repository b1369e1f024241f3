"""What an INT8 build needs and depends on. Cheap, because a cached build asks too."""

from pathlib import Path

from orchestrator.data.files import SUFFIXES, content_digest, label_files
from orchestrator.errors import Blocked, InputError
from orchestrator.files import Digest
from orchestrator.formats.base import Model, Route
from orchestrator.options import Options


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
    if options.labels and not model.head.is_detector:
        raise InputError(
            f"--labels holds boxes, but {model.name} is not declared as a detector.",
            "Leave out --labels, or give the model a preset or a layout.",
        )
    if options.labels and not samples_of(options) and not options.calib.is_dir():
        raise InputError("--labels has no pictures to go with.", "Name them with --samples.")


def input_digests(options: Options, digest: Digest) -> dict[str, str]:
    """Hash the calibration data, samples and labels."""
    images = {"calib": options.calib, "samples": samples_of(options)}
    digests = {role: content_digest(path, digest) for role, path in images.items() if path}
    if options.labels:
        digests["labels"] = content_digest(options.labels, digest, label_files)
    return digests


def samples_of(options: Options) -> Path | None:
    """`--samples`, or else the images that lie beside their labels, as darknet keeps them."""
    labels, calib = options.labels, options.calib
    if options.samples or not labels or not labels.is_dir():
        return options.samples
    if calib and calib.is_dir() and calib.resolve().is_relative_to(labels.resolve()):
        return None
    return labels if any(path.suffix.lower() in SUFFIXES for path in labels.rglob("*")) else None
