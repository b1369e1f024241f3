"""The functions behind the commands. See docs/python-api.md.

Keywords that are not listed in a signature are build options, named as in `Options`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.config.load import load_config
from orchestrator.config.validation import validate
from orchestrator.errors import InputError, suggest
from orchestrator.events import Listener, Prompter, Reporter
from orchestrator.options import Options, flag_of

if TYPE_CHECKING:
    from orchestrator.building.context import Context
    from orchestrator.building.results import BuildResult
    from orchestrator.export.formats import ExportResult
    from orchestrator.formats.zoo import FetchedFile
    from orchestrator.inference.results import RunResult
    from orchestrator.store.manifest import Manifest
    from orchestrator.store.transfers import TransferResult
    from orchestrator.tuning.results import CompareResult, ProfileResult
    from orchestrator.values import Check

PathLike = str | Path


def build(
    models: PathLike | Sequence[PathLike],
    targets: str | Sequence[str] = (),
    *,
    out: PathLike = "engines",
    models_dir: PathLike | Sequence[PathLike] = (),
    config: PathLike | None = None,
    force: bool = False,
    detach: bool = False,
    dry_run: bool = False,
    listener: Listener | None = None,
    prompter: Prompter | None = None,
    **options: Any,
) -> list[BuildResult]:
    """Build every model for every target, and return one result for each engine.

    Bad input raises `InputError`. A build that is blocked or fails does not stop the others: it
    comes back with its `error`.
    """
    from orchestrator.building.matrix import build_matrix

    chosen = _options(options)
    if Path(out).is_file():
        raise InputError(f"{out} is a file.", "Give --out a folder. Engines go to DIR/TARGET/.")
    with _context(config, listener, prompter, force=force, detach=detach) as context:
        return build_matrix(
            _several(models),
            _several(targets),
            chosen,
            context,
            folders=_folders(models_dir),
            out=Path(out),
            dry_run=dry_run,
        )


def convert(
    model: PathLike,
    out: PathLike,
    *,
    precision: str = "fp32",
    target: str | None = None,
    models_dir: PathLike | Sequence[PathLike] = (),
    config: PathLike | None = None,
    listener: Listener | None = None,
    prompter: Prompter | None = None,
    **options: Any,
) -> list[Path]:
    """Write a model as ONNX, as any `target` would be sent it, and return the files written."""
    from orchestrator.building.convert_command import write_onnx
    from orchestrator.formats.lookup import find_models

    chosen = _options({**options, "precision": precision})
    model_set = find_models(model, chosen, load_config(_path(config)), _folders(models_dir))
    if Path(out).suffix.lower() != ".onnx" and not Path(out).is_dir():
        raise InputError(
            f"convert writes ONNX, so it cannot write {out}.",
            "Name a .onnx file. For an engine, use `orchestrate build`.",
        )
    if chosen.calib and chosen.precision != "int8":
        raise InputError(
            "--calib does nothing without --precision int8.", "Add it, or drop --calib."
        )
    if chosen.keep_fp32 and chosen.precision == "fp32":
        raise InputError("--keep-fp32 does nothing to an FP32 graph.", "Add --precision fp16.")
    if target is None:
        with model_set.naming_keys():
            return write_onnx(model_set, Path(out), None, Reporter(listener))
    from orchestrator.building.context import one_target

    with _context(config, None, prompter) as context, model_set.naming_keys():
        found = one_target(target, "--target", context, dry_run=True)
        return write_onnx(model_set, Path(out), found, Reporter(listener))


def check(
    models: PathLike | Sequence[PathLike],
    targets: str | Sequence[str] = (),
    *,
    models_dir: PathLike | Sequence[PathLike] = (),
    config: PathLike | None = None,
    prompter: Prompter | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Read the models whole, plan them for any targets, and describe each.

    The first fault is raised, and its `reports` describe every model and target.
    """
    from orchestrator.building.inspection import inspect_models

    chosen = _options(options)
    with _context(config, None, prompter) as context:
        return inspect_models(
            _several(models), _several(targets), chosen, context, _folders(models_dir)
        )


