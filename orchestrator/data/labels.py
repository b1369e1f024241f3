"""Reading darknet, Ultralytics or COCO labels as boxes on the network's input."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import numpy as np

from orchestrator.data.batches import Batcher
from orchestrator.data.categories import Category, ModelClasses, match_categories
from orchestrator.data.files import label_files
from orchestrator.errors import InputError
from orchestrator.heads.base import Head
from orchestrator.heads.detections import GroundTruth
from orchestrator.text import read_text

MAX_COCO_BYTES = 1 << 30
_MAX_CLASS = 1_000_000
_MAX_FRACTION = 1.5  # Labelling tools let a box overhang its image a little.
_BOX = "`class x y width height`, with the box's centre and sides from 0 to 1"
_LINES = {
    "box": f"{_BOX}, or a polygon as `class x1 y1 x2 y2 x3 y3 ...`",
    "polygon": "`class x1 y1 x2 y2 x3 y3 ...`, with three or more corners from 0 to 1",
    "keypoints": f"{_BOX}, and then two or three numbers for each keypoint",
}

Row = tuple[float, ...]
"""Class, x1, y1, x2, y2 as fractions of the image, and whether it is a crowd."""
Label = TypeVar("Label")


def read_labels(
    source: Path, head: Head, classes: ModelClasses, images: Sequence[Path], batcher: Batcher
) -> tuple[dict[Path, GroundTruth], list[str]]:
    """The boxes of each image that the labels mention, and warnings."""
    warnings: list[str] = []
    if source.is_dir():
        find_file = _finder({path.relative_to(source): path for path in label_files(source)})
        tables = [_darknet_rows(file, head) if file else None for file in map(find_file, images)]
    else:
        by_file, warnings = _read_coco(source, head, classes)
        tables = list(map(_finder(by_file), images))
    truths = {
        image: _place(rows, batcher.placement(image))
        for image, rows in zip(images, tables, strict=True)
        if rows is not None
    }
    return truths, [f"{source}: {warning}" for warning in warnings]


def _finder(entries: dict[Any, Label]) -> Callable[[Path], Label | None]:
    """Look an image's labels up by its stem, and by its folders if several share the stem."""
    by_stem = defaultdict(list)
    for path in entries:
        by_stem[path.stem].append(path)

    def find(image: Path) -> Label | None:
        paths = by_stem.get(image.stem, [])
        if len(paths) > 1:
            paths = [p for p in paths if image.parts[-len(p.parts) : -1] == p.parts[:-1]]
        return entries[max(paths, key=lambda path: len(path.parts))] if paths else None

    return find


def _darknet_rows(path: Path, head: Head) -> list[Row]:
    rows: list[Row] = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not (fields := line.partition("#")[0].split()):
            continue
        try:
            kind, *values = map(float, fields)
            if not (kind.is_integer() and 0 <= kind <= _MAX_CLASS):
                raise ValueError("not a class")
            corners = _enclosing_box(values, has_keypoints=head.label_form == "keypoints")
        except ValueError:
            raise InputError(
                f"{path}:{number} is not a darknet label.", f"Write {_LINES[head.label_form]}."
            ) from None
        rows.append((kind + head.has_background_class, *corners, False))
    return rows


def _enclosing_box(values: list[float], *, has_keypoints: bool) -> tuple[float, ...]:
    """x1, y1, x2, y2 from the numbers after a line's class. Raises `ValueError`."""
    if has_keypoints:
        values, keypoints = values[:4], values[4:]
        if len(keypoints) % 2 and len(keypoints) % 3:
            raise ValueError("not keypoints")
    if not all(abs(value) <= _MAX_FRACTION for value in values):
        raise ValueError("not fractions")
    if len(values) == 4 and min(values[2:]) >= 0:
        x, y, width, height = values
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    if len(values) < 6 or len(values) % 2:
        raise ValueError("neither a box nor a polygon")
    xs, ys = values[::2], values[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def _read_coco(
    path: Path, head: Head, classes: ModelClasses
) -> tuple[dict[Any, list[Row]], list[str]]:
    try:
        document = json.loads(read_text(path, MAX_COCO_BYTES))
        categories = document["categories"]
        images = {image["id"]: image for image in document["images"]}
        kinds, warnings = _coco_classes(categories, document["annotations"], head, classes)
        rows: dict[Any, list[Row]] = {identifier: [] for identifier in images}
        for number, annotation in enumerate(document["annotations"]):
            for key, known in (("image_id", images), ("category_id", kinds)):
                if annotation[key] not in known:
                    raise ValueError(f"annotations[{number}] has an unknown {key}")
            image = images[annotation["image_id"]]
            left, top, width, height = map(float, annotation["bbox"])
            xs = [x / float(image["width"]) for x in (left, left + width)]
            ys = [y / float(image["height"]) for y in (top, top + height)]
            if not all(map(math.isfinite, xs + ys)):
                raise ValueError(f"annotations[{number}] has a bbox that is not finite")
            is_crowd = bool(int(annotation.get("iscrowd") or 0))
            if (kind := kinds[annotation["category_id"]]) is not None:
                rows[image["id"]].append((kind, xs[0], ys[0], xs[1], ys[1], is_crowd))
        by_file = {
            PurePosixPath(image["file_name"].replace("\\", "/")): rows[identifier]
            for identifier, image in images.items()
        }
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as e:
        cause = f"it lacks {e}" if isinstance(e, KeyError) else str(e)
        raise InputError(
            f"{path} is not a COCO annotation file: {cause}.",
            "Give --labels a COCO .json file, or a folder of darknet .txt files.",
        ) from e
    return by_file, warnings


def _coco_classes(
    categories: list[Category], annotations: list[Any], head: Head, classes: ModelClasses
) -> tuple[dict[Any, int | None], list[str]]:
    """Where class 0 is the background, the model was trained with the ids as its classes."""
    if head.has_background_class:
        return {category["id"]: int(category["id"]) for category in categories}, []
    return match_categories(categories, {each["category_id"] for each in annotations}, classes)


def _place(rows: list[Row], placement: tuple[float, float, float, float]) -> GroundTruth:
    table = np.array(rows, float).reshape(-1, 6)
    boxes = table[:, 1:5] * (placement[2:] * 2) + placement[:2] * 2
    return GroundTruth(boxes, table[:, 0].astype(int), np.zeros(len(table), bool), table[:, 5] > 0)
