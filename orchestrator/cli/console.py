"""A command's way to the user: results on stdout; progress, questions and errors on stderr."""

from __future__ import annotations

import atexit
import getpass
import json
import sys
import termios
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.cli.progress import open_view
from orchestrator.errors import OrchestrateError
from orchestrator.events import Reporter
from orchestrator.text import printable

if TYPE_CHECKING:
    from orchestrator.config.load import Config
    from orchestrator.remote.transports.connections import Connections


class Console:
    """Also the `Prompter` of a command."""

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
            self.connections.__exit__(None, None, None)

    @cached_property
    def config(self) -> Config:
        from orchestrator.config.load import load_config

        return load_config(self.config_path)

    @cached_property
    def connections(self) -> Connections:
        from orchestrator.remote.transports.connections import Connections

        return Connections(self)

    def show(self, document: object, text: str | Iterable[str]) -> None:
        """Print a command's result, once: `document` with `--json`, else the lines of `text`."""
        self._view.close()
        if self.as_json:
            print(json.dumps(document, indent=2, default=str))
            return
        for line in [text] if isinstance(text, str) else text:
            print(_encodable(printable(line)))

    def fail(self, error: OrchestrateError, exit_code: int) -> None:
        self.complain(error)
        if self.as_json:
            details = {"cause": error.cause, "remedy": error.remedy, "exit_code": exit_code}
            print(json.dumps({**self.on_failure, "error": details}, indent=2))

    def complain(self, error: OrchestrateError, subject: str = "") -> None:
        sys.stdout.flush()
        print(printable(f"error: {subject and f'{subject}: '}{error}"), file=sys.stderr)

    def confirm(self, question: str) -> bool:
        if not sys.stdin.isatty():
            return False
        with self._view.paused():
            print(printable(question), "[y/N] ", end="", file=sys.stderr, flush=True)
            return sys.stdin.readline().strip().lower() in ("y", "yes")

    def secret(self, question: str) -> str | None:
        if not sys.stdin.isatty():
            return None
        # Ctrl-C abandons the thread that asks, and with it getpass's own restoring of the echo.
        atexit.register(termios.tcsetattr, sys.stdin, termios.TCSANOW, termios.tcgetattr(sys.stdin))
        with self._view.paused():
            try:
                return getpass.getpass(printable(question).rstrip() + " ")
            except EOFError:
                return None


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Aligned plain lines, which are never cut short and suit grep and awk."""
    lines = [[heading.upper() for heading in headings]]
    lines += [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def _encodable(line: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)
