"""Getting the engine for a request: from the store if it is there, else by building it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from orchestrator.building.context import Context
from orchestrator.building.jobs import Detached
from orchestrator.building.local_faults import local_faults
from orchestrator.building.request import BuildRequest
from orchestrator.store.engines import DamagedEntry, Entry, Store
from orchestrator.store.identity import differences


@dataclass(frozen=True)
class Obtained:
    entry: Entry
    built: bool
    reason: str | None
    """Why it had to be built, or what is notable about the stored one."""


def get_or_build(request: BuildRequest, context: Context) -> Obtained:
    store = context.store
    if not context.force and isinstance(entry := store.get(request.key), Entry):
        return _stored(entry, request)
    context.reporter.stage("preparing")
    with build_lock(request.key, context):
        found = store.get(request.key)
        if isinstance(found, Entry) and not (context.force and _predates(found, context)):
            return _stored(found, request)
        reason = why_build(request, store)
        context.reporter.note(f"to be built: {reason}")
        for warning in request.plan.warnings:
            context.reporter.warn(warning)
        # Only a real build pays for importing numpy and onnx.
        from orchestrator.building.engine_build import build_engine

        return Obtained(build_engine(request, context), built=True, reason=reason)


@contextmanager
def build_lock(key: str, context: Context) -> Iterator[None]:
    """For making the entry of a key, which another command may have done by then."""

    def before_waiting() -> None:
        context.reporter.stage("waiting for another command that is building it")
        if context.detach:
            raise Detached("that of another command on this machine")

    with local_faults(context.store.root), context.store.building(key, before_waiting):
        yield


def why_build(request: BuildRequest, store: Store) -> str:
    """How the request differs from the nearest earlier build of its model."""
    found = store.get(request.key)
    if isinstance(found, DamagedEntry):
        return f"the stored engine is damaged: {found.problem}"
    if found:
        return "--force was given"
    paths = {str(path) for path in request.plan.model.files.values()}
    changes = [
        differences(entry.manifest.identity, request.identity)
        for entry in store.entries()
        if isinstance(entry, Entry)
        and (
            entry.manifest.model.name == request.plan.model.name
            or paths.intersection(file.path for file in entry.manifest.model.files.values())
        )
    ]
    nearest = min(changes, key=len, default=["it has not been built before"])
    return ", ".join(nearest)


def _predates(entry: Entry, context: Context) -> bool:
    """Even with --force, hosts of one fingerprint share the build that this command made."""
    return entry.manifest.created < context.started


def _stored(entry: Entry, request: BuildRequest) -> Obtained:
    old, new = entry.manifest.build.recipe, request.recipe
    changed = [name for name in new if old.get(name, new[name]) != new[name]]
    note = f"made with an older recipe ({', '.join(changed)}); --force rebuilds it"
    return Obtained(entry, built=False, reason=note if changed else None)
