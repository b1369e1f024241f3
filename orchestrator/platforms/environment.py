"""Choosing a build's TensorRT and runner. A version that is asked for is never substituted."""

from dataclasses import dataclass

from orchestrator.capabilities import capabilities_of
from orchestrator.errors import Blocked, InputError
from orchestrator.images.catalogue import RTX_PREFIX, Image, find_image, generation_of, tensorrt_in
from orchestrator.images.recipe import checked_reference, recipe_for
from orchestrator.options import Generation, Options
from orchestrator.platforms.application import (
    ApplicationTensorRT,
    application_of,
    fingerprint_of,
    how_to_declare,
    product_name,
    same_version,
    with_declared_build,
)
from orchestrator.platforms.facts import Environment, Fingerprint, RunnerKind, Target
from orchestrator.platforms.hardware import require_gpu
from orchestrator.platforms.installations import (
    Installation,
    docker_obstacle,
    gpu_obstacle,
    image_installations,
    native_installations,
)

UFF_IMAGE = "trt5"


def choose_environment(
    target: Target, options: Options, default_generation: Generation
) -> Environment:
    """Where to build for `target`. `default_generation` is the model's."""
    chooser = _InstallationChooser(target, options)
    if not chooser.portable:
        require_gpu(target)
    installation, why = chooser.choose(default_generation)
    how = chooser.explain_runner(installation)
    reason = f"{product_name(installation.tensorrt)}, {why}; {how}."
    return _environment(target, installation, reason, has_gpu=not chooser.portable)


def runtime_fingerprint(target: Target) -> Fingerprint:
    """The fingerprint that an engine needs to run on `target`: that of a plain build for it."""
    if target.portable:
        return choose_environment(target, Options(), "rtx").fingerprint
    require_gpu(target)
    if application := application_of(target):
        return fingerprint_of(target.facts, application.tensorrt)
    installations = _InstallationChooser(target, Options()).usable_installations()
    if {installation.generation for installation in installations} != {"rtx"}:
        raise Blocked(
            f"It is not known which TensorRT the application on {target.name} uses.",
            how_to_declare(target),
        )
    return fingerprint_of(target.facts, installations[-1].tensorrt)


def application_environment(target: Target) -> Environment:
    """Where the application loads its engines: its image as it is, else the machine itself."""
    tensorrt = runtime_fingerprint(target).tensorrt
    if image := target.host.app_image:
        if obstacle := docker_obstacle(target, needs_gpu=True):
            raise obstacle
        reason = f"The application runs in {image}."
        return _environment(target, Installation(tensorrt, image), reason)
    tensorrt = with_declared_build(tensorrt, target)
    for installation in native_installations(target.facts):
        if same_version(installation.tensorrt, tensorrt):
            return _environment(target, installation, "The application runs on the machine itself.")
    raise Blocked(
        f"Python on {target.name} has no bindings for {product_name(tensorrt)}, "
        "so an engine cannot be loaded as the application would load it.",
        f"Install them, or name the application's image: [hosts.{target.host.name}] app_image",
    )


def uff_environment(target: Target) -> Environment:
    """The TensorFlow 1.12 image that turns a frozen graph into UFF, with no GPU."""
    image = find_image(UFF_IMAGE)
    remedy = "Name an x86 machine that has Docker with --via."
    if target.facts.architecture != image.architecture:
        raise Blocked(f"NVIDIA's UFF converter needs x86, which {target.name} is not.", remedy)
    if obstacle := docker_obstacle(target, needs_gpu=False):
        raise Blocked(f"The UFF converter comes only in an image. {obstacle.cause}", remedy)
    installation = next(each for each in image_installations(target.facts) if each.image == image)
    return _environment(target, installation, "TensorFlow 1.12 and UFF, in Docker.", has_gpu=False)


