"""Storing an existing engine under a new key, with a manifest of its own."""

from datetime import datetime, timezone
from pathlib import Path

from orchestrator.building.context import Context
from orchestrator.building.copies import input_copies
from orchestrator.building.request import model_record
from orchestrator.building.reusable import Reuse
from orchestrator.errors import OrchestrateError
from orchestrator.planning.plan import Plan
from orchestrator.store.engines import Entry
from orchestrator.store.identity import differences
from orchestrator.store.manifest import Manifest, ReuseRecord
from orchestrator.store.search import SHORT_KEY
from orchestrator.strategies.base import NotReusable
from orchestrator.values import Check, check_warnings, digest_of

MAX_SPARES_TRIED = 2


def reuse_engine(reuse: Reuse, plan: Plan | None, context: Context) -> Entry:
    """`plan` says where to repeat the checks, if they need it. Raises `NotReusable`."""
    store, model, options = context.store, reuse.wanted.model, reuse.wanted.model_set.options
    with store.scratch() as scratch, input_copies(scratch, store.digests) as copies:
        names = model.class_names(copies.of_data(model, options, only="names"))
        manifest = reused_manifest(reuse, names, context)
        files = _fetch(reuse, manifest, scratch, context)
        if reuse.carryover.needs_run:
            from orchestrator.building.recheck import recheck  # It loads numpy and onnx.

            assert plan
            earlier = reuse.engine.manifest
            manifest = recheck(manifest, earlier, files, plan, copies, context, scratch)
        context.reporter.stage("storing")
        return store.add(manifest, {path.name: path for path in files})


def reused_manifest(reuse: Reuse, class_names: tuple[str, ...], context: Context) -> Manifest:
    """The new request's manifest. How and where the engine was built stays as it was."""
    wanted, earlier = reuse.wanted, reuse.engine.manifest
    return earlier.delivered_as(wanted.file).model_copy(
        update={
            "key": digest_of(wanted.identity),
            "identity": wanted.identity,
            "created": datetime.now(timezone.utc),
            "model": model_record(
                wanted.model_set, wanted.model, class_names, context.store.digests
            ),
            "options": wanted.model_set.options.model_dump(mode="json", exclude_unset=True),
            "command": context.command,
            "checks": reuse.carryover.checks,
            "warnings": _warnings_with(earlier, reuse.carryover.checks),
            "reused": ReuseRecord(key=earlier.key, built=earlier.built),
        }
    )


def _warnings_with(earlier: Manifest, checks: dict[str, Check]) -> tuple[str, ...]:
    """A check's warnings are replaced along with it, as under a new budget."""
    outdated = check_warnings(earlier.checks)
    lasting = [text for text in earlier.warnings if text not in outdated]
    return tuple(dict.fromkeys([*lasting, *check_warnings(checks)]))


def describe_reuse(reuse: Reuse, *, done: bool) -> str:
    earlier = reuse.engine.manifest
    changes = ", ".join(differences(earlier.identity, reuse.wanted.identity))
    return (
        f"the engine of {earlier.key[:SHORT_KEY]} {'was' if done else 'would be'} reused"
        f"{' and checked again' if reuse.carryover.needs_run else ''}: "
        f"{changes.replace('onnx changed', 'ONNX metadata changed')}"
    )


def _fetch(reuse: Reuse, manifest: Manifest, scratch: Path, context: Context) -> list[Path]:
    for number, engine in enumerate((reuse.engine, *reuse.spares[:MAX_SPARES_TRIED])):
        (folder := scratch / f"engine-{number}").mkdir()
        files = [folder / file.file for file in manifest.delivered]
        try:
            engine.copy_to(files)
            return files
        except OrchestrateError as error:
            context.reporter.warn(f"Not taken from {engine.host or 'the store'}: {error.cause}")
    raise NotReusable("No copy of it could be read.")
