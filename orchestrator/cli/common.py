"""What every command shares: its four common flags, its output and its handling of errors.

A command takes a `Console` first, is wrapped in `@command`, and imports the core in its body,
so that `--help` stays quick.
"""

import copy
import errno
import functools
import inspect
import re
import traceback
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import typer

from orchestrator.cli.console import Console
from orchestrator.cli.flags import flag_parameter, option_flag, options_in
from orchestrator.errors import BuildFailed, InputError, OrchestrateError

INTERRUPTED = 130

_KEYWORD = inspect.Parameter.KEYWORD_ONLY
_UsageError: Any = typer.BadParameter.__base__  # Typer does not export it.
_COMMON_FLAGS = {
    "config": flag_parameter("config", Path | None, "The orchestrate.toml to use."),
    "json": flag_parameter("json", bool, "Print one JSON document on stdout."),
    "verbose": flag_parameter("verbose", bool, "Show the output of TensorRT and Docker."),
    "debug": flag_parameter("debug", bool, "Show tracebacks."),
}


def command(body: Callable[..., int | None]) -> Callable[..., None]:
    """Give `body` the common flags and a `Console`. What it returns is the exit code."""

    @functools.wraps(body)
    def run(
        *, config: Path | None, json: bool, verbose: bool, debug: bool, **arguments: Any
    ) -> None:
        console = Console(config_path=config, as_json=json, verbose=verbose)
        for group, names in groups.items():
            values = {name: arguments.pop(name) for name in names}
            arguments[group] = {k: value for k, value in values.items() if value not in (None, [])}
        try:
            with console:
                code = body(console, **arguments)
        except KeyboardInterrupt as interrupt:
            detail = f" {interrupt}" if str(interrupt) else ""
            code = console.fail(OrchestrateError(f"Interrupted.{detail}"), INTERRUPTED)
        except Exception as error:
            if debug:
                traceback.print_exc()
            code = console.fail(_explain(error))
        raise typer.Exit(code or 0)

    own: list[inspect.Parameter] = []
    groups: dict[str, list[str]] = {}
    for parameter in list(inspect.signature(body, eval_str=True).parameters.values())[1:]:
        if names := options_in(parameter):
            groups[parameter.name] = names
        own += map(option_flag, names) if names else [parameter.replace(kind=_KEYWORD)]
    parameters = [*own, *_COMMON_FLAGS.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    del run.__wrapped__
    return run


def run_app(app: typer.Typer, arguments: list[str]) -> int:
    """Run a command line. A mistake in it is reported like any other bad input."""
    try:
        _refuse_empty_values(arguments)
        app = _narrowed(app, arguments[0]) if arguments else app
        return app(arguments, prog_name="orchestrate", standalone_mode=False) or 0
    except _UsageError as error:
        if type(error).__name__ == "NoArgsIsHelpError":
            error.show()
            return InputError.exit_code
        path = error.ctx.command_path if error.ctx else "orchestrate"
        flag = getattr(error, "option_name", "")
        mistake = (
            InputError(f"{flag} is in the wrong place.", "Put it after the command.")
            if flag.removeprefix("--") in _COMMON_FLAGS and hasattr(error, "possibilities")
            else InputError(error.format_message(), f"See `{path} --help`.")
        )
        with Console(config_path=None, as_json="--json" in arguments, verbose=False) as console:
            return console.fail(mistake)


def _narrowed(app: typer.Typer, name: str) -> typer.Typer:
    """The app with only the named command or group, since Typer makes a parser for each."""
    part = copy.copy(app)
    part.registered_groups = [group for group in app.registered_groups if group.name == name]
    part.registered_commands = [
        each for each in app.registered_commands if each.callback and each.callback.__name__ == name
    ]
    return part if part.registered_groups or part.registered_commands else app


def _refuse_empty_values(arguments: list[str]) -> None:
    """An unset shell variable would otherwise mean this folder, or the flag's default."""
    for before, word in pairwise(["orchestrate", *arguments]):
        if not word or re.fullmatch(r"--[\w-]+=", word):
            flag = word.rstrip("=") or before
            raise _UsageError(f"The value after {flag} is empty. Is a shell variable unset?")


def subcommands(summary: str) -> typer.Typer:
    return typer.Typer(help=summary, no_args_is_help=True, rich_markup_mode=None)


def _explain(error: Exception) -> OrchestrateError:
    if isinstance(error, OrchestrateError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return BuildFailed(
            "The disk is full.", "Free some space (`orchestrate engines prune`) and run it again."
        )
    if isinstance(error, OSError) and error.filename:
        return InputError(f"{error.filename}: {error.strerror}.", "Check the path and its mode.")
    return BuildFailed(
        f"orchestrate has a bug: {type(error).__name__}: {error}",
        "Run it again with --debug, and report the traceback.",
    )