@dataclass(frozen=True)
class _InstallationChooser:
    target: Target
    options: Options

    @property
    def portable(self) -> bool:
        """Whether TensorRT-RTX builds here for GPUs elsewhere."""
        facts = self.target.facts
        without_gpu = not (facts.gpu or facts.gpu_problem or facts.is_jetson)
        return self.target.portable or (without_gpu and self.options.generation == "rtx")

    @property
    def runner(self) -> RunnerKind | None:
        """The runner that the options or the host demand, if any."""
        if self.target.host.kubernetes:
            if self.options.runner:
                raise Blocked(
                    f"{self.target.name} is a Kubernetes pool, where each build is a Job.",
                    "Leave out --runner.",
                )
            return "kubernetes"
        if self.options.image and self.options.runner == "native":
            raise InputError("--image needs the docker runner.", "Leave out --runner native.")
        asked = "docker" if self.options.image else self.options.runner or self.target.host.runner
        return asked or ("native" if self.target.portable else None)

    @property
    def docker_obstacle(self) -> Blocked | None:
        if self.runner == "kubernetes":
            return None
        return docker_obstacle(self.target, needs_gpu=not self.portable)

    def choose(self, default: Generation) -> tuple[Installation, str]:
        if self.runner == "docker" and (obstacle := self.docker_obstacle):
            raise obstacle
        if self.portable:
            return self._choose_portable(), "which builds for RTX GPUs without having one"
        if application := self._application():
            return self._choose_version(application), application.source
        if asked := self.options.generation:
            return self._choose_generation(asked), "as asked"
        if image := self.options.image:
            return self._best_usable(self._installations(), image), "as in the given image"
        usable = self.usable_installations()
        if defaults := [each for each in usable if each.generation == default]:
            return defaults[-1], "the model's default"
        if full := [each for each in usable if each.generation != "rtx"]:
            return full[-1], f"the newest for this GPU and driver, which {default} does not suit"
        return self._best_usable(self._installations(), "any TensorRT"), "the only one at hand"

    def usable_installations(self) -> list[Installation]:
        return [each for each in self._installations() if not self._gpu_obstacle(each)]

    def explain_runner(self, installation: Installation) -> str:
        if isinstance(installation.image, str):
            return f"in {installation.image}, where the build stops if it finds another version"
        if installation.image:
            place = "a Kubernetes Job" if self.runner == "kubernetes" else "Docker"
            return f"in {place}, with the image {installation.image.name}"
        if self.runner:
            return "run natively"
        if obstacle := self.docker_obstacle:
            return f"run natively, as {obstacle.cause.rstrip('.')}"
        return "run natively, as no image has this version for the target"

    def _application(self) -> ApplicationTensorRT | None:
        """The application's TensorRT, or `None` if there is none or a flag overrules it."""
        if not (application := application_of(self.target)):
            return None
        generation, image = self.options.generation, self.options.image
        in_image = tensorrt_in(image) if image else None
        if generation and generation != generation_of(application.tensorrt):
            flag, other = "--generation", str(generation)
        elif in_image and not same_version(in_image, application.tensorrt):
            flag, other = "--image", f"{image}, which holds {product_name(in_image)},"
        else:
            return application
        if not application.required:
            return None
        raise Blocked(
            f"The application on {self.target.name} uses {product_name(application.tensorrt)}, "
            f"{application.source}. An engine from {other} would not load there.",
            f"Leave out {flag}.",
        )

    def _choose_portable(self) -> Installation:
        if self.options.generation not in (None, "rtx"):
            raise Blocked(
                f"Only TensorRT-RTX builds without a GPU; {self.options.generation} needs one.",
                "Name a machine that has a GPU with --target, or leave out --generation.",
            )
        return self._choose_generation("rtx")

    def _choose_generation(self, generation: Generation) -> Installation:
        matching = [each for each in self._installations() if each.generation == generation]
        return self._best_usable(matching, "TensorRT-RTX" if generation == "rtx" else generation)

    def _choose_version(self, application: ApplicationTensorRT) -> Installation:
        version = application.tensorrt
        offered = self._installations(version)
        matching = [each for each in offered if same_version(each.tensorrt, version)]
        return self._best_usable(matching, f"{product_name(version)}, {application.source}")

    def _installations(self, expected: str | None = None) -> list[Installation]:
        """The installations that the allowed runners have, the most preferred last."""
        if self.options.image:
            return [self._users_image(self.options.image, expected)]
        facts = self.target.facts
        native = [] if self.runner == "docker" else native_installations(facts)
        if self.runner == "native" or self.docker_obstacle:
            return native
        return native + image_installations(facts)

    def _users_image(self, image: str, expected: str | None) -> Installation:
        if self.options.generation == "rtx" or self.portable:
            expected = expected or find_image("rtx").tensorrt
        if not (tensorrt := tensorrt_in(checked_reference(image)) or expected):
            raise Blocked(
                f"It is not known which TensorRT {image} holds.", how_to_declare(self.target)
            )
        return Installation(tensorrt, image)

    def _gpu_obstacle(self, installation: Installation) -> str | None:
        return None if self.portable else gpu_obstacle(installation, self.target.facts)

    def _best_usable(self, installations: list[Installation], wanted: str) -> Installation:
        if not installations:
            raise self._none_found(wanted)
        for installation in reversed(installations):
            if not self._gpu_obstacle(installation):
                return installation
        raise Blocked(
            f"{self.target.name} cannot run {product_name(installations[-1].tensorrt)}: "
            f"{self._gpu_obstacle(installations[-1])}.",
            "Use a TensorRT that suits the GPU and its driver; `orchestrate images list` has all.",
        )

    def _none_found(self, wanted: str) -> Blocked:
        facts, causes, remedies = self.target.facts, [], []
        if self.runner != "native":
            obstacle = self.docker_obstacle or self._no_image()
            causes.append(obstacle.cause)
            remedies.append(obstacle.remedy or "")
        if self.runner in (None, "native"):
            own = " and ".join(product_name(each.tensorrt) for each in native_installations(facts))
            causes.append(f"Its Python has {own or 'no TensorRT bindings'}.")
            package = "sudo apt-get install python3-libnvinfer" if facts.l4t else None
            remedies.append(f"For the native runner, {package or 'install those bindings there'}.")
        return Blocked(
            f"{self.target.name} cannot build with {wanted}. {' '.join(causes)}",
            "\n".join(remedies),
        )

    def _no_image(self) -> Blocked:
        found = [installation.tensorrt for installation in image_installations(self.target.facts)]
        return Blocked(
            f"The images for it hold {', '.join(found)}." if found else "There is no image for it.",
            "Name an image that holds this TensorRT and numpy with --image.",
        )


