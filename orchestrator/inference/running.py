"""Running a model on image files, and reading its outputs as the runtime does."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from orchestrate_runtime.detections import name_of
from orchestrator.arrays import Tensors
from orchestrator.data.batches import Batcher
from orchestrator.data.files import SUFFIXES, list_images
from orchestrator.errors import InputError
from orchestrator.events import Reporter
from orchestrator.formats.base import Model
from orchestrator.graph.reference import Reference
from orchestrator.heads.base import Head
from orchestrator.heads.classes import ClassesHead
from orchestrator.heads.detector import DetectorHead
from orchestrator.inference.drawing import draw
from orchestrator.inference.results import Detection, EngineUsed, ImageResult, RunResult
from orchestrator.options import ModelOptions

_TOP_CLASSES = 5


class Network(NamedTuple):
    """What computes the outputs."""

    batcher: Batcher
    head: Head
    outputs: Callable[[Sequence[Path]], Iterable[Tensors]]
    """Each image's."""
    engine: EngineUsed | None = None


def on_onnxruntime(model: Model) -> Network:
    graph = model.reference()
    batcher = model.batcher(graph)
    return Network(batcher, model.head, partial(batcher.run, Reference(graph)))


def run_model(
    model: Model,
    options: ModelOptions,
    sources: Sequence[Path],
    open_network: Callable[[], Network],
    *,
    threshold: float,
    iou: float,
    out: Path | None,
    reporter: Reporter,
) -> RunResult:
    """`sources` are image files and folders of them. They are checked before any build."""
    _require_runnable(model, out)
    files = _find_images(sources)
    drawings = _drawings(files, out) if out else {}
    names = model.head.with_background(model.class_names(options), model.describe().get("classes"))
    batcher, head, outputs_for, engine = open_network()
    results = list[ImageResult]()
    reporter.stage("running")
    for file, outputs in zip(files, outputs_for([file.path for file in files]), strict=True):
        reporter.progress(len(results) / len(files))
        result = _read(file, head, outputs, batcher, names, threshold, iou)
        if out:
            result = replace(result, drawing=drawings[file.path])
            draw(result, drawings[file.path])
        results.append(result)
    return RunResult("tensorrt" if engine else "onnxruntime", results, model.notes, engine)


def _require_runnable(model: Model, out: Path | None) -> None:
    declare = "Declare it in orchestrate.toml."
    if presets := model.describe().get("presets_that_fit"):
        declare = (
            f"Add its --preset; these fit its outputs: {', '.join(presets)}. Or {declare.lower()}"
        )
    if not model.preprocessing:
        raise InputError(f"{model.name} does not say how an image becomes its input.", declare)
    if out and not (model.head.is_detector or model.head.is_classifier):
        raise InputError(
            f"{model.name} has no known layout, so there is nothing to draw.",
            "Leave out --out, or give it a preset or a layout.",
        )


def _read(
    file: ImageResult,
    head: Head,
    outputs: Tensors,
    batcher: Batcher,
    names: Sequence[str],
    threshold: float,
    iou: float,
) -> ImageResult:
    if isinstance(head, DetectorHead):
        found = head.detect(outputs, batcher.size, threshold, iou)
        head.require_plausible(found)
        found.names = names
        placed = found.in_frame(batcher.placement(file.path), batcher.original_size(file.path))
        return replace(
            file, detections=[Detection(*d) for d in placed if not d.mask or d.mask.area]
        )
    if isinstance(head, ClassesHead):
        shares = head.probabilities(outputs)
        best = np.argsort(-shares, kind="stable")[:_TOP_CLASSES].tolist()
        top = [(kind, name_of(kind, names), float(shares[kind])) for kind in best]
        return replace(file, probabilities=shares, top_classes=top)
    return replace(file, outputs=outputs)


def _find_images(sources: Sequence[Path]) -> list[ImageResult]:
    """Each image once, as a result that is still empty."""
    found: dict[Path, str] = {}
    for source in sources:
        if not source.exists():
            raise InputError(f"{source} does not exist.", "Name an image or a folder of them.")
        for path in list_images(source) if source.is_dir() else [source]:
            found.setdefault(path, str(path.relative_to(source)) if source.is_dir() else path.name)
    uses = Counter(found.values())
    return [ImageResult(name if uses[name] == 1 else str(p), p) for p, name in found.items()]


def _drawings(files: Sequence[ImageResult], out: Path) -> dict[Path, Path]:
    """Where each image's drawing goes. None replaces an input or another drawing."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file.", "Give --out a folder.")
    inputs, taken = {file.path.resolve() for file in files}, dict[Path, Path]()
    for file in files:
        name = Path(*(part for part in Path(file.file).parts if part not in ("/", "..")))
        path = out / (name if name.suffix.lower() in SUFFIXES else f"{name}.png")
        if path.resolve() in inputs:
            raise InputError(f"The drawing would replace {path}.", "Give --out another folder.")
        if taken.setdefault(path, file.path) != file.path:
            raise InputError(
                f"{taken[path]} and {file.path} would both be drawn into {path}.",
                "Run them with different --out folders.",
            )
    return {source: path for path, source in taken.items()}
