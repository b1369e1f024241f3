"""Which project and host a deployment belongs to, so that no other replaces its engines."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from orchestrator.config.load import Config
from orchestrator.errors import Blocked
from orchestrator.fleet.desired import Deployment
from orchestrator.fleet.project import Project, operator
from orchestrator.fleet.snapshot import ObservedDeployment, Owner, Snapshot

MAX_MARKS = 20


class OtherHost(Blocked):
    """The project's own deployment, under another name for its host."""


def claim(found: ObservedDeployment, project: Project) -> Owner:
    """The owner to record when `project` deploys there."""
    old = found.snapshot.owner if _is_recorded_owner(found, project) else None
    marks = dict.fromkeys([*project.marks, *(old.marks if old else ())])
    return Owner(
        project=project.name or (old.project if old else None),
        history_mark=project.history_mark or (old.history_mark if old else None),
        marks=tuple(marks)[:MAX_MARKS],
        models=tuple(found.deployment.models),
        host=found.host.name,
        paths=tuple(sorted({found.deployment.path, *(old.paths if old else ())})),
        by=operator(),
    )


def other_project(found: ObservedDeployment, project: Project, config: Config) -> Blocked | None:
    owner, live = found.snapshot.owner, found.snapshot.live
    if owner and not _is_recorded_owner(found, project):
        name, by, models = f" ({owner.project})" if owner.project else "", owner.by, owner.models
    elif live and not owner and not _came_from(found.snapshot, found.deployment, project, config):
        name, by, models = "", live.by, tuple(engine.model for engine in live.engines.values())
    else:
        return None
    return Blocked(
        f"{found.deployment} belongs to another project{name}: "
        f"{by} deployed {', '.join(models)} there.",
        "Choose another `path`, or replace it with `orchestrate fleet refresh --take-over`.",
    )


def other_host(found: ObservedDeployment) -> OtherHost | None:
    if not (owner := found.snapshot.owner) or owner.host == found.host.name:
        return None
    return OtherHost(
        f"{found.deployment} was deployed to as {owner.host}.",
        "Check the host's address. If it was renamed or cloned, "
        "run `orchestrate fleet refresh --take-over`.",
    )


def duplicates(devices: Iterable[ObservedDeployment]) -> Iterator[tuple[Deployment, Blocked]]:
    """Of the declarations that reach one folder, all but its owner, or else all but the first."""
    first: dict[tuple[str, ...], Deployment] = {}
    for found in sorted(devices, key=lambda found: not _is_as_recorded(found)):
        chosen = first.setdefault(found.snapshot.location, found.deployment)
        if chosen is not found.deployment:
            yield (
                found.deployment,
                Blocked(
                    f"{found.deployment} is the same folder as {chosen}.",
                    "Give the host one name and the path one spelling, so that the tables merge.",
                ),
            )


def _is_as_recorded(found: ObservedDeployment) -> bool:
    owner = found.snapshot.owner
    return bool(owner and owner.host == found.host.name and found.deployment.path in owner.paths)


def _is_recorded_owner(found: ObservedDeployment, project: Project) -> bool:
    """Take the strongest evidence that both sides have."""
    if not (owner := found.snapshot.owner):
        return False
    if owner.project and project.name:
        return owner.project == project.name
    if not set(owner.marks).isdisjoint(project.marks):
        return True
    if owner.history_mark and project.history_mark:
        return False
    return not set(owner.models).isdisjoint(found.deployment.models)


def _came_from(
    snapshot: Snapshot, deployment: Deployment, project: Project, config: Config
) -> bool:
    """Whether a live engine has one of the project's models' names, or was built in its folder."""
    assert snapshot.live
    names = {*deployment.models, *(config.models[name].source for name in deployment.models)}
    for file, engine in snapshot.live.engines.items():
        manifest = snapshot.manifest(file)
        if engine.model in names or (manifest and manifest.model.source in names):
            return True
        if manifest and Path(manifest.command.folder).is_relative_to(project.file.parent):
            return True
    return False
