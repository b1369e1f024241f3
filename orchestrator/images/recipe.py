"""A recipe is an image of the catalogue with one host's settings. Its tag is a content hash."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from orchestrator.config.hosts import ImageSettings
from orchestrator.errors import InputError
from orchestrator.files import sha256_of
from orchestrator.images.catalogue import REPOSITORY, Image, find_image
from orchestrator.locations import bundled
from orchestrator.text import require_file
from orchestrator.values import Record, digest_of

NVIDIA_REGISTRY = "nvcr.io"
ADDED_LAYERS_MIB = 600
"""The most that a template adds to its base: a compiler, or TensorFlow."""

_DIGEST = r"sha256:[0-9a-f]{64}"
_REFERENCE = re.compile(rf"[A-Za-z0-9][\w.:/-]{{0,400}}(@{_DIGEST})?", re.ASCII)
_WHEEL_NAME = re.compile(r"\w[\w.+!-]*\.whl", re.ASCII)


class ImageFacts(Record):
    """An image on a host."""

    reference: str
    digest: str | None
    """The registry's digest if it was pulled, else the image's id. A pool may know neither."""
    base: str | None = None
    base_digest: str | None = None
    """What `[images.digests]` locks. A base that never came from a registry has none."""


@dataclass(frozen=True)
class Recipe:
    image: Image
    base: str
    """The reference in the FROM line, with its digest if that is locked."""
    wheel: Path | None

    @property
    def template(self) -> str:
        return f"{self.image.template}.Dockerfile.j2"

    def ingredients(self) -> dict[str, str]:
        """All that decides the image's content. An index, proxy or network only fetches it."""
        templates = sorted({"builder.Dockerfile.j2", self.template})
        ingredients = {
            "image": self.image.name,
            "base": self.base,
            "template": digest_of([sha256_of(bundled("images") / name) for name in templates]),
            "pins": " ".join(filter(None, (self.image.pip, *self.image.pins))),
        }
        if self.wheel:
            ingredients["bindings"] = sha256_of(self.wheel)
        return ingredients

    @property
    def tag(self) -> str:
        return f"{REPOSITORY}:{self.image.name}-{digest_of(self.ingredients())[:12]}"

    def disk_needed_mib(self, present: Collection[str]) -> int:
        """The disk space that the image needs on a host that has the images `present`."""
        if self.tag in present:
            return 0
        if self.base.partition("@")[0] in present:
            return ADDED_LAYERS_MIB
        return round(self.image.disk_gib * 1024)


def checked_reference(reference: str) -> str:
    """Return `reference` if it is an image's name and nothing more."""
    if not _REFERENCE.fullmatch(reference):
        # Whatever stands before an @ may be a password.
        shown = re.sub(r"(?s).*@(?!sha256:)", "...@", reference)
        raise InputError(
            f"{shown!r} is not an image reference.",
            "Write it as REGISTRY/NAME:TAG. For a private registry, run `docker login` there.",
        )
    return reference


def tag_in_registry(tag: str) -> str:
    """A recipe's tag as the user's repository has it, without our repository's name."""
    return tag.removeprefix(f"{REPOSITORY}:")


def recipe_for(image: Image, settings: ImageSettings) -> Recipe:
    return Recipe(image, _base_of(image, settings), _checked_wheel(settings.bindings_wheel))


def _base_of(image: Image, settings: ImageSettings) -> str:
    chosen = {find_image(name).name: base for name, base in settings.base.items()}
    original = base = chosen.get(image.name, image.base)
    if settings.mirror and base.startswith(f"{NVIDIA_REGISTRY}/"):
        mirror = re.sub(r"^https?://", "", settings.mirror).rstrip("/")
        base = mirror + base.removeprefix(NVIDIA_REGISTRY)
    if digest := settings.digests.get(base) or settings.digests.get(original):
        if not re.fullmatch(_DIGEST, digest):
            raise InputError(
                f"The digest that is locked for {original} is not a digest.",
                "Write it as sha256: and 64 hexadecimal digits, as a manifest shows it.",
            )
        base = f"{base.partition('@')[0]}@{digest}"
    return checked_reference(base)


def _checked_wheel(wheel: Path | None) -> Path | None:
    if wheel:
        require_file(wheel)
        if not _WHEEL_NAME.fullmatch(wheel.name):
            raise InputError(
                f"{wheel} is not named as a wheel is, so pip would refuse it.",
                "Give it back its own name, such as tensorrt-8.2.1.9-cp36-none-linux_aarch64.whl.",
            )
    return wheel
