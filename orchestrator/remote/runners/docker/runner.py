"""The docker runner. It imports the Docker SDK only when a job needs it."""

from dataclasses import dataclass

from orchestrator.events import Reporter
from orchestrator.images.catalogue import find_image, images_for
from orchestrator.images.recipe import recipe_for
from orchestrator.platforms.facts import Facts
from orchestrator.remote.jobs.job import Launcher
from orchestrator.remote.jobs.queue import JobQueue
from orchestrator.remote.jobs.workdir import Workdir
from orchestrator.remote.runners.base import Runner
from orchestrator.remote.transports.base import Transport, reconnecting

# GPU device files belong to these groups, whose numbers in an image are not the host's.
# The arguments are patterns from the image table, which the shell expands.
_GPU_ACCESS_SCRIPT = """
getent group video render | cut -d: -f3 | sed 's/^/group /'
[ -z "$CUDA_VISIBLE_DEVICES" ] || echo "visible $CUDA_VISIBLE_DEVICES"
for path in $*; do [ ! -e "$path" ] || echo "lent $path"; done
"""


class DockerRunner(Runner):
    @property
    def setup_job(self) -> str | None:
        docker, image = self.target.facts.docker, self.environment.image
        if not image or not docker or image in docker.images:
            return None
        from orchestrator.remote.runners.docker.image_jobs import job_id_for

        return job_id_for(image)

    def open(self, queue: JobQueue, reporter: Reporter) -> Launcher:
        """Wait for the image, which is pulled or built once on each host."""
        from orchestrator.remote.runners.docker.image_jobs import build_image, pull_image
        from orchestrator.remote.runners.docker.launcher import DockerLauncher

        assert isinstance(queue, Workdir)
        workdir, environment, settings = queue, self.environment, self.target.host.images
        assert environment.image
        if name := environment.recipe.get("image"):
            recipe = recipe_for(find_image(name), settings)
            image = build_image(recipe, settings, workdir, reporter)
        else:
            image = pull_image(environment.image, workdir, reporter)
        has_gpu = environment.has_gpu
        access = gpu_access(workdir.transport, self.target.facts) if has_gpu else NO_GPU
        return DockerLauncher(workdir, image, access)


@dataclass(frozen=True)
class GpuAccess:
    """What a container needs from its host to use the GPU."""

    variables: dict[str, str]
    runtime: str | None = None
    gpus: bool = False
    """Whether to pass `--gpus`, where there is no runtime to name."""
    groups: tuple[str, ...] = ()
    lent_files: tuple[str, ...] = ()
    """Mounted read-only at their own paths."""
    csv_mounts: bool = False
    """Whether NVIDIA's runtime must mount the board's TensorRT and CUDA, as on JetPack 4."""


NO_GPU = GpuAccess({"NVIDIA_VISIBLE_DEVICES": "void"})
"""NVIDIA's images ask for every GPU unless they are told otherwise."""


def gpu_access(transport: Transport, facts: Facts) -> GpuAccess:
    patterns = [
        path for image in images_for(facts.architecture, facts.l4t) for path in image.mounts
    ]
    done = reconnecting(
        lambda: transport.run(["sh", "-s", *patterns], stdin=_GPU_ACCESS_SCRIPT.encode())
    )
    lines = [line.partition(" ") for line in done.stdout.decode(errors="replace").splitlines()]

    def answers(kind: str) -> tuple[str, ...]:
        return tuple(answer for key, _, answer in lines if key == kind)

    variables = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}
    if facts.is_jetson:
        # The OpenBLAS of numpy 1.19.5, which a user's image may have, cannot detect this CPU.
        variables |= {"NVIDIA_DRIVER_CAPABILITIES": "all", "OPENBLAS_CORETYPE": "ARMV8"}
    if visible := answers("visible"):  # Build on the GPU that the probe described.
        variables["CUDA_VISIBLE_DEVICES"] = visible[0]
    # `--gpus` fails on a Jetson, and Docker 18.09 lacks it.
    by_runtime = facts.docker is not None and "nvidia" in facts.docker.runtimes
    return GpuAccess(
        variables,
        runtime="nvidia" if by_runtime else None,
        gpus=not by_runtime,
        groups=answers("group"),
        lent_files=answers("lent"),
        csv_mounts=facts.l4t_major == 32,
    )
