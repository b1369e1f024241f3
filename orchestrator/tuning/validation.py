"""The one set of images that every variant is scored on, and their labels."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.building.context import Context
from orchestrator.building.engine_io import EngineIO
from orchestrator.data.files import samples_of
from orchestrator.data.labels import read_labels
from orchestrator.errors import InputError, OrchestrateError
from orchestrator.events import SILENT
from orchestrator.heads.detections import GroundTruth
from orchestrator.quantisation.dataset import (
    classes_of,
    read_dataset,
    read_folder,
    require_known_classes,
)
from orchestrator.tuning.predictions import on_original


@dataclass(frozen=True)
class ValidationSet:
    images: Sequence[Path]
    truths: Sequence[GroundTruth] | None
    """Each image's boxes, as fractions of the original."""
    reference: EngineIO
    """The variant with the largest input. Without labels, its FP32 graph is taken to be right."""
    is_held_out: bool
    """Whether these are the images that INT8 neither calibrates nor tunes on."""


def read_validation_set(variants: Sequence[EngineIO], context: Context) -> ValidationSet | str:
    """The set, or why there is none. Bad images or labels are raised, before any build."""
    model, options = variants[0].plan.model, variants[0].plan.options
    labels, folder = options.labels, samples_of(options)
    if labels and not model.head.is_detector:
        raise InputError(
            f"--labels holds boxes, but {model.name} is not declared as a detector.",
            "Leave out --labels, or give the model a preset or a layout.",
        )
    calib = options.calib if options.calib and options.calib.is_dir() else None
    folder = folder or (calib if labels else None)
    if labels and not folder:
        raise InputError("--labels has no pictures to go with.", "Name them with --samples.")
    if not folder and not (calib and any(map(_is_int8, variants))):
        return "no pictures were given with --samples"
    if isinstance(by_size := _largest_first(variants), str):
        return by_size

    context.reporter.stage("reading pictures")
    largest = by_size[0]
    warnings: list[str] = []
    images = held_out = _held_out(by_size, context)
    if images is None and folder:
        found = read_folder(
            folder, largest.batcher, context.store.digests.of, warnings, context.reporter
        )
        images = [found[digest] for digest in sorted(found)]  # So that a cut is a random one.
    if not images:
        return "no pictures are left beside INT8's own; give more with --samples"
    truths = _read_truths(labels, images, largest, warnings) if labels else None
    images = list(truths or images)
    room = largest.batcher.images_per_job()
    if len(images) > room:
        warnings.append(f"Only {room} of the {len(images)} pictures are sent to score the engines.")
    for warning in warnings:
        context.reporter.warn(warning)
    boxes = list(truths.values())[:room] if truths else None
    return ValidationSet(images[:room], boxes, largest, is_held_out=held_out is not None)


def _largest_first(variants: Sequence[EngineIO]) -> list[EngineIO] | str:
    """Those that images can be fed to, or why there is none. Some sizes fail only in conversion."""
    areas, problem = [], ""
    for variant in variants:
        try:
            areas.append((math.prod(variant.network_size), variant))
        except OrchestrateError as error:
            problem = error.cause.removesuffix(".")
    return [variant for _, variant in sorted(areas, key=lambda each: -each[0])] or problem


def _is_int8(variant: EngineIO) -> bool:
    return variant.plan.options.precision == "int8"


def _held_out(by_size: Sequence[EngineIO], context: Context) -> Sequence[Path] | None:
    """The validation set of the largest INT8 variant, which every smaller one's contains."""
    for plan in (variant.plan for variant in filter(_is_int8, by_size)):
        with suppress(OrchestrateError):  # Its build meets the same fault, and its row shows it.
            graph, digest = plan.model.reference(), context.store.digests.of
            data = read_dataset(plan.model, graph, plan.options, digest, SILENT)
            return data.validation if data else None
    return None


def _read_truths(
    labels: Path, images: Sequence[Path], variant: EngineIO, warnings: list[str]
) -> dict[Path, GroundTruth]:
    model = variant.plan.model
    classes = classes_of(model, model.reference(), variant.plan.options)
    truths, doubts = read_labels(labels, model.head, classes, images, variant.batcher)
    require_known_classes(truths, model, classes, labels)
    if not truths:
        raise InputError(
            f"{labels} has no labels for the pictures, such as {images[0]}.",
            "Labels are matched to pictures by file name; name the pictures with --samples.",
        )
    warnings += doubts
    if unlabelled := [image for image in images if image not in truths]:
        warnings.append(
            f"{len(unlabelled)} pictures have no labels and are left out, such as "
            f"{unlabelled[0]}. A picture with no objects needs an empty label file."
        )
    return {
        image: replace(truth, boxes=on_original(variant, truth.boxes, image))
        for image, truth in truths.items()
    }
