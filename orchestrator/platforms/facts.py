"""What is known about a target, and about the environment that builds and runs its engines."""

from typing import Literal

from orchestrator.config.hosts import Host
from orchestrator.options import Generation, RunnerName
from orchestrator.values import Record, digest_of, parse_version

RunnerKind = RunnerName | Literal["kubernetes"]
"""A pool has only its own runner, so no option names that one."""


class Fingerprint(Record):
    """What an engine is tied to. Targets with the same fingerprint can share a build."""

    device: str
    """The Jetson module or the GPU's name."""
    compute_capability: str
    tensorrt: str
    """Exact. TensorRT-RTX, whose numbers are its own, is written `rtx-1.7.1.116`."""
    cuda: str | None = None
    cudnn: str | None = None
    l4t: str | None = None

    @property
    def id(self) -> str:
        return digest_of(self.model_dump(exclude_none=True))[:12]


class DockerFacts(Record):
    version: str | None = None
    problem: str | None = None
    """Why this user cannot reach the daemon, in Docker's words."""
    runtimes: tuple[str, ...] = ()
    has_nvidia_toolkit: bool = False
    image_folder: str | None = None
    in_data_root: bool = True
    """False if the containerd service keeps the images, as in a fresh install of Docker 29."""
    containerd_store: bool = False
    """Whether it uses containerd's image store, which keeps each layer compressed as well."""
    disk_free_mib: int | None = None
    """On the disk of `image_folder`."""
    images: tuple[str, ...] = ()
    """The references that the daemon already has."""


class Facts(Record):
    """What the probe found. `None` is something absent or unreadable, never a guess."""

    hostname: str | None = None
    system: str = "Linux"
    architecture: str = "x86_64"
    clock: int | None = None
    """What its clock said, in seconds since 1970. A board may have no battery to keep it right."""
    board: str | None = None
    """A row of the board table, such as `xavier-nx`; `None` for anything but a Jetson."""
    module: str | None = None
    """The Jetson module's part number, such as `p3668-0001`."""
    l4t: str | None = None
    jetpack: str | None = None
    gpu: str | None = None
    gpu_problem: str | None = None
    """Why a GPU that is fitted cannot be used."""
    compute_capability: str | None = None
    gpu_memory_mib: int | None = None
    driver: str | None = None
    dla_cores: int = 0
    tensorrt: str | None = None
    """The machine's own TensorRT, whether or not Python can import it."""
    has_bindings: bool = False
    """Whether the native runner's interpreter has that TensorRT's Python bindings."""
    tensorrt_rtx: str | None = None
    cuda: str | None = None
    cudnn: str | None = None
    python: str | None = None
    interpreter: str | None = None
    """The interpreter that the native runner must use, whose version is `python`."""
    has_numpy: bool = False
    has_nvcc: bool = False
    has_dla_compiler: bool = False
    memory_mib: int | None = None
    memory_free_mib: int | None = None
    swap_free_mib: int | None = None
    disk_free_mib: int | None = None
    building: bool = False
    """A builder is running there, so the free memory will come back."""
    power_mode: str | None = None
    clocks_fixed: bool | None = None
    """Whether a Jetson's GPU is kept at one frequency, as by jetson_clocks."""
    docker: DockerFacts | None = None

    @property
    def is_jetson(self) -> bool:
        return self.board is not None or self.l4t is not None

    @property
    def l4t_major(self) -> int | None:
        """32 on JetPack 4, and 36 on JetPack 6, even for a version that the table lacks."""
        return next(iter(parse_version(self.l4t or "")), None)

    @property
    def fingerprint(self) -> Fingerprint | None:
        """The fingerprint of the machine's own TensorRT, if it has one and a GPU."""
        if not (self.gpu and self.compute_capability and self.tensorrt):
            return None
        # L4T pins TensorRT's build number, which a board without the bindings does not reveal.
        places = 3 if self.is_jetson else 4
        return Fingerprint(
            device=self.module or self.gpu,
            compute_capability=self.compute_capability,
            tensorrt=".".join(self.tensorrt.split(".")[:places]),
            cuda=self.cuda,
            cudnn=self.cudnn,
            l4t=self.l4t,
        )


class Target(Record):
    """One place to build for."""

    name: str
    """Its name in results, and its folder under `engines/`: `gate-1`, `xavier-nx@5.1`, `rtx`."""
    host: Host
    facts: Facts
    portable: bool = False
    """The `rtx` target: built on this machine for RTX GPUs elsewhere, and not run."""
    assumed: bool = False
    """The facts come from the tables and there is no device, so only a dry run is possible."""
    notes: tuple[str, ...] = ()


class Environment(Record):
    """The TensorRT that a build uses, and how it is started."""

    runner: RunnerKind
    generation: Generation
    tensorrt: str
    """The version that the builder is expected to report, to as many places as are known."""
    fingerprint: Fingerprint
    reason: str
    """Why this runner and generation, as a sentence for the plan."""
    has_gpu: bool = True
    image: str | None = None
    """The image's tag. The native runner has none."""
    image_disk_mib: int = 0
    """The room that the image still needs on Docker's disk."""
    recipe: dict[str, str] = {}
    """What went into the image: template, pins and base reference."""
