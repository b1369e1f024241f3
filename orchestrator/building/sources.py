"""The one way to get an engine: from the store, or else from the first source that can give it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Protocol

from orchestrator.building.context import Context, Detached, local_file_errors
from orchestrator.building.request import BuildRequest, relocated
from orchestrator.building.reusable import Reuse, WantedEngine, find_reuse
from orchestrator.building.reuse import describe_reuse, reuse_engine, reused_manifest
from orchestrator.errors import Blocked, OrchestrateError
from orchestrator.planning.plan import Plan
from orchestrator.platforms.application import build_mismatch
from orchestrator.store.engines import DamagedEntry, Entry, Store
from orchestrator.store.identity import differences
from orchestrator.store.manifest import Manifest
from orchestrator.strategies.base import NotReusable
from orchestrator.values import digest_of

if TYPE_CHECKING:
    from orchestrator.store.shared import SharedStore

MAX_PARALLEL_BUILDS = 16

SourceKind = Literal["store", "registry", "device", "build"]


@dataclass(frozen=True)
class ResolvedEngine:
    """Where an engine came from, where it would in a dry run, or why there is none."""

    source: SourceKind
    host: str | None = None
    entry: Entry | None = None
    manifest: Manifest | None = None
    """Known for all but an engine that is still to be built."""
    reason: str | None = None
    """Why it had to be built, or what was reused."""
    error: OrchestrateError | None = None
    checked_on: str | None = None
    """The host that runs a reused engine, if its checks must be repeated."""

    @property
    def existed(self) -> bool:
        """Whether it is, or would be, there without a build: what results call `cached`."""
        return self.source in ("store", "registry")

    def stored_as(self, entry: Entry) -> "ResolvedEngine":
        return replace(self, entry=entry, manifest=entry.manifest)


class StoreQuery(Protocol):
    """What a stored engine must match. The key may lack TensorRT's fourth number."""

    @property
    def key(self) -> str: ...

    @property
    def tensorrt(self) -> str | None: ...


class EngineSource(ABC):
    """One way to put an engine into the store."""

    kind: SourceKind
    host: str | None

    @abstractmethod
    def preview(self) -> ResolvedEngine:
        """What `fetch` would do. It changes nothing."""

    @abstractmethod
    def fetch(self) -> ResolvedEngine:
        """Add the engine to the store. The caller has locked its key."""

    def falls_back(self, error: OrchestrateError) -> bool:
        """Whether to try the next source after `fetch` raised this. If so, warn the user."""
        return False


class BuildSource(EngineSource):
    kind = "build"

    def __init__(self, request: BuildRequest, context: Context) -> None:
        self.host = request.plan.target.name
        self._request, self._context = request, context

    def preview(self) -> ResolvedEngine:
        return ResolvedEngine(
            "build", self.host, reason=_why_build(self._request, self._context.store)
        )

    def fetch(self) -> ResolvedEngine:
        reporter = self._context.reporter
        reporter.stage("preparing")
        planned = self.preview()
        reporter.note(f"to be built: {planned.reason}")
        for warning in self._request.plan.warnings:
            reporter.warn(warning)
        # Only a real build pays for importing numpy and onnx.
        from orchestrator.building.engine import build_engine

        with self._request.model_set.naming_keys():
            return planned.stored_as(build_engine(self._request, self._context))


class ReuseSource(EngineSource):
    """An engine of another key. It needs a `plan` only if its checks must be repeated."""

    def __init__(self, reuse: Reuse, plan: Plan | None, context: Context) -> None:
        self.host = reuse.engine.host
        self.kind = "device" if self.host else "store"
        self._reuse, self._plan, self._context = reuse, plan, context

    def preview(self) -> ResolvedEngine:
        reuse, plan = self._reuse, self._plan
        return ResolvedEngine(
            self.kind,
            self.host,
            manifest=reused_manifest(reuse, reuse.engine.manifest.model.class_names, self._context),
            reason=describe_reuse(reuse, done=False),
            checked_on=plan.target.name if plan and reuse.carryover.needs_run else None,
        )

    def fetch(self) -> ResolvedEngine:
        self._context.reporter.stage("reusing")
        entry = reuse_engine(self._reuse, self._plan, self._context)
        reason = describe_reuse(self._reuse, done=True)
        return replace(self.preview(), reason=reason).stored_as(entry)

    def falls_back(self, error: OrchestrateError) -> bool:
        if must_build := isinstance(error, NotReusable):
            self._context.reporter.warn(f"An existing engine is not reused. {error.cause}")
        return must_build


class RegistrySource(EngineSource):
    kind = "registry"
    host = None

    def __init__(self, manifest: Manifest, shared: "SharedStore", context: Context) -> None:
        self._manifest, self._shared, self._context = manifest, shared, context

    def preview(self) -> ResolvedEngine:
        reason = f"it would be pulled from {self._shared.engines.address}"
        return ResolvedEngine("registry", manifest=self._manifest, reason=reason)

    def fetch(self) -> ResolvedEngine:
        registry, context = self._shared.engines, self._context
        entry = registry.pull(self._manifest, context.store, context.reporter)
        return ResolvedEngine("registry", reason=f"pulled from {registry.address}").stored_as(entry)

    def falls_back(self, error: OrchestrateError) -> bool:
        self._shared.note_failed_pull(self._manifest, error, self._context.reporter)
        return True


