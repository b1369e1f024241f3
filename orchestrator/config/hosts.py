"""What the user declares about a machine."""

import re
from pathlib import Path

from pydantic import Field

from orchestrator.config.pools import PoolSettings
from orchestrator.errors import Blocked
from orchestrator.options import RunnerName
from orchestrator.values import Setting

MAX_HOSTS = 10_000
MAX_IMAGES = 200
NAME_PATTERN = r"^\w[\w.@+-]*$"
NAME_RULE = "Use up to 100 letters, digits and . _ - + @, starting with a letter or digit."
# Names reach a shell through ProxyCommand's %h and %r, so none has a character special to one,
# but for the backslash of DOMAIN\USER, which is harmless before a letter.
SSH_USER = r"\w(?:[\w.@+-]|\\\w)*"
SSH_HOST = r"\w[\w.+-]*"


def is_name(name: str) -> bool:
    return bool(re.fullmatch(NAME_PATTERN, name)) and len(name.encode()) <= 100


class ImageSettings(Setting):
    """How builder images are made: `[images]` for every host, `[hosts.NAME.images]` for one."""

    base: dict[str, str] = Field(
        {}, max_length=MAX_IMAGES, description="Base images to use instead, by image name."
    )
    digests: dict[str, str] = Field(
        {}, max_length=MAX_IMAGES, description="Locked digests, by base image reference."
    )
    mirror: str | None = Field(None, description="A registry that stands in for nvcr.io.")
    index_url: str | None = Field(None, description="The Python package index.")
    proxy: str | None = Field(None, description="The HTTP proxy for image builds.")
    ca_bundle: Path | None = Field(None, description="Certificates to trust in image builds.")
    network: str | None = Field(None, description="The Docker network for image builds.")
    bindings_wheel: Path | None = Field(None, description="TensorRT bindings for the image.")


class Host(Setting):
    """A machine that builds or runs engines, or a pool of nodes that builds them."""

    name: str = Field(description="Taken from the table's name.")
    ssh: str | None = Field(
        None, description="ssh://USER@HOST:PORT or an alias; by default its name."
    )
    identity_file: Path | None = Field(None, description="A private key to try first, as `ssh -i`.")
    proxy_jump: str | None = Field(None, description="Jump hosts, as `ssh -J`.")
    board: str | None = Field(None, description="The board that the probe must find.")
    groups: tuple[str, ...] = Field((), description="The groups that it belongs to.")
    builder: bool = Field(False, description="Whether it builds for its whole fingerprint.")
    tensorrt: str | None = Field(None, description="The version that the application runs.")
    app_image: str | None = Field(None, description="The image that the application runs in.")
    runner: RunnerName | None = Field(None, description="Docker if usable, else native.")
    python: str | None = Field(None, description="The native runner's interpreter.")
    workdir: str | None = Field(None, description="The folder for jobs and their inputs.")
    slots: int = Field(1, ge=1, description="How many jobs may run at once.")
    cache_gib: float = Field(2.0, ge=0, description="How much of old inputs and timings to keep.")
    memory_limit_mib: int | None = Field(None, ge=6, description="A cap on build containers.")
    images: ImageSettings = Field(ImageSettings(), description="Overrides of `[images]`.")
    kubernetes: PoolSettings | None = Field(None, description="Makes it a pool in a cluster.")

    @property
    def is_local(self) -> bool:
        return self.ssh is None and self.kubernetes is None

    @property
    def obstacle(self) -> Blocked | None:
        """Why it must not be contacted."""
        return None


class BlockedHost(Host):
    """A host whose entry in an inventory cannot be used. It stays in its groups and its fleet."""

    cause: str
    remedy: str | None

    @property
    def obstacle(self) -> Blocked:
        return Blocked(self.cause, self.remedy)
