"""A folder for a Python program: the engine, and the runtime that loads it."""

from collections.abc import Sequence
from dataclasses import replace

from orchestrator.export.engine import ExportedEngine, only_engine
from orchestrator.export.folder import ExportFolder
from orchestrator.locations import package_sources


def python_folder(engines: Sequence[ExportedEngine]) -> ExportFolder:
    engine = only_engine(engines, "a folder holds")
    if engine.names:
        model = engine.manifest.model.model_copy(
            update={"class_names": tuple(engine.class_labels())}
        )
        engine = replace(engine, manifest=engine.manifest.model_copy(update={"model": model}))
    file = engine.manifest.engine.file
    step = f"In that folder: from orchestrate_runtime import Model; Model({file!r})(frame)"
    warnings = []
    if not engine.manifest.model.preprocessing:
        warnings.append("It declares no preprocessing, so the runtime takes tensors, in `infer`.")
    return ExportFolder(
        engine.name, {**runtime_texts(), **engine.files(file)}, (step,), tuple(warnings)
    )


def runtime_texts() -> dict[str, str]:
    return {
        name: path.read_text(encoding="utf-8")
        for name, path in package_sources("orchestrate_runtime").items()
    }
