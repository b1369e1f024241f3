"""Writing down a finished build as a manifest."""

from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from orchestrator.building.build_log import BuildLog
from orchestrator.building.context import Context
from orchestrator.building.jobs import JobResult
from orchestrator.building.request import BuildRequest
from orchestrator.checks import Check
from orchestrator.files import sha256_of
from orchestrator.platforms.facts import Facts
from orchestrator.store.manifest import (
    BuildRecord,
    EngineFile,
    Manifest,
    ModelRecord,
    PluginFile,
    SourceFile,
    TargetRecord,
)


def make_manifest(
    request: BuildRequest,
    context: Context,
    model: ModelRecord,
    finished: JobResult,
    files: Sequence[Path],
    checks: dict[str, Check],
    log: BuildLog,
) -> Manifest:
    """`files` are the engine, then its plugins."""
    plan, result = request.plan, finished.result
    return Manifest(
        key=request.key,
        identity=request.identity,
        created=datetime.now(timezone.utc),
        model=model,
        options=plan.options.model_dump(mode="json", exclude_unset=True),
        command=context.command,
        target=TargetRecord(
            name=plan.target.name, host=plan.target.host.name, facts=_lasting(plan.target.facts)
        ),
        fingerprint=plan.environment.fingerprint,
        build=BuildRecord(
            runner=plan.environment.runner,
            generation=plan.environment.generation,
            tensorrt=result.tensorrt or plan.environment.tensorrt,
            route=plan.route.name,
            decode=plan.route.decode,
            precision=plan.options.precision,
            dla_core=plan.options.dla,
            workspace_mib=plan.workspace_mib,
            image=finished.image,
            recipe=request.recipe,
        ),
        engine=EngineFile(
            file=plan.engine_name,
            **_content_of(files[0]),
            tensors=result.tensors,
            implicit_batch=result.implicit_batch,
            compute_capabilities=result.compute_capabilities or (),
        ),
        plugins=tuple(PluginFile(file=path.name, **_content_of(path)) for path in files[1:]),
        calibration=checks["int8"].figures["calibration"] if "int8" in checks else None,
        checks=checks,
        warnings=tuple(dict.fromkeys([*log.warnings, *result.warnings])),
        timings=log.timings,
    )


def _content_of(path: Path) -> dict[str, Any]:
    return {"sha256": sha256_of(path), "size": path.stat().st_size}


def model_record(request: BuildRequest) -> ModelRecord:
    model, hashes = request.plan.model, request.identity["files"]
    classes = model.describe().get("classes")
    return ModelRecord(
        name=model.name,
        format=model.format,
        source=request.selection.source,
        folders=tuple(map(str, request.selection.folders)),
        files={
            role: SourceFile(path=str(path), sha256=hashes[role], size=path.stat().st_size)
            for role, path in model.files.items()
        },
        settings=model.settings,
        preprocessing=model.preprocessing and model.preprocessing.model_dump(mode="json"),
        layout=model.layout,
        classes=classes,
        class_names=model.class_names(request.plan.options),
    )


def _lasting(facts: Facts) -> Facts:
    """A host's other images, and errors that quote its settings, do not go with the engine."""
    docker = facts.docker and facts.docker.model_copy(update={"images": (), "problem": None})
    return facts.model_copy(update={"docker": docker})
