"""The runner that starts an environment's jobs. The Docker SDK is imported only for Docker."""

from contextlib import suppress

from orchestrator.errors import OrchestrateError
from orchestrator.events import Reporter
from orchestrator.images.catalogue import find_image
from orchestrator.images.recipe import ImageFacts, recipe_for
from orchestrator.platforms.facts import Environment, Target
from orchestrator.remote.jobs.job import Launcher
from orchestrator.remote.jobs.workspace import Workspace
from orchestrator.remote.runners.native import NativeLauncher


def open_runner(
    environment: Environment, target: Target, workspace: Workspace, reporter: Reporter
) -> Launcher:
    """For Docker, this first waits for the image, which is pulled or built once on each host."""
    if environment.image is None:
        return NativeLauncher(workspace.transport)
    from orchestrator.remote.runners.docker.gpu_access import NO_GPU, gpu_access
    from orchestrator.remote.runners.docker.image_jobs import build_image, pull_image
    from orchestrator.remote.runners.docker.launcher import DockerLauncher

    if name := environment.recipe.get("image"):
        settings = target.host.images
        image = build_image(recipe_for(find_image(name), settings), settings, workspace, reporter)
    else:
        image = pull_image(environment.image, workspace, reporter)
    access = gpu_access(workspace.transport, target.facts) if environment.has_gpu else NO_GPU
    return DockerLauncher(workspace, image, access)


def pending_image_job(environment: Environment, target: Target) -> str | None:
    """The job that `open_runner` will start or attach to, if the target lacks the image."""
    docker = target.facts.docker
    if not environment.image or not docker or environment.image in docker.images:
        return None
    from orchestrator.remote.runners.docker.image_jobs import job_id_for

    return job_id_for(environment.image)


def image_of(runner: Launcher) -> ImageFacts | None:
    """The image that a runner's jobs run in, for the manifest."""
    return getattr(runner, "image", None)


def discard_container(workspace: Workspace, job_id: str) -> None:
    """Remove an ended job's container, if it had one, without knowing which runner started it."""
    from orchestrator.remote.runners.docker.launcher import Containers

    # A host without a usable Docker has no container to remove.
    with suppress(OrchestrateError):
        Containers(workspace).discard(job_id)