def _environment(
    target: Target, installation: Installation, reason: str, *, has_gpu: bool = True
) -> Environment:
    facts, tag, recipe, disk_mib = target.facts, None, {}, 0
    if isinstance(installation.image, Image):
        made = recipe_for(installation.image, target.host.images)
        tag, recipe = made.tag, made.ingredients()
        disk_mib = made.disk_needed_mib(facts.docker.images if facts.docker else ())
    elif installation.image:
        tag = checked_reference(installation.image)
        recipe = {"base": tag}
    # The builder checks the declared fourth number. The fingerprint, and so the key, omits it.
    full = with_declared_build(installation.tensorrt, target) if has_gpu else installation.tensorrt
    version = full.removeprefix(RTX_PREFIX)
    portable = Fingerprint(
        device="any RTX GPU", compute_capability="any", tensorrt=installation.tensorrt
    )
    in_image: RunnerKind = "kubernetes" if target.host.kubernetes else "docker"
    return Environment(
        runner=in_image if installation.image else "native",
        generation=capabilities_of(version, rtx=installation.generation == "rtx").generation,
        tensorrt=version,
        fingerprint=fingerprint_of(facts, installation.tensorrt) if has_gpu else portable,
        reason=reason,
        has_gpu=has_gpu,
        image=tag,
        recipe=recipe,
        image_disk_mib=disk_mib,
    )
