"""The flags that several commands share. Those of build options come from `options.py`."""

from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from orchestrator.options import OPTIONS, Options, flag_of


def _flag(metavar: str | None, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


_MODEL_HELP = "A .cfg, .onnx, .prototxt or .pb file, or a name such as yolov4-416."
_TARGET = _flag(
    "TARGET", "A host, group, board type, ssh://USER@HOST, local or rtx.", "--target", "-t"
)

Model = Annotated[str, _flag("MODEL", _MODEL_HELP, "--model", "-m")]
Models = Annotated[list[str], _flag("MODEL", f"{_MODEL_HELP} Repeatable.", "--model", "-m")]
OneTarget = Annotated[str | None, _TARGET]
RequiredTarget = Annotated[str, _TARGET]
Targets = Annotated[list[str] | None, _TARGET]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what would be done.")]
ModelsDir = Annotated[list[Path] | None, _flag("DIR", "Where names are looked up: . and ./models.")]

# `compare` takes several values of these options.
Precisions = Annotated[
    list[str] | None,
    _flag("fp32|fp16|int8", "Repeatable. By default fp32 and fp16, and int8 with --calib."),
]
Sizes = Annotated[list[str] | None, _flag("WxH", "An input size, width first. Repeatable.")]
DlaCores = Annotated[list[str] | None, _flag("N|none", "A DLA core, or the GPU. Repeatable.")]
_VARIED = ("precision", "size", "dla")

# A parameter of these types expands to one flag per option, and receives the options given.
BuildOptions = Annotated[dict[str, Any], [name for name, option in OPTIONS.items() if option.flag]]
ConvertOptions = Annotated[
    dict[str, Any], [name for name, option in OPTIONS.items() if option.convert]
]
SharedOptions = Annotated[
    dict[str, Any], [name for name in get_args(BuildOptions)[1] if name not in _VARIED]
]


def options_in(parameter: Parameter) -> list[str]:
    """The options that a parameter stands for: none, unless it has one of the types above."""
    is_group = parameter.annotation in (BuildOptions, ConvertOptions, SharedOptions)
    return list(get_args(parameter.annotation)[1]) if is_group else []


def option_flag(name: str) -> Parameter:
    """The flag of a build option. `Options` checks the value, so most flags take any text."""
    option, annotation = OPTIONS[name], Options.model_fields[name].annotation
    kind: Any = get_args(annotation)[0] if type(None) in get_args(annotation) else annotation
    choices = "|".join(get_args(kind)) if get_origin(kind) is Literal else None
    if kind not in (bool, int, float, Path):
        kind = list[str] if option.repeatable else str
    return flag_parameter(name, kind | None, option.help, option.metavar or choices)


def flag_parameter(name: str, kind: Any, text: str, metavar: str | None = None) -> Parameter:
    """A keyword parameter that Typer turns into an optional flag."""
    annotation = Annotated[kind, _flag(metavar, text, flag_of(name))]
    default = False if kind is bool else None
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
