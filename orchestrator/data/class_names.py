"""The names of a model's classes."""

from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.formats.base import Model
from orchestrator.options import ModelOptions
from orchestrator.text import read_text


def read_names(path: Path) -> tuple[str, ...]:
    if not (text := read_text(path).strip()):
        raise InputError(f"{path} is empty.", "Write one name a line.")
    return tuple(line.strip() for line in text.split("\n"))


def class_names(model: Model, options: ModelOptions) -> tuple[str, ...]:
    """The lines of the `names` file, if one was given."""
    if not options.names:
        return ()
    names = read_names(options.names)
    if model.format == "darknet" and len(names) != (classes := model.describe()["classes"]):
        raise InputError(
            f"{options.names} has {len(names)} names, but {model.name} has {classes} classes.",
            "Write one name a line, with no blank lines between them.",
        )
    return names
