"""The list of formats, and finding the models that a `--model` value stands for."""

import re
import shlex
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.config.load import Config, changed_paths, resolve_path
from orchestrator.config.wording import naming_keys
from orchestrator.errors import InputError, suggest
from orchestrator.formats import caffe, darknet, modnet, onnx, ssd
from orchestrator.formats.base import Model, OtherTask
from orchestrator.options import Options

# A conventional name is looked up in this order.
FORMATS = {
    each.name: each
    for each in (darknet.FORMAT, caffe.FORMAT, ssd.FORMAT, modnet.FORMAT, onnx.FORMAT)
}
_BY_SUFFIX = {each.suffix: each for each in FORMATS.values() if each.suffix}
_BY_WEIGHTS_SUFFIX = {each.weights_suffix: each for each in FORMATS.values() if each.weights_suffix}
_PYTORCH_SUFFIXES = (".pt", ".pth")


@dataclass(frozen=True)
class ModelSet:
    """What one `--model` stands for. Several models, as in MTCNN, are published together."""

    models: tuple[Model, ...]
    options: Options
    source: str
    """An absolute path or a conventional name, which finds the models again from anywhere."""
    folders: tuple[Path, ...]
    table: str | None = None
    """Where orchestrate.toml declares it, if it does."""
    given_as_flags: frozenset[str] = frozenset()

    def naming_keys(self) -> AbstractContextManager[None]:
        """Make the block's error name the options as the user wrote them."""
        return naming_keys(self.table, self.given_as_flags)


def find_models(
    spec: str | Path,
    overrides: Options,
    config: Config,
    folders: Sequence[Path] = (),
    *,
    stored: bool = False,
) -> ModelSet:
    """`spec` is a name in orchestrate.toml, a file or a conventional name.

    What `overrides` sets explicitly wins over orchestrate.toml. They are `stored` if they come from
    a deployment or a manifest, and not from the caller.
    """
    source, name, options, root = str(spec), None, overrides, Path.cwd()
    table, flags = None, frozenset(() if stored else overrides.model_fields_set)
    if config.path and (entry := config.models.get(source)):
        declared = {key: getattr(entry, key) for key in entry.model_fields_set - {"source"}}
        options = overlay(Options.model_construct(**declared), overrides)
        source, name, root = entry.source, source, config.path.parent
        table = _table_of(name, config.path, with_deploys=stored)
        if _is_path(source):
            source = str(resolve_path(config.path, source))
    options = options.model_copy(update=changed_paths(options, Path.absolute))
    folders = tuple(folder.absolute() for folder in folders or (root, root / "models"))
    source = str(Path(source).absolute()) if _is_path(source) else source

    def load(chosen: Options) -> list[Model]:
        with naming_keys(table, flags):
            if _is_path(source):
                return [_load(Path(source), chosen, name)]
            return _find(source, folders, chosen, config)

    try:
        models = load(options)
    except OtherTask as error:
        if overrides.preset and not stored:
            raise
        # What users stored must still open, under the key that it had.
        note = f"the preset yolov8 does not fit, so it is read as {error.preset}"
        corrected = load(options.model_copy(update={"preset": error.preset}))
        models = [replace(model, notes=(note, *model.notes[1:])) for model in corrected]
    if options.precision == "int8" and not options.calib and all(m.is_quantised for m in models):
        # Such a model is INT8 anyway, so both ways of asking get one key and one engine.
        kept = options.model_fields_set - {"precision"}
        options = Options.model_construct(**{key: getattr(options, key) for key in kept})
        models = [replace(m, engine=replace(m.engine, precision="int8")) for m in models]
    return ModelSet(tuple(models), options, source, folders, table, flags)


def overlay(base: Options, top: Options) -> Options:
    """`base`, with the build options that `top` sets explicitly."""
    keys = top.model_fields_set.intersection(Options.model_fields)
    return base.model_copy(update={key: getattr(top, key) for key in keys})


def _table_of(name: str, path: Path, with_deploys: bool) -> str:
    key = name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else f'"{name}"'
    return f"[models.{key}]{' and its [[deploy]] tables' if with_deploys else ''} in {path.name}"


def _is_path(source: str) -> bool:
    suffix = Path(source).suffix.lower()
    return "/" in source or suffix in (*_BY_SUFFIX, *_BY_WEIGHTS_SUFFIX, *_PYTORCH_SUFFIXES)


def _load(path: Path, options: Options, name: str | None) -> Model:
    suffix = path.suffix.lower()
    if owner := _BY_WEIGHTS_SUFFIX.get(suffix):
        raise InputError(
            f"{path} holds only weights.",
            f"Give --model the {owner.suffix} file, and this one to --weights.",
        )
    if suffix in _PYTORCH_SUFFIXES:
        raise InputError(
            f"{path} is a PyTorch file, which must be exported to ONNX.", _export(path)
        )
    if suffix not in _BY_SUFFIX:
        raise InputError(
            f"{path} is not a model file that orchestrate reads.",
            f"Name a {', '.join(_BY_SUFFIX)} file. Other models can be exported to ONNX.",
        )
    return _BY_SUFFIX[suffix].load(path, options, name)


def _export(path: Path) -> str:
    """How to export a PyTorch file. Ultralytics reads only those that end in `.pt`."""
    by_hand = "load it in PyTorch, and call torch.onnx.export"
    if path.suffix.lower() != ".pt":
        return f"To export it, {by_hand}. Then give --model the .onnx file."
    return (
        f"For an Ultralytics model, run `yolo export model={shlex.quote(str(path))} format=onnx`. "
        f"For another, {by_hand}. Then give --model the .onnx file."
    )


def _find(name: str, folders: Sequence[Path], options: Options, config: Config) -> list[Model]:
    for each in FORMATS.values():
        if models := each.find(name, folders, options):
            return models
    if Path(name).is_file():  # Such as model.tflite, for which the error says what to do.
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
