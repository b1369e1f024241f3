"""The user's images and labels: read, checked, and split into three sets.

The calibration set gives the scales, the tuning set picks the layers to pin in FP16, and the
validation set measures the engine's accuracy. Validation images are used for nothing else.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.arrays import Tensors, np
from orchestrator.data.batches import Batcher
from orchestrator.data.categories import ModelClasses
from orchestrator.data.files import list_images, samples_of
from orchestrator.data.labels import read_labels
from orchestrator.errors import Blocked, InputError
from orchestrator.events import SILENT, Reporter
from orchestrator.files import Digest, sha256_of
from orchestrator.formats.base import Model
from orchestrator.graph.graph import Graph
from orchestrator.graph.reference import Reference
from orchestrator.graph.topology import Topology, reordered_outputs
from orchestrator.heads import RAW
from orchestrator.heads.base import Head
from orchestrator.heads.detections import GroundTruth
from orchestrator.heads.metrics import Accuracy
from orchestrator.options import Options
from orchestrator.quantisation.calibration import read_covering_cache

MIN_FP32_MAP = 5
_IMAGES_TO_TRY_LABELS = 32
ADVISED_IMAGES = 500
VALIDATION_SHARE, MAX_VALIDATION = 0.2, 500
TUNING_SHARE, MAX_TUNING = 0.1, 100
_MAX_NAMED = 20


@dataclass(frozen=True)
class Dataset:
    batcher: Batcher
    head: Head
    calibration: Sequence[Path]
    tuning: Sequence[Path]
    validation: Sequence[Path]
    truths: dict[Path, GroundTruth]
    warnings: Sequence[str]

    def accuracy(
        self, images: Sequence[Path], fp32: Iterable[Tensors], int8: Iterable[Tensors]
    ) -> Accuracy | None:
        """Against the labels if every image has some, and otherwise against FP32."""
        truths = [self.truths[path] for path in images if path in self.truths]
        pairs = zip(fp32, int8, strict=True)
        is_labelled = len(truths) == len(images)
        return self.head.score(pairs, self.batcher.size, truths if is_labelled else None)

    def for_engine(self, batcher: Batcher, head: Head) -> "Dataset":
        """The validation set for an end-to-end engine, whose input may be a larger frame."""
        room = batcher.images_per_job(value_bytes=1)
        validation, truths = self.validation[:room], {}
        for path in filter(self.truths.__contains__, validation):
            old, new = (np.array(each.placement(path)) for each in (self.batcher, batcher))
            corners = (self.truths[path].boxes.reshape(-1, 2) - old[:2]) / old[2:]
            boxes = (corners * new[2:] + new[:2]).reshape(-1, 4)
            truths[path] = replace(self.truths[path], boxes=boxes)
        warnings = _room_warnings(room, len(self.validation))
        return Dataset(batcher, head, (), (), validation, truths, warnings)


def read_dataset(
    model: Model, reference: Graph, options: Options, digest: Digest, reporter: Reporter
) -> Dataset | None:
    """`None` if the user gave a cache and no images."""
    if not samples_of(options) and not (options.calib and options.calib.is_dir()):
        return None
    if model.head is RAW and (reordered := reordered_outputs(reference)):
        # The gate compares value with value, so it would fail such an engine, after two builds.
        raise Blocked(
            f"INT8 cannot be judged on {model.name}: a TopK or NMS reorders {min(reordered)!r}.",
            "Export it without that step, or use --precision fp16.",
        )
    reporter.stage("reading pictures")
    batcher = model.batcher(reference)
    warnings: list[str] = []
    calibration, tuning, validation, shared = _split(options, batcher, digest, warnings, reporter)
    # Labels are found by file name, so they must not be applied to another folder's images.
    described = [*validation, *(tuning if shared else ())]
    truths: dict[Path, GroundTruth] = {}
    if options.labels:
        classes = classes_of(model, reference, options)
        truths, doubts = read_labels(options.labels, model.head, classes, described, batcher)
        require_known_classes(truths, model, classes, options.labels)
        warnings += doubts
    if options.labels and (unlabelled := [path for path in validation if path not in truths]):
        if len(unlabelled) == len(validation):
            raise InputError(
                f"{options.labels} has no labels for the pictures, such as {unlabelled[0]}.",
                "Labels are matched to pictures by file name; name the pictures with --samples.",
            )
        validation = [path for path in validation if path in truths]
        warnings.append(
            f"{len(unlabelled)} pictures have no labels and do not judge the engine, such as "
            f"{unlabelled[0]}. A picture with no objects needs an empty label file."
        )
    tuning = [path for path in tuning if path in truths] or tuning
    data = Dataset(batcher, model.head, calibration, tuning, validation, truths, warnings)
    if options.labels and validation:
        _require_fitting_labels(data, reference, options.labels)
    return data


def classes_of(model: Model, reference: Graph, options: Options) -> ModelClasses:
    head, names = model.head, model.class_names(options)
    count = model.describe().get("classes")
    if not count and not head.has_background_class:
        count = len(names) or head.class_count(reference.item_shapes)
    return ModelClasses(names, count)


def require_known_classes(
    truths: dict[Path, GroundTruth], model: Model, classes: ModelClasses, labels: Path
) -> None:
    """A class that the model cannot find scores 0 in FP32 too, which shrinks every drop."""
    if not classes.count:
        return
    last = classes.count - 1 + model.head.has_background_class
    for image, truth in truths.items():
        if (highest := truth.classes.max(initial=0)) > last:
            shift = model.head.has_background_class and labels.is_dir()
            raise InputError(
                f"{labels} gives {image.name} an object of class {highest - shift}, but the last "
                f"class of {model.name} is {last - shift}.",
                "Check that the labels are this model's. Label files number classes from 0, and "
                "COCO categories are matched to --names.",
            )


def _require_fitting_labels(data: Dataset, reference: Graph, labels: Path) -> None:
    """With the wrong labels even FP32 scores near 0, so any engine would pass the gate."""
    with_objects = [path for path in data.validation if not data.truths[path].crowd.all()]
    if not (images := with_objects[:_IMAGES_TO_TRY_LABELS]):
        return
    outputs = list(data.batcher.run(Reference(reference), images))
    if (accuracy := data.accuracy(images, outputs, outputs)) and accuracy.fp32 < MIN_FP32_MAP:
        raise InputError(
            f"The FP32 model scores only {accuracy.fp32:.1f} mAP@0.5 against {labels}.",
            "Check that the labels go with these pictures, and how they number the classes. "
            "COCO categories are matched to --names.",
        )


def _split(
    options: Options, batcher: Batcher, digest: Digest, warnings: list[str], reporter: Reporter
) -> tuple[list[Path], list[Path], list[Path], bool]:
    """The three sets, and whether the tuning and validation images come from one folder.

    Sorting by hash shuffles the images, in the same way on every machine.
    """
    folder = options.calib if options.calib and options.calib.is_dir() else None
    pool, samples = (
        read_folder(path, batcher, digest, warnings, reporter) if path else {}
        for path in (folder, samples_of(options))
    )
    if folder and len(pool) < ADVISED_IMAGES:
        warnings.append(
            f"{folder} has {len(pool)} distinct pictures; INT8 calibration wants "
            f"{ADVISED_IMAGES} or more."
        )
    # An image in both folders is for validation, unless that leaves none for calibration.
    calibration = pool.keys() - samples.keys() or pool.keys()
    rest = [pool[key] for key in sorted(calibration)]
    validation = [samples[key] for key in sorted(samples.keys() - calibration)]
    room = batcher.images_per_job()
    shares_folder = not (rest and validation)
    if not rest:
        tuning = _take(validation, 2 * TUNING_SHARE, MAX_TUNING)
    else:
        validation = validation or _take(rest, VALIDATION_SHARE, min(room, MAX_VALIDATION))
        tuning = _take(rest, TUNING_SHARE, MAX_TUNING)
    warnings += _room_warnings(room, len(validation))
    return sorted(rest, key=lambda path: path.parts), tuning, validation[:room], shares_folder


def _room_warnings(room: int, images: int) -> list[str]:
    warning = f"Only {room} of the {images} samples are sent to judge the engine."
    return [warning] if images > room else []


def _take(paths: list[Path], share: float, limit: int) -> list[Path]:
    """Remove a share of `paths`, but never the last one."""
    count = min(math.ceil(len(paths) * share), limit, max(0, len(paths) - 1))
    taken, paths[:] = paths[:count], paths[count:]
    return taken


def read_folder(
    folder: Path, batcher: Batcher, digest: Digest, warnings: list[str], reporter: Reporter
) -> dict[str, Path]:
    """The readable images by their hashes, so that copies of one file count once."""
    paths = list_images(folder)
    readable: dict[str, Path] = {}
    failures: dict[Path, InputError] = {}
    for index, path in enumerate(paths):
        reporter.progress(index / len(paths))
        try:
            batcher.load(path)
            readable.setdefault(digest(path), path)
        except InputError as error:
            failures[path] = error
    if not readable:
        first = failures[paths[0]]
        raise InputError(f"No picture in {folder} can be used: {first.cause}", first.remedy)
    if failures:
        names = [str(path.relative_to(folder)) for path in failures]
        more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
        warnings.append(
            f"Unreadable pictures in {folder} are left out: {', '.join(names[:_MAX_NAMED])}{more}."
        )
    return readable


def check_int8(model: Model, options: Options) -> list[str]:
    """Raise for a cache, images or labels that a build would refuse; return its warnings."""
    reference = model.reference()
    if options.calib and not options.calib.is_dir():
        read_covering_cache(options.calib, Topology(reference))
    data = read_dataset(model, reference, options, sha256_of, SILENT)
    return list(data.warnings) if data else []
