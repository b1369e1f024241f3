"""The TensorRT versions that a target can build with: in an image, or its own."""

from dataclasses import dataclass

from orchestrator.errors import Blocked
from orchestrator.images.catalogue import RTX_PREFIX, Image, generation_of, images_for
from orchestrator.platforms.facts import Facts, Target
from orchestrator.platforms.gpus import supports
from orchestrator.values import parse_version


@dataclass(frozen=True)
class Installation:
    tensorrt: str
    image: Image | str | None = None
    """A row of the catalogue, the user's own image, or `None` for the native runner."""

    @property
    def generation(self) -> str:
        return generation_of(self.tensorrt)


def native_installations(facts: Facts) -> list[Installation]:
    rtx = [Installation(RTX_PREFIX + facts.tensorrt_rtx)] if facts.tensorrt_rtx else []
    return rtx + ([Installation(facts.tensorrt)] if facts.tensorrt and facts.has_bindings else [])


def image_installations(facts: Facts) -> list[Installation]:
    """Oldest first. An image with no TensorRT of its own uses the board's."""
    images = images_for(facts.architecture, facts.l4t)
    return [Installation(v, image) for image in images if (v := image.tensorrt or facts.tensorrt)]


def gpu_obstacle(installation: Installation, facts: Facts) -> str | None:
    """Why the target's GPU or driver cannot run an installation."""
    if facts.is_jetson:
        return "it does not run on a Jetson" if installation.generation == "rtx" else None
    version, capability = installation.tensorrt.removeprefix(RTX_PREFIX), facts.compute_capability
    if capability and not supports(version, capability, rtx=installation.generation == "rtx"):
        return f"it does not support the {facts.gpu} (compute capability {capability})"
    needed = installation.image.driver if isinstance(installation.image, Image) else None
    if needed and facts.driver and parse_version(facts.driver) < parse_version(needed):
        return f"its image needs driver {needed} or later, and the driver is {facts.driver}"
    return None


def docker_obstacle(target: Target, *, needs_gpu: bool) -> Blocked | None:
    """Why the docker runner cannot be used there."""
    docker, name = target.facts.docker, target.name
    if target.host.kubernetes:
        return Blocked(f"{name} is a Kubernetes pool, and has no Docker.", "Name a machine.")
    if docker is None:
        return Blocked(f"{name} has no Docker.", "Install Docker Engine there.")
    if docker.problem:
        return Blocked(
            f"Docker on {name} does not answer: {docker.problem.rstrip('.')}.",
            f"`orchestrate doctor --target {target.host.name}` shows how to mend that.",
        )
    # On a Jetson only the runtime will do. Elsewhere Docker finds the toolkit by itself.
    by_toolkit = docker.has_nvidia_toolkit and not target.facts.is_jetson
    if needs_gpu and not (by_toolkit or "nvidia" in docker.runtimes):
        return Blocked(
            f"Docker on {name} has no NVIDIA runtime, so its containers have no GPU.",
            "Install nvidia-container-toolkit there, then run: "
            "sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker",
        )
    return None
