"""Reading boxes from darknet or COCO labels, and placing them on the network's input."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import numpy as np

from orchestrator.data.batches import Batcher
from orchestrator.data.files import label_files, read_names
from orchestrator.errors import InputError
from orchestrator.heads.base import Head
from orchestrator.heads.detections import GroundTruth
from orchestrator.options import Options
from orchestrator.text import read_text

MAX_COCO_BYTES = 1 << 30
_MAX_CLASS = 1_000_000
_MAX_FRACTION = 1.5  # Labelling tools let a box overhang its image a little.

Row = tuple[float, ...]
"""Class, x1, y1, x2, y2 as fractions of the image, and whether it is a crowd."""
Label = TypeVar("Label")


def read_labels(
    options: Options, head: Head, images: Sequence[Path], batcher: Batcher
) -> dict[Path, GroundTruth]:
    """The boxes of each image that the labels mention."""
    if not (source := options.labels):
        return {}
    if source.is_dir():
        find_file = _finder({path.relative_to(source): path for path in label_files(source)})
        files = map(find_file, images)
        first_class = int(head.has_background_class)
        tables = [_darknet_rows(file, first_class) if file else None for file in files]
    else:
        tables = list(map(_finder(_read_coco(source, head, options.names)), images))
    return {
        image: _place(rows, batcher.load(image).placement)
        for image, rows in zip(images, tables, strict=True)
        if rows is not None
    }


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


def _darknet_rows(path: Path, first_class: int) -> list[Row]:
    rows: list[Row] = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not (fields := line.partition("#")[0].split()):
            continue
        try:
            kind, x, y, width, height = map(float, fields)
        except ValueError:
            kind = x = y = width = height = math.nan
        is_box = all(0 <= value <= _MAX_FRACTION for value in (abs(x), abs(y), width, height))
        if not (is_box and kind.is_integer() and 0 <= kind <= _MAX_CLASS):
            raise InputError(
                f"{path}:{number} is not a darknet label.",
                "Write `class x y width height`, with the box's centre and sides from 0 to 1.",
            )
        corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        rows.append((kind + first_class, *corners, False))
    return rows


def _read_coco(path: Path, head: Head, names: Path | None) -> dict[Any, list[Row]]:
    try:
        document = json.loads(read_text(path, MAX_COCO_BYTES))
        classes = _coco_classes(document["categories"], head, names)
        images = {image["id"]: image for image in document["images"]}
        rows: dict[Any, list[Row]] = {identifier: [] for identifier in images}
        for number, annotation in enumerate(document["annotations"]):
            for key, known in (("image_id", images), ("category_id", classes)):
                if annotation[key] not in known:
                    raise ValueError(f"annotations[{number}] has an unknown {key}")
            image = images[annotation["image_id"]]
            left, top, width, height = map(float, annotation["bbox"])
            xs = [x / float(image["width"]) for x in (left, left + width)]
            ys = [y / float(image["height"]) for y in (top, top + height)]
            if not all(map(math.isfinite, xs + ys)):
                raise ValueError(f"annotations[{number}] has a bbox that is not finite")
            kind = classes[annotation["category_id"]]
            is_crowd = bool(int(annotation.get("iscrowd") or 0))
            rows[image["id"]].append((kind, xs[0], ys[0], xs[1], ys[1], is_crowd))
        return {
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


def _coco_classes(
    categories: list[dict[str, Any]], head: Head, names: Path | None
) -> dict[int, int]:
    """Map categories to classes: by id if class 0 is the background, else by name or by order."""
    if head.has_background_class:
        return {category["id"]: int(category["id"]) for category in categories}
    known = read_names(names) if names else ()
    if all(category.get("name") in known for category in categories):
        return {category["id"]: known.index(category["name"]) for category in categories}
    return {
        key: index for index, key in enumerate(sorted((each["id"] for each in categories), key=int))
    }


def _place(rows: list[Row], placement: tuple[float, float, float, float]) -> GroundTruth:
    table = np.array(rows, float).reshape(-1, 6)
    boxes = table[:, 1:5] * (placement[2:] * 2) + placement[:2] * 2
    return GroundTruth(boxes, table[:, 0].astype(int), np.zeros(len(table), bool), table[:, 5] > 0)
