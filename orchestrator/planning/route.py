"""The rules that need no target: which options suit a model, and its route to a TensorRT."""

from contextlib import suppress
from dataclasses import replace

from orchestrator.capabilities import TensorRTCapabilities
from orchestrator.data.plugin_libraries import check_libraries
from orchestrator.end_to_end.rules import check_end_to_end, end_to_end_warnings, require_buildable
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.base import Model, Route
from orchestrator.formats.lookup import FORMATS
from orchestrator.options import Options, flag_of
from orchestrator.strategies import strategy_for


def check_options(model: Model, options: Options) -> None:
    """Refuse an option that would be ignored, since the user expects it to do something."""
    for option in ("dla_strict", "dla_exact"):
        if getattr(options, option) and options.dla is None:
            raise InputError(f"{flag_of(option)} needs a core.", "Add --dla 0.")
    of_some_formats = {option for each in FORMATS.values() for option in each.options}
    for option in sorted(of_some_formats.difference(FORMATS[model.format].options)):
        if getattr(options, option) != Options.model_fields[option].default:
            raise InputError(
                f"{flag_of(option)} does not apply to {model.name}, "
                f"whose format is {model.format}.",
                "Leave it out.",
            )
    check_libraries(options.plugin_library)
    check_end_to_end(model, options)
    if strategy_for(options).samples and not model.preprocessing:
        raise InputError(
            f"{model.name} declares no preprocessing, so pictures cannot be fed to it.",
            "Add --preset, or a preprocessing table in orchestrate.toml.",
        )


def choose_route(model: Model, options: Options, tensorrt: TensorRTCapabilities) -> Route:
    if options.end_to_end:
        require_buildable(model, tensorrt)
        route = model.route(tensorrt, options.model_copy(update={"route": "onnx"}))
        warnings = (*route.warnings, *end_to_end_warnings(options, tensorrt))
        route = replace(route, end_to_end=True, warnings=warnings)
    else:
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
    if options.plugin_library and route.name == "onnx" and not tensorrt.at_least(7, 1):
        raise Blocked(
            f"The ONNX parser of {tensorrt} does not look for plugins, as those from 7.1 do.",
            "Leave out --plugin-library, or use JetPack 4.4 or later.",
        )
    strategy = strategy_for(options, model)
    strategy.require_inputs(model, route)
    return replace(
        route,
        for_dla=options.dla is not None,
        plugin_libraries=options.plugin_library,
        warnings=(*route.warnings, *strategy.warnings(model)),
    )


def onnx_alternative(model: Model, options: Options, tensorrt: TensorRTCapabilities) -> str | None:
    """The remedy for an SSD whose UFF file cannot be made, if it has a route through ONNX."""
    options = options.model_copy(update={"route": "onnx"})
    with suppress(Blocked):
        choose_route(model, options, tensorrt)
        return 'Or use --route onnx (route = "onnx" in orchestrate.toml), which needs no Docker.'
    if tensorrt.at_least(8) or (options.plugin_library and not tensorrt.at_least(7, 1)):
        return None
    return (
        "Or use --route onnx --raw-outputs, which needs no Docker, for boxes and scores without "
        "NMS. With NMS, that route needs TensorRT 8, as in JetPack 4.6."
    )
