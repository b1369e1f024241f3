"""The rules that need no target: which options suit a model, and its route to a TensorRT."""

from dataclasses import replace

from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.base import Model, Route
from orchestrator.formats.lookup import FORMATS
from orchestrator.options import Options, flag_of
from orchestrator.strategies import strategy_for


def check_options(model: Model, options: Options) -> None:
    """Refuse an option that would be ignored, since the user expects it to do something."""
    if options.dla_strict and options.dla is None:
        raise InputError("--dla-strict needs a core.", "Add --dla 0.")
    of_some_formats = {option for each in FORMATS.values() for option in each.options}
    for option in sorted(of_some_formats.difference(FORMATS[model.format].options)):
        if getattr(options, option) != Options.model_fields[option].default:
            raise InputError(
                f"{flag_of(option)} does not apply to {model.name}, "
                f"whose format is {model.format}.",
                "Leave it out.",
            )
    if strategy_for(options).samples and not model.preprocessing:
        raise InputError(
            f"{model.name} declares no preprocessing, so pictures cannot be fed to it.",
            "Add --preset, or a preprocessing table in orchestrate.toml.",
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
    strategy_for(options).require_inputs(model, route)
    return replace(route, for_dla=options.dla is not None, plugin_libraries=options.plugin_library)
