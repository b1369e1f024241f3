"""A plan with the key that its engine is stored under."""

from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.files import sha256_of
from orchestrator.formats.lookup import ModelSet
from orchestrator.locations import bundled
from orchestrator.planning.plan import Plan
from orchestrator.store.digests import Digests
from orchestrator.store.identity import Identity, differences, identify
from orchestrator.store.manifest import Manifest
from orchestrator.values import digest_of
from orchestrator.version import __version__


@dataclass(frozen=True)
class BuildRequest:
    model_set: ModelSet
    plan: Plan
    identity: Identity

    @classmethod
    def of(cls, model_set: ModelSet, plan: Plan, digests: Digests) -> "BuildRequest":
        identity = identify(plan.model, plan.options, plan.environment.fingerprint, digests)
        return cls(model_set, plan, identity)

    def require_unchanged(self, digests: Digests) -> None:
        """Raise if an input changed after it was hashed, since the key would then be wrong."""
        now = BuildRequest.of(self.model_set, self.plan, digests)
        if now.key != self.key:
            changes = differences(self.identity, now.identity)
            raise InputError(
                f"Since the command began, {', '.join(changes)}.", "Run the command again."
            )

    @property
    def key(self) -> str:
        return digest_of(self.identity)

    @property
    def recipe(self) -> dict[str, str]:
        """How the engine would be made today. A new recipe is reported, but rebuilds nothing."""
        plugins = {
            f"plugin {name}": _digest_of_sources(bundled("plugins") / name)
            for name in self.plan.route.plugins
        }
        return {"converter": __version__, **plugins, **self.plan.environment.recipe}

    def recipe_note(self, manifest: Manifest) -> str | None:
        """Say so if a stored engine was made with another recipe than today's."""
        old, new = manifest.build.recipe, self.recipe
        changed = ", ".join(name for name in new if old.get(name, new[name]) != new[name])
        return f"made with an older recipe ({changed}); --force rebuilds it" if changed else None


def _digest_of_sources(folder: Path) -> str:
    sources = {path.name: sha256_of(path) for path in folder.iterdir() if path.is_file()}
    return digest_of(sources)[:16]
