"""A pool's builder images, which are the pinned ones under the name of the user's registry."""

from orchestrate_oci.address import RepositoryAddress
from orchestrate_oci.repository import Repository
from orchestrator.config.hosts import Host
from orchestrator.errors import Blocked
from orchestrator.images.catalogue import Image, images_for
from orchestrator.images.recipe import ImageFacts, recipe_for, tag_in_registry
from orchestrator.platforms.application import same_version
from orchestrator.platforms.facts import Environment
from orchestrator.registries import open_repository, registry_errors


def image_registry(host: Host) -> str:
    assert host.kubernetes
    if not host.kubernetes.image_registry:
        raise Blocked(
            f"{host.name} is a Kubernetes pool, whose images and jobs need a registry.",
            "Set `registry` under [store] in orchestrate.toml.",
        )
    return host.kubernetes.image_registry


def builder_image(host: Host, environment: Environment) -> ImageFacts:
    """The image of a build. The user's own is taken as it is named."""
    assert environment.image
    if not (name := environment.recipe.get("image")):
        locked = environment.image.partition("@")[2]
        return ImageFacts(reference=environment.image, digest=locked or None)
    repository, tag = _repository(host), tag_in_registry(environment.image)
    with registry_errors(repository.address):
        digest = repository.digest_of(tag)
    if not digest:
        raise _missing(host, repository.address, f"the builder image {tag}", name)
    reference = f"{repository.address}:{tag}"
    return ImageFacts(reference=reference, digest=digest, base=environment.recipe["base"])


def declared_image(host: Host) -> Image | None:
    """The image that has the pool's `tensorrt`."""
    images, version = reversed(images_for("x86_64", None)), host.tensorrt
    return next((i for i in images if version and same_version(i.tensorrt or "", version)), None)


def probe_image(host: Host) -> str:
    """Any builder image can read a GPU: that of the declared TensorRT, else the newest pushed."""
    repository, declared = _repository(host), declared_image(host)
    with registry_errors(repository.address):
        pushed = set(repository.tags())
        for image in filter(None, (declared, *reversed(images_for("x86_64", None)))):
            if (tag := tag_in_registry(recipe_for(image, host.images).tag)) in pushed:
                return f"{repository.address}:{tag}@{repository.digest_of(tag)}"
    name = declared.name if declared else "trt10"
    raise _missing(host, repository.address, "any builder image of this version", name)


def pinned(image: ImageFacts) -> str:
    """By digest, so that a node cannot run an older image of the same tag."""
    name = image.reference.partition("@")[0]
    return f"{name}@{image.digest}" if image.digest else name


def _repository(host: Host) -> Repository:
    assert host.kubernetes
    return open_repository(image_registry(host), host.kubernetes.ca_bundle)


def _missing(host: Host, address: RepositoryAddress, what: str, name: str) -> Blocked:
    return Blocked(
        f"{address} does not have {what}.",
        f"On a machine with Docker, run: orchestrate images push {name} --target {host.name}",
    )
