"""A pure function from a model, options and a target to what will be done."""

from dataclasses import dataclass, replace
from typing import Any

from orchestrator.capabilities import TensorRTCapabilities, capabilities_of
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.base import Model, Route
from orchestrator.formats.lookup import FORMATS
from orchestrator.options import Options
from orchestrator.platforms.environment import choose_environment
from orchestrator.platforms.facts import Environment, Target
from orchestrator.platforms.hardware import check_hardware, workspace_mib
from orchestrator.quantisation.inputs import require_calibration


@dataclass(frozen=True)
class Plan:
    model: Model
    options: Options
    target: Target
    environment: Environment
    route: Route
    workspace_mib: int
    engine_name: str
    warnings: tuple[str, ...]

    def summary(self) -> dict[str, Any]:
        """The plan as JSON."""
        return {
            "host": None if self.target.assumed else self.target.host.name,
            "fingerprint": self.environment.fingerprint.model_dump(),
            "generation": self.environment.generation,
            "tensorrt": self.environment.tensorrt,
            "runner": self.environment.runner,
            "image": self.environment.image,
            "why": self.environment.reason,
            "route": self.route.name,
            "decode": self.route.decode,
            "precision": self.options.precision,
            "dla": self.options.dla,
            "workspace_mib": self.workspace_mib,
            "engine_name": self.engine_name,
            "notes": list(self.target.notes),
            "warnings": list(self.warnings),
        }


def make_plan(model: Model, options: Options, target: Target) -> Plan:
    """The plan, or `Blocked`: nothing is ever put in the place of what was asked for."""
    check_options(model, options)
    environment = choose_environment(target, options, FORMATS[model.format].default_generation)
    warnings = check_hardware(target, environment, options)
    tensorrt = capabilities_of(environment.tensorrt, rtx=environment.generation == "rtx")
    route = choose_route(model, options, tensorrt)
    return Plan(
        model=model,
        options=options,
        target=target,
        environment=environment,
        route=route,
        workspace_mib=options.workspace or workspace_mib(target, options),
        engine_name=_engine_name(model, options, route),
        warnings=(*warnings, *route.warnings),
    )


def choose_route(model: Model, options: Options, tensorrt: TensorRTCapabilities) -> Route:
    route = model.route(tensorrt, options)
    if options.dla is not None and model.profile and route.name == "onnx":
        raise Blocked(
            "A DLA takes only static shapes.", "Use --batch 1, or one shape with --shape."
        )
    if options.dla_strict and route.decode:
        raise Blocked(
            f"{model.name} cannot run wholly on a DLA: its boxes are decoded in FP32, on the GPU.",
            "Leave out --dla-strict. `orchestrate check --dla 0` predicts what else falls back.",
        )
    if options.precision == "int8":
        require_calibration(model, route, options)
    return replace(route, for_dla=options.dla is not None)


def check_options(model: Model, options: Options) -> None:
    """Refuse an option that would be ignored, since the user expects it to do something."""
    if options.dla_strict and options.dla is None:
        raise InputError("--dla-strict needs a core.", "Add --dla 0.")
    of_some_formats = {option for each in FORMATS.values() for option in each.options}
    for option in sorted(of_some_formats - FORMATS[model.format].options):
        if getattr(options, option):
            raise InputError(
                f"--{option.replace('_', '-')} does not apply to {model.name}, "
                f"whose format is {model.format}.",
                "Leave it out.",
            )
    if options.samples and not model.preprocessing and options.precision != "int8":
        raise InputError(
            f"{model.name} declares no preprocessing, so pictures cannot be fed to it.",
            "Add --preset, or a preprocessing table in orchestrate.toml.",
        )


def _engine_name(model: Model, options: Options, route: Route) -> str:
    """The name that existing programs load, with a mark for each way this build differs."""
    usual = _usual_route(model, options, route)
    shows_size = f"-{options.size}." in model.engine.file_name()
    marks = (
        options.precision != "fp16" and options.precision,
        options.dla is not None and f"dla{options.dla}",
        route.name != usual.name and route.name,
        route.decode != usual.decode and route.decode,
        options.raw_outputs and "raw",
        (options.batch or 1) > 1 and f"b{options.batch}",
        options.size and not shows_size and str(options.size),
    )
    return model.engine.file_name("-".join(mark for mark in marks if mark))


def _usual_route(model: Model, options: Options, chosen: Route) -> Route:
    try:
        return model.route(
            chosen.tensorrt, options.model_copy(update={"route": None, "decode": None})
        )
    except Blocked:
        return chosen
