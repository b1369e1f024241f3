"""The `[store]` table, and the variables that override it."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field

from orchestrator.errors import InputError, suggest
from orchestrator.values import Setting

if TYPE_CHECKING:
    from orchestrate_oci.address import RepositoryAddress

REGISTRY_VARIABLE = "ORCHESTRATE_REGISTRY"
READ_ONLY_VARIABLE = "ORCHESTRATE_REGISTRY_READ_ONLY"
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class StoreSettings(Setting):
    registry: str | None = Field(
        None, description=f"The repository that the team shares, or `{REGISTRY_VARIABLE}`."
    )
    read_only: bool = Field(False, description=f"Never push to it, or `{READ_ONLY_VARIABLE}`.")
    ca_bundle: Path | None = Field(None, description="The certificate of its private CA.")

    def with_environment(self, origin: object) -> "StoreSettings":
        """An empty variable counts as unset, since that is how CI systems pass one that is."""
        registry, place = self.registry, f"{origin}: store.registry"
        if chosen := os.environ.get(REGISTRY_VARIABLE, "").strip():
            registry, place = chosen, REGISTRY_VARIABLE
        if registry is not None:
            checked_repository(registry, place)
        word = os.environ.get(READ_ONLY_VARIABLE, "").strip().lower()
        if word and word not in _TRUTH:
            raise InputError(f"{READ_ONLY_VARIABLE} cannot be {word!r}.", suggest(word, _TRUTH))
        return self.model_copy(
            update={"registry": registry, "read_only": _TRUTH.get(word, self.read_only)}
        )


def checked_repository(text: str, place: str) -> "RepositoryAddress":
    """The message does not repeat `text`, which may hold a password."""
    from orchestrate_oci.address import parse_repository

    if not (address := parse_repository(text)):
        raise InputError(
            f"{place} is not the address of a repository.",
            "Write it as registry.example.com/vision/engines: in lower case, with no tag and no "
            "password. `docker login` stores a password.",
        )
    return address
