"""A pure function from a model, options and a target to what will be done."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from orchestrator.capabilities import capabilities_of
from orchestrator.data.plugin_libraries import require_architecture
from orchestrator.dla.approximation import Approximation
from orchestrator.errors import Blocked
from orchestrator.formats.base import Format, Model, Route
from orchestrator.formats.lookup import FORMATS
from orchestrator.heads.base import Head
from orchestrator.options import Options
from orchestrator.planning.route import check_options, choose_route
from orchestrator.platforms.environment import choose_environment
from orchestrator.platforms.facts import Environment, Target
from orchestrator.platforms.gpus import architecture_of
from orchestrator.platforms.hardware import check_hardware, workspace_mib
from orchestrator.strategies import strategy_for
from orchestrator.strategies.base import Strategy

if TYPE_CHECKING:
    from orchestrator.remote.runners.base import Runner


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
    approximation: Approximation | None = None
    """Known only once a dry run or a build has measured it."""

    @property
    def format(self) -> Format:
        return FORMATS[self.model.format]

    @property
    def head(self) -> Head:
        return self.model.head

    @property
    def strategy(self) -> Strategy:
        return strategy_for(self.options, self.model)

    @property
    def runner(self) -> "Runner":
        from orchestrator.remote.runners import runner_for  # A cached build starts no job.

        return runner_for(self.target, self.environment)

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
            "precision": self.strategy.precision,
            "dla": self.options.dla,
            "end_to_end": self.route.end_to_end,
            "approximation": self.approximation and self.approximation.model_dump(mode="json"),
            "workspace_mib": self.workspace_mib,
            "engine_name": self.engine_name,
            "notes": list(self.target.notes),
            "warnings": list(self.warnings),
        }


def make_plan(model: Model, options: Options, target: Target) -> Plan:
    """Plan one engine, or raise `Blocked`. No option is ever swapped for one that would work."""
    check_options(model, options)
    environment = choose_environment(target, options, FORMATS[model.format].default_generation)
    if model.is_quantised and environment.has_gpu:
        _require_int8(model, target)
    warnings = check_hardware(target, environment, options)
    require_architecture(options.plugin_library, target.facts.architecture, target.name)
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


def _require_int8(model: Model, target: Target) -> None:
    """Another --precision, the usual remedy, would not help a model with Q/DQ nodes."""
    capability = target.facts.compute_capability
    if capability and not architecture_of(capability).int8:
        raise Blocked(
            f"{model.name} has Q/DQ nodes, but {target.name} has no fast INT8.",
            "Build the float model that it was made from.",
        )


def _engine_name(model: Model, options: Options, route: Route) -> str:
    """The name that existing programs load, with a mark for each way this build differs."""
    usual = _usual_route(model, options, route)
    shows_size = f"-{options.size}." in model.engine.file_name()
    precision = model.engine.precision or options.precision
    marks = (
        precision != "fp16" and precision,
        options.dla is not None and f"dla{options.dla}",
        route.end_to_end and "e2e",
        options.frame and "x".join(map(str, options.frame)),
        route.name != usual.name and not route.end_to_end and route.name,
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
