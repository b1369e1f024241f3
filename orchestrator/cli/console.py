"""A command's terminal: results on stdout; progress and errors on stderr."""

from __future__ import annotations

import atexit
import getpass
import json
import os
import stat
import sys
import termios
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.cli.progress import open_view
from orchestrator.errors import OrchestrateError
from orchestrator.events import Reporter
from orchestrator.text import printable

if TYPE_CHECKING:
    from orchestrator.config.hosts import Host
    from orchestrator.config.load import Config
    from orchestrator.remote.jobs.workdir import Workdir
    from orchestrator.remote.targets import Resolved
    from orchestrator.remote.transports.connections import Connections
    from orchestrator.store.engines import Store

_NO_ANSWER = (EOFError, OSError, UnicodeError, termios.error)


class Console:
    """Prints and prompts for a command, and opens its config, store and hosts on first use."""

    def __init__(self, *, config_path: Path | None, as_json: bool, verbose: bool) -> None:
        self.config_path = config_path
        self.as_json = as_json
        self.on_failure: dict[str, object] = {}
        """Keys that the command's JSON has even when it fails."""
        self._view = open_view(verbose=verbose)
        self.reporter = Reporter(self._view.handle)

    def __enter__(self) -> Console:
        return self

    def __exit__(self, *exception: object) -> None:
        self._view.close()
        if "connections" in self.__dict__:
            self.connections.close()

    @cached_property
    def config(self) -> Config:
        from orchestrator.config.load import load_config

        return load_config(self.config_path)

    @cached_property
    def connections(self) -> Connections:
        from orchestrator.remote.transports.connections import Connections

        return Connections(self)

    @cached_property
    def store(self) -> Store:
        from orchestrator.store.engines import Store

        return Store()

    @property
    def api_arguments(self) -> dict[str, Any]:
        """The keywords that connect a function of the public API to this command."""
        return {"config": self.config_path, "listener": self.reporter.listener, "prompter": self}

    def resolve_targets(self, names: Sequence[str]) -> list[Resolved]:
        from orchestrator.remote.targets import resolve_targets

        config, connections = self.config, self.connections
        return resolve_targets(names, config, connections, fresh=True, reporter=self.reporter)

    def workdir(self, host: Host) -> Workdir:
        from orchestrator.remote.jobs.workdir import Workdir

        return Workdir(self.connections.open(host))

    def show(self, document: object, text: str | Iterable[str]) -> None:
        """Print a command's result, once: `document` with `--json`, else the lines of `text`."""
        self._view.close()
        if self.as_json:
            print(json.dumps(document, indent=2, default=str))
            return
        for line in [text] if isinstance(text, str) else text:
            print(printable(line))

    def fail(self, error: OrchestrateError, exit_code: int | None = None) -> int:
        """Report the error that ends a command, and return the exit code."""
        exit_code = exit_code or error.exit_code
        self.print_error(error)
        if self.as_json:
            details = {**error.to_json(), "exit_code": exit_code}
            print(json.dumps({**self.on_failure, "error": details}, indent=2))
        return exit_code

    def print_error(self, error: OrchestrateError, subject: str = "") -> None:
        print(printable(f"error: {subject and f'{subject}: '}{error}"), file=sys.stderr)

    @property
    def can_ask(self) -> bool:
        """Whether a person at a terminal would see a question, and could answer it."""
        if not sys.stdin.isatty():
            return False
        if foreground := _foreground_group():
            return foreground == os.getpgrp()  # A background job is stopped if it reads.
        return os.isatty(2) or stat.S_ISFIFO(os.fstat(2).st_mode)

    def confirm(self, question: str) -> bool:
        if not self.can_ask:
            return False
        with self._view.paused(), suppress(*_NO_ANSWER):
            # Like a password, it is asked on the terminal even if stderr goes elsewhere.
            place = "/dev/tty" if _foreground_group() else os.dup(2)
            with open(place, "w", errors="backslashreplace") as screen:
                screen.write(f"{printable(question)} [y/N] ")
            return sys.stdin.readline().strip().lower() in ("y", "yes")
        return False

    def secret(self, question: str) -> str | None:
        if not self.can_ask:
            return None
        with self._view.paused(), suppress(*_NO_ANSWER):
            # Ctrl-C abandons the thread that asks, so getpass would never turn the echo back on.
            atexit.register(_restore_terminal, termios.tcgetattr(sys.stdin))
            return getpass.getpass(printable(question).rstrip() + " ")
        return None


def _foreground_group() -> int | None:
    """None if stdin is not /dev/tty, so that a question can only go to stderr."""
    with suppress(OSError):
        return os.tcgetpgrp(sys.stdin.fileno())
    return None


def _restore_terminal(settings: list[Any]) -> None:
    with suppress(termios.error):  # It may have hung up.
        termios.tcsetattr(sys.stdin, termios.TCSANOW, settings)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Aligned plain lines, which are never cut short and suit grep and awk."""
    lines = [[heading.upper() for heading in headings]]
    lines += [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
