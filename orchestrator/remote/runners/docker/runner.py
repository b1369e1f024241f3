"""The docker runner. Planning imports it, so it imports the Docker SDK only when it is used."""

from orchestrator.events import Reporter
from orchestrator.images.catalogue import find_image
from orchestrator.images.recipe import recipe_for
from orchestrator.remote.jobs.job import Launcher
from orchestrator.remote.jobs.workspace import Workspace
from orchestrator.remote.runners.base import Runner
from orchestrator.remote.runners.docker.gpu_access import NO_GPU, gpu_access


class DockerRunner(Runner):
    @property
    def setup_job(self) -> str | None:
        docker, image = self.target.facts.docker, self.environment.image
        if not image or not docker or image in docker.images:
            return None
        from orchestrator.remote.runners.docker.image_jobs import job_id_for

        return job_id_for(image)

    def open(self, workspace: Workspace, reporter: Reporter) -> Launcher:
        """Wait for the image, which is pulled or built once on each host."""
        from orchestrator.remote.runners.docker.image_jobs import build_image, pull_image
        from orchestrator.remote.runners.docker.launcher import DockerLauncher

        environment, settings = self.environment, self.target.host.images
        assert environment.image
        if name := environment.recipe.get("image"):
            recipe = recipe_for(find_image(name), settings)
            image = build_image(recipe, settings, workspace, reporter)
        else:
            image = pull_image(environment.image, workspace, reporter)
        has_gpu = environment.has_gpu
        access = gpu_access(workspace.transport, self.target.facts) if has_gpu else NO_GPU
        return DockerLauncher(workspace, image, access)
