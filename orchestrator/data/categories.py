"""Matching the categories of a COCO file to a model's classes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from orchestrator.text import first_few, printable

Category = dict[str, Any]


@dataclass(frozen=True)
class ModelClasses:
    """What is known of a model's classes, leaving out any background class."""

    names: Sequence[str] = ()
    count: int | None = None


def match_categories(
    categories: Sequence[Category], used: Collection[Any], classes: ModelClasses
) -> tuple[dict[Any, int | None], list[str]]:
    """The class of each category id in `used`, and warnings. `None` leaves a category out.

    Categories go by name. The rest take the classes that are left, in the order of their ids.
    """
    listed = [each for each in categories if each["id"] in used or not _is_group(each, categories)]
    named = _by_name(listed, classes.names)
    rest = sorted((each for each in listed if each["id"] not in named), key=lambda c: int(c["id"]))
    taken = set(named.values())
    if classes.count is not None:
        # A subset of a data set lists categories that it does not use, and they keep their places.
        # Only those that the model has no room for are dropped.
        surplus = max(0, len(rest) + len(taken) - classes.count)
        dropped = [each for each in rest if each["id"] not in used][:surplus]
        rest = [each for each in rest if each not in dropped]

    matched: dict[Any, int | None] = {key: kind for key, kind in named.items() if key in used}
    guessed, unknown = [], []
    free = (kind for kind in count() if kind not in taken)
    for category, kind in zip(rest, free, strict=False):
        if category["id"] not in used:
            continue
        label = repr(category.get("name", category["id"]))
        if named and kind >= len(classes.names):
            matched[category["id"]] = None
            unknown.append(label)
        else:
            matched[category["id"]] = kind
            name = f" ({classes.names[kind]})" if kind < len(classes.names) else ""
            guessed.append(f"{label} is class {kind}{name}")
    return matched, _warnings(guessed, unknown, classes)


def _is_group(category: Category, categories: Sequence[Category]) -> bool:
    """Whether it is only the supercategory of others, such as Roboflow writes with id 0."""
    name = category.get("name")
    is_parent = name is not None and any(each.get("supercategory") == name for each in categories)
    return is_parent and category.get("supercategory") != name


def _by_name(categories: Sequence[Category], names: Sequence[str]) -> dict[Any, int]:
    """The same spelling comes first, since a model may have both `a` and `A`."""
    folded = [name.casefold() for name in names]
    found = {}
    for category in categories:
        name = str(category.get("name")).strip()
        if name in names:
            found[category["id"]] = names.index(name)
        elif name.casefold() in folded:
            found[category["id"]] = folded.index(name.casefold())
    return found


def _warnings(guessed: Sequence[str], unknown: Sequence[str], classes: ModelClasses) -> list[str]:
    warnings = []
    if guessed:
        cause = "not among the model's class names" if classes.names else "with no names to match"
        warnings.append(
            f"Categories {cause} are taken in the order of their ids: {first_few(guessed)}. "
            "If that is wrong, so is mAP. Give --names the categories' names in the model's order."
        )
    if unknown:
        warnings.append(f"Categories that the model lacks are left out: {first_few(unknown)}.")
    return list(map(printable, warnings))
