"""A host's `kubernetes` table, which makes it a pool of like nodes."""

import re
from pathlib import Path

from pydantic import Field

from orchestrator.config.store import StoreSettings, checked_repository
from orchestrator.errors import InputError
from orchestrator.values import Setting

GPU_RESOURCE = "nvidia.com/gpu"
POOL_HOST_KEYS = {"name", "kubernetes", "groups", "builder", "tensorrt", "images"}
"""The other keys of a host describe one machine."""

_QUANTITY = re.compile(r"[\d.]+([eE][-+]?\d+|[numkMGTPE]|[KMGTPE]i)?")

Quantities = dict[str, str | int | float]


class PoolSettings(Setting):
    context: str | None = Field(None, description="In the kubeconfig; by default its current one.")
    namespace: str | None = Field(
        None, pattern="^[a-z0-9][a-z0-9-]{0,62}$", description="By default the context's."
    )
    node_selector: dict[str, str] = Field({}, description="The labels of the pool's nodes.")
    tolerations: tuple[dict[str, str | int], ...] = Field((), description="As in a pod's spec.")
    runtime_class: str | None = Field(None, description="Often `nvidia`, as on k3s.")
    pull_secrets: tuple[str, ...] = Field((), description="Secrets for pulling builder images.")
    limits: Quantities = Field({}, description='Beside one GPU, such as `{ memory = "16Gi" }`.')
    requests: Quantities = Field({}, description="By default, the limits.")
    registry: str | None = Field(
        None, description="The repository for inputs and results; by default that of `[store]`."
    )
    registry_secret: str | None = Field(
        None, description="The login that pods push with; by default the first pull secret."
    )
    image_registry: str | None = Field(
        None, description="The repository of builder images; by default `registry`."
    )
    ca_bundle: Path | None = Field(None, description="By default that of `[store]`.")
    wait_minutes: float = Field(60, gt=0, description="How long to wait for a GPU or a quota.")

    def completed(self, store: StoreSettings, place: str) -> "PoolSettings":
        """Check it, and take its defaults from `[store]`."""
        for key in ("registry", "image_registry"):
            if (text := getattr(self, key)) is not None:
                checked_repository(text, f"{place}.{key}")
        if GPU_RESOURCE in {*self.limits, *self.requests}:
            raise InputError(f"{place} sets {GPU_RESOURCE}.", "Remove it: a build takes one GPU.")
        for key, amounts in (("limits", self.limits), ("requests", self.requests)):
            for name, amount in amounts.items():
                lacks_unit = name == "memory" and re.fullmatch(r"[\d.]{1,6}m?", str(amount))
                if lacks_unit or not _QUANTITY.fullmatch(str(amount)):
                    raise InputError(
                        f"{place}.{key}.{name} cannot be {amount!r}.",
                        'Write it as Kubernetes does: memory = "16Gi", or cpu = "500m".',
                    )
        defaults = {
            "registry": self.registry or (None if store.read_only else store.registry),
            "image_registry": self.image_registry or self.registry or store.registry,
            "registry_secret": self.registry_secret or next(iter(self.pull_secrets), None),
            "ca_bundle": self.ca_bundle or store.ca_bundle,
        }
        return self.model_copy(update=defaults)