def queue_of(host: str | None, key: str, context: Context) -> str | None:
    """Builds in one queue run in turn. On a pool each has its own, as the cluster queues them."""
    declared = context.config.hosts.get(host) if host else None
    return key if declared and declared.kubernetes else host


def registry_sources(wanted: WantedEngine, context: Context) -> Iterator[EngineSource]:
    """The registry, if it has the engine."""
    if not (shared := context.shared) or context.force:
        return
    if not (found := shared.find(digest_of(wanted.identity), context.reporter)):
        return
    if mismatch := build_mismatch(found.build.tensorrt, wanted.tensorrt):
        context.reporter.note(f"The registry's engine was {mismatch}.")
        return
    # The registry does not get to choose the name of a file in the store.
    manifest = found.delivered_as(wanted.file, wanted.model.name)
    yield RegistrySource(relocated(manifest, wanted.model_set, wanted.model), shared, context)


def sources_for(request: BuildRequest, context: Context) -> Iterator[EngineSource]:
    """The registry, reuse, else a build. Each is looked at only once it is needed."""
    plan = request.plan
    wanted = WantedEngine(
        request.model_set,
        plan.model,
        request.identity,
        plan.engine_name,
        request.tensorrt,
        plan.environment.has_gpu,
    )
    yield from registry_sources(wanted, context)
    if reuse := find_reuse(wanted, context):
        yield ReuseSource(reuse, plan, context)
    yield BuildSource(request, context)


def get_or_build(
    wanted: StoreQuery, sources: Iterable[EngineSource], context: Context
) -> ResolvedEngine:
    """Try the store, then each source. Errors go into the result; only `Detached` is raised."""
    failures: list[ResolvedEngine] = []
    try:
        if stored := _from_store(wanted, context):
            return stored
        with build_lock(wanted.key, context):
            for source in sources:
                # It may be stored by now: by another command, or by a source that then failed.
                if stored := _from_store(wanted, context):
                    return stored
                try:
                    with local_file_errors(context.store.root):
                        return _shared(source.fetch(), context)
                except OrchestrateError as error:
                    failures.append(ResolvedEngine(source.kind, source.host, error=error))
                    if not source.falls_back(error):
                        return failures[-1]
    except OrchestrateError as error:
        return ResolvedEngine("build", error=error)
    return next((failure for failure in failures if failure.source == "build"), failures[0])


def preview(
    wanted: StoreQuery, sources: Iterable[EngineSource], context: Context
) -> ResolvedEngine:
    """What `get_or_build` would try first."""
    try:
        return _from_store(wanted, context) or next(iter(sources)).preview()
    except Blocked as error:
        return ResolvedEngine("build", error=error)


@contextmanager
def build_lock(key: str, context: Context) -> Iterator[None]:
    """Lock a key, so that only one command builds it."""

    def before_waiting() -> None:
        context.reporter.stage("waiting for another command that is building it")
        if context.detach:
            raise Detached("that of another command on this machine")

    with local_file_errors(context.store.root), context.store.lock_key(key, before_waiting):
        yield


def _shared(found: ResolvedEngine, context: Context) -> ResolvedEngine:
    """Push an entry that was made here. One from a device is not vouched for to the team."""
    if context.shared and found.entry and found.source in ("store", "build"):
        context.shared.push_engine(found.entry, context.reporter)
    return found


def _from_store(wanted: StoreQuery, context: Context) -> ResolvedEngine | None:
    if not isinstance(entry := context.store.get(wanted.key), Entry):
        return None
    if build_mismatch(entry.manifest.build.tensorrt, wanted.tensorrt):
        return None
    # Even with --force, hosts of one fingerprint share the build that this command made.
    if context.force and entry.manifest.built < context.started:
        return None
    return ResolvedEngine("store").stored_as(entry)


def _why_build(request: BuildRequest, store: Store) -> str:
    """How the request differs from the nearest earlier build of its model for that device."""
    found = store.get(request.key)
    if isinstance(found, DamagedEntry):
        return f"the stored engine is damaged: {found.problem}"
    if found:
        mismatch = build_mismatch(found.manifest.build.tensorrt, request.tensorrt)
        return f"the stored engine was {mismatch}" if mismatch else "--force was given"
    paths = {str(path) for path in request.plan.model.files.values()}
    earlier = [
        entry.manifest
        for entry in store.entries()
        if isinstance(entry, Entry)
        and (
            entry.manifest.model.name == request.plan.model.name
            or paths.intersection(file.path for file in entry.manifest.model.files.values())
        )
    ]
    if not earlier:
        return "it has not been built before"
    changes = [
        differences(manifest.identity, request.identity)
        for manifest in earlier
        if manifest.fingerprint.device == request.plan.environment.fingerprint.device
    ]
    nearest = min(
        changes, key=len, default=["it has not been built for this kind of device before"]
    )
    return ", ".join(nearest)