def run(
    model: PathLike,
    images: PathLike | Sequence[PathLike],
    *,
    threshold: float = 0.25,
    iou: float = 0.7,
    out: PathLike | None = None,
    models_dir: PathLike | Sequence[PathLike] = (),
    config: PathLike | None = None,
    listener: Listener | None = None,
    target: str | None = None,
    prompter: Prompter | None = None,
    **options: Any,
) -> RunResult:
    """Run a model on images and folders of them, and draw the results into `out`.

    With a `target` that has a GPU its engine runs there, and otherwise its FP32 graph runs here.
    """
    from orchestrator.building.context import one_target
    from orchestrator.building.run_command import run_images
    from orchestrator.formats.lookup import find_models

    for flag, value in (("--threshold", threshold), ("--iou", iou)):
        if not 0 <= value <= 1:
            raise InputError(f"{flag} is {value:g}.", "Give a number from 0 to 1.")
    chosen = _options(options)
    with _context(config, listener, prompter) as context:
        model_set = find_models(model, chosen, context.config, _folders(models_dir))
        first, *others = model_set.models
        if others:
            raise InputError(f"{model} is several networks.", "Give --model the file of one.")
        found = one_target(target, "--target", context) if target else None
        about = context.about(first.name)
        try:
            with model_set.naming_keys(), first.files.unchanged():
                return run_images(
                    model_set,
                    _folders(images),
                    found,
                    about,
                    threshold=threshold,
                    iou=iou,
                    out=_path(out),
                )
        finally:
            about.reporter.done()


def verify(
    engine: PathLike,
    target: str | None = None,
    *,
    samples: PathLike | None = None,
    config: PathLike | None = None,
    listener: Listener | None = None,
    prompter: Prompter | None = None,
) -> dict[str, Check]:
    """Check an engine again, by its path, key or model name, and return each check."""
    from orchestrator.building.reverify import reverify
    from orchestrator.store.search import find_engine

    with _context(config, listener, prompter) as context:
        manifest, path = find_engine(engine, context.store)
        about = context.about(manifest.model.name)
        try:
            return reverify(manifest, path, target, _path(samples), about)
        finally:
            about.reporter.done()


def compare(
    model: PathLike,
    target: str,
    *,
    precision: str | Sequence[str] | None = None,
    size: str | int | Sequence[str | int] | None = None,
    dla: int | str | Sequence[int | str | None] | None = None,
    html: PathLike | None = None,
    models_dir: PathLike | Sequence[PathLike] = (),
    config: PathLike | None = None,
    force: bool = False,
    listener: Listener | None = None,
    prompter: Prompter | None = None,
    **options: Any,
) -> CompareResult:
    """Build every combination of `precision`, `size` and `dla` into the store, and measure each.

    `dla=["none", 0]` is the GPU and core 0. A variant that is stopped comes back with its `error`.
    """
    from orchestrator.tuning.comparing import compare_variants

    chosen = _options(options)
    precisions = [_options({"precision": each}).precision for each in _several(precision or ())]
    sizes = [_options({"size": each}).size for each in _several(() if size is None else size)]
    cores = [_dla_core(each) for each in _several(() if dla is None else dla)]
    if html is not None:
        _require_writable_page(Path(html))
    with _context(config, listener, prompter, force=force) as context:
        result = compare_variants(
            model,
            target,
            chosen,
            context,
            precisions=precisions,
            sizes=sizes,
            cores=cores,
            folders=_folders(models_dir),
        )
    if html is not None:
        from orchestrator.tuning.page import write_page

        write_page(result, Path(html))
    return result


def profile(
    engine: PathLike,
    target: str | None = None,
    *,
    config: PathLike | None = None,
    listener: Listener | None = None,
    prompter: Prompter | None = None,
) -> ProfileResult:
    """Time each layer of an engine, which is named by its path, key or model."""
    from orchestrator.store.search import find_engine
    from orchestrator.tuning.profiling import profile_engine

    with _context(config, listener, prompter) as context:
        manifest, path = find_engine(engine, context.store)
        about = context.about(manifest.model.name)
        try:
            return profile_engine(manifest, path, target, about)
        finally:
            about.reporter.done()


