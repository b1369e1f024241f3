"""The registry of formats, and finding the models that a `--model` value stands for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.config.load import Config, resolve_path
from orchestrator.errors import InputError, suggest
from orchestrator.formats import caffe, darknet, modnet, onnx, ssd
from orchestrator.formats.base import Model
from orchestrator.options import Options

# A conventional name is looked up in this order.
FORMATS = {
    each.name: each
    for each in (darknet.FORMAT, caffe.FORMAT, ssd.FORMAT, modnet.FORMAT, onnx.FORMAT)
}
_BY_SUFFIX = {each.suffix: each for each in FORMATS.values() if each.suffix}
_BY_WEIGHTS_SUFFIX = {each.weights_suffix: each for each in FORMATS.values() if each.weights_suffix}


@dataclass(frozen=True)
class ModelSet:
    """What one `--model` stands for. Several models, as in MTCNN, are published together."""

    models: tuple[Model, ...]
    options: Options
    source: str
    """An absolute path or a conventional name, which finds the models again from anywhere."""
    folders: tuple[Path, ...]


def find_models(
    spec: str | Path, overrides: Options, config: Config, folders: Sequence[Path] = ()
) -> ModelSet:
    """`spec` is a name in orchestrate.toml, a file or a conventional name.

    What `overrides` sets explicitly wins over orchestrate.toml.
    """
    source, name, options, root = str(spec), None, overrides, Path.cwd()
    if config.path and (entry := config.models.get(source)):
        declared = {key: getattr(entry, key) for key in entry.model_fields_set - {"source"}}
        options = overlay(Options.model_construct(**declared), overrides)
        source, name, root = entry.source, source, config.path.parent
        if _is_path(source):
            source = str(resolve_path(config.path, source))
    paths = {key: value.absolute() for key, value in options if isinstance(value, Path)}
    options = options.model_copy(update=paths)
    folders = tuple(folder.absolute() for folder in folders or (root, root / "models"))
    if _is_path(source):
        path = Path(source).absolute()
        return ModelSet((_load(path, options, name),), options, str(path), folders)
    return ModelSet(tuple(_find(source, folders, options, config)), options, source, folders)


def overlay(base: Options, top: Options) -> Options:
    """`base`, with the build options that `top` sets explicitly."""
    keys = top.model_fields_set.intersection(Options.model_fields)
    return base.model_copy(update={key: getattr(top, key) for key in keys})


def _is_path(source: str) -> bool:
    suffix = Path(source).suffix.lower()
    return "/" in source or suffix in _BY_SUFFIX or suffix in _BY_WEIGHTS_SUFFIX


def _load(path: Path, options: Options, name: str | None) -> Model:
    suffix = path.suffix.lower()
    if owner := _BY_WEIGHTS_SUFFIX.get(suffix):
        raise InputError(
            f"{path} holds only weights.",
            f"Give --model the {owner.suffix} file, and this one to --weights.",
        )
    if suffix not in _BY_SUFFIX:
        raise InputError(
            f"{path} is not a model file that orchestrate reads.",
            f"Name a {', '.join(_BY_SUFFIX)} file. Other models can be exported to ONNX.",
        )
    return _BY_SUFFIX[suffix].load(path, options, name)


def _find(name: str, folders: Sequence[Path], options: Options, config: Config) -> list[Model]:
    for each in FORMATS.values():
        if models := each.find(name, folders, options):
            return models
    if Path(name).is_file():  # Such as yolov8n.pt, for which the error says what to do.
        return [_load(Path(name), options, None)]
    from orchestrator.formats.zoo import catalog_entry_for

    cause = f"There is no model {name!r} in {' or '.join(map(str, folders))}."
    if entry := catalog_entry_for(name):
        raise InputError(cause, f"Run `orchestrate fetch {entry.name}`, or use --models-dir.")
    nearby = {
        path.stem
        for folder in folders
        for suffix in (".cfg", ".onnx")
        for path in folder.glob(f"*{suffix}")
    }
    known = nearby | set(config.models)
    hint = suggest(name, known) if known else "Name a model file, or its folder with --models-dir."
    raise InputError(cause, hint)
