"""A plan with the key that its engine is stored under."""

import os
from dataclasses import dataclass
from pathlib import Path

from orchestrator.files import sha256_of
from orchestrator.formats.base import Model
from orchestrator.formats.lookup import ModelSet
from orchestrator.locations import bundled
from orchestrator.planning.plan import Plan
from orchestrator.store.digests import Digests
from orchestrator.store.identity import Identity, file_digests, identify, onnx_hashes
from orchestrator.store.manifest import Manifest, ModelRecord, SourceFile
from orchestrator.values import Check, digest_of
from orchestrator.version import __version__

_DLA_REWRITES = "DLA rewrites"


@dataclass(frozen=True)
class BuildRequest:
    model_set: ModelSet
    plan: Plan
    identity: Identity

    @classmethod
    def of(cls, model_set: ModelSet, plan: Plan, digests: Digests) -> "BuildRequest":
        identity = identify(plan.model, plan.options, plan.environment.fingerprint, digests)
        return cls(model_set, plan, identity)

    @property
    def key(self) -> str:
        return digest_of(self.identity)

    @property
    def tensorrt(self) -> str:
        return self.plan.environment.tensorrt

    @property
    def recipe(self) -> dict[str, str]:
        """How the engine would be made today. A new recipe is reported, but rebuilds nothing."""
        plugins = {
            f"plugin {name}": _digest_of_sources(bundled("plugins") / name)
            for name in self.plan.route.plugins
        }
        route = self.plan.route
        fits_dla = route.for_dla and route.name == "onnx" and not self.plan.options.dla_exact
        dla = {_DLA_REWRITES: "2"} if fits_dla else {}
        return {"converter": __version__, **plugins, **dla, **self.plan.environment.recipe}

    def completed(self, manifest: Manifest) -> Manifest:
        """A stored manifest, with what an earlier version did not read from the model's file."""
        paths = [Path(file.path) for file in manifest.model.files.values()]
        if not any(map(os.path.exists, paths)):  # It was pulled, or its project has moved.
            manifest = relocated(manifest, self.model_set, self.plan.model)
        model, record = self.plan.model, manifest.model
        build = manifest.build.model_copy(update={"precision": self.plan.strategy.precision})
        if not model.notes:
            return manifest.model_copy(update={"build": build})
        checks = manifest.checks
        if model.head.is_detector and not (record.layout and model.head.agrees_with(record.layout)):
            reason = (
                "its layout was not known when it was built; `engines verify --samples` checks them"
            )
            checks = checks | {"detections": Check.not_run(reason)}
        preprocessing = model.preprocessing and model.preprocessing.model_dump(mode="json")
        facts = {
            "layout": model.layout,
            "preprocessing": record.preprocessing or preprocessing,
            "classes": model.describe().get("classes"),
            "class_names": record.class_names or model.names,
            "keypoints": model.head.keypoints,
            "constants": model.constant_values(),
        }
        record = ModelRecord.model_validate(record.model_dump() | facts)
        return manifest.model_copy(update={"model": record, "build": build, "checks": checks})

    def recipe_note(self, manifest: Manifest) -> str | None:
        """Say so if a stored engine was made with another recipe than today's."""
        old, new = manifest.build.recipe, self.recipe
        subgraphs = manifest.check("dla_placement").figures.get("subgraphs")
        if isinstance(subgraphs, list | tuple) and len(subgraphs) > 1:  # Or else it gains nothing.
            old = {_DLA_REWRITES: "1"} | old
        changed = ", ".join(name for name in new if old.get(name, new[name]) != new[name])
        return f"made with an older recipe ({changed}); --force rebuilds it" if changed else None


def relocated(manifest: Manifest, model_set: ModelSet, model: Model) -> Manifest:
    """A manifest from another machine, with the paths that the same files have here.

    By those, `engines verify` finds the model, and a later build knows its own engine.
    """
    files = {
        role: file.model_copy(update={"path": str(model.files[role])})
        for role, file in manifest.model.files.items()
        if role in model.files
    }
    folders = tuple(map(str, model_set.folders))
    place = {"source": model_set.source, "folders": folders, "files": files}
    options = model_set.options.model_dump(mode="json", exclude_unset=True)
    return manifest.model_copy(
        update={"model": manifest.model.model_copy(update=place), "options": options}
    )


def model_record(
    model_set: ModelSet, model: Model, class_names: tuple[str, ...], digests: Digests
) -> ModelRecord:
    """The model as it was loaded. Its files may be gone by now."""
    hashes, onnx = file_digests(model, digests), onnx_hashes(model, digests)
    return ModelRecord(
        name=model.name,
        format=model.format,
        source=model_set.source,
        folders=tuple(map(str, model_set.folders)),
        files={
            role: SourceFile(path=str(path), sha256=hashes[role], size=model.files.size_of(role))
            for role, path in model.files.items()
        },
        onnx_network=onnx.network if onnx else None,
        settings=model.settings,
        preprocessing=model.preprocessing and model.preprocessing.model_dump(mode="json"),
        layout=model.layout,
        classes=model.describe().get("classes"),
        class_names=class_names,
        keypoints=model.head.keypoints,
        constants=model.constant_values(),
    )


def _digest_of_sources(folder: Path) -> str:
    sources = {path.name: sha256_of(path) for path in folder.iterdir() if path.is_file()}
    return digest_of(sources)[:16]