def engines(*, remote: bool = False, config: PathLike | None = None) -> list[Manifest]:
    """The manifests in the store, or with `remote` in the registry, newest first."""
    from orchestrator.store.engines import Entry, Store

    if remote:
        from orchestrator.store.transfers import registry_of

        return registry_of(load_config(_path(config)).store).listing().manifests
    return [entry.manifest for entry in Store().entries() if isinstance(entry, Entry)]


def push_engines(
    engines: PathLike | Sequence[PathLike] | None = None,
    *,
    force: bool = False,
    config: PathLike | None = None,
    listener: Listener | None = None,
) -> list[TransferResult]:
    """Push engines to the registry, by path, key or model; by default the whole store."""
    from orchestrator.store.transfers import push

    names = None if engines is None else _several(engines)
    return push(names, load_config(_path(config)).store, Reporter(listener), force=force)


def pull_engines(
    engines: str | Sequence[str],
    *,
    force: bool = False,
    config: PathLike | None = None,
    listener: Listener | None = None,
) -> list[TransferResult]:
    """Pull engines from the registry into the store, by key or model."""
    from orchestrator.store.transfers import pull

    return pull(
        _several(engines), load_config(_path(config)).store, Reporter(listener), force=force
    )


def export_engines(
    engines: PathLike | Sequence[PathLike],
    format: str,  # noqa: A002 - as the flag is spelt
    out: PathLike,
    *,
    names: PathLike | None = None,
    force: bool = False,
) -> list[ExportResult]:
    """Write a folder in `out` for each model, for `python`, `triton` or `deepstream`."""
    from orchestrator.export.formats import export

    return export(_several(engines), format, Path(out), _path(names), force=force)


def fetch(
    name: str,
    models_dir: PathLike = "models",
    *,
    mirror: str | None = None,
    listener: Listener | None = None,
) -> list[FetchedFile]:
    """Download a well-known model. Its licence goes to the listener first, as a note."""
    from orchestrator.formats.zoo import catalog, catalog_entry_for, download

    if not (entry := catalog_entry_for(name)):
        raise InputError(f"{name!r} is not a model that can be fetched.", suggest(name, catalog()))
    reporter = Reporter(listener, entry.name)
    reporter.note(f"licence: {entry.licence}")
    try:
        return download(entry, Path(models_dir), mirror, reporter)
    finally:
        reporter.done()


@contextmanager
def _context(
    config: PathLike | None,
    listener: Listener | None,
    prompter: Prompter | None,
    *,
    force: bool = False,
    detach: bool = False,
) -> Iterator[Context]:
    from orchestrator.building.context import Context
    from orchestrator.remote.transports.connections import Connections

    loaded = load_config(_path(config))
    with Connections(prompter) as connections:
        yield Context.of(loaded, connections, Reporter(listener), force=force, detach=detach)


def _options(values: dict[str, Any]) -> Options:
    given = {key: value for key, value in values.items() if value is not None}
    return validate(Options, given, lambda key: flag_of(key.partition(".")[0]))


def _dla_core(value: int | str | None) -> int | None:
    if not isinstance(value, str):
        return _options({"dla": value}).dla
    if not re.fullmatch(r"none|[0-9]{1,4}", value):
        raise InputError(f"--dla is {value!r}.", "Give a core's number, or `none` for the GPU.")
    return None if value == "none" else int(value)


def _require_writable_page(path: Path) -> None:
    """Before the builds, which may take hours."""
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--html cannot write {path}.", "Name a .html file.")
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"{nearest} is not a writable folder.", "Give --html another path.")


def _several(value: Any) -> list[Any]:
    return [value] if isinstance(value, PathLike | int) else list(value)


def _folders(value: PathLike | Sequence[PathLike]) -> list[Path]:
    return [Path(folder) for folder in _several(value)]


def _path(value: PathLike | None) -> Path | None:
    return None if value is None else Path(value)
