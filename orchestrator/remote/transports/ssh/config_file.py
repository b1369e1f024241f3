"""Reading ssh_config. paramiko's reader ignores Include, and cannot say which line is wrong."""

import getpass
import glob
import os
import re
import shlex
import subprocess
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.text import read_text

SYSTEM_CONFIG = Path("/etc/ssh/ssh_config")
MAX_INCLUDE_DEPTH = 16
SECONDS_FOR_MATCH_EXEC = 30
_LINE = re.compile(r"\s*(\w+)\s*=?\s*(.*?)\s*")


@dataclass(frozen=True)
class Directive:
    keyword: str
    text: str
    origin: str
    included: tuple["Directive", ...] = ()

    @cached_property
    def words(self) -> list[str]:
        lexer = shlex.shlex(self.text, posix=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        words = []
        try:
            while (word := lexer.get_token()) is not None and not word.startswith("#"):
                words.append(word)
        except ValueError as error:
            raise self.error("a quotation is not closed") from error
        if not words:
            raise self.error("its value is missing")
        return words

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.origin}: {self.keyword}: {problem}.", "Correct that line.")


class SshOptions:
    """The directives that apply to one alias. As in OpenSSH, the first value of each wins."""

    def __init__(self, alias: str, user: str | None, port: int | None) -> None:
        self.alias = alias
        self._user = user
        self._port = port
        self._found: dict[str, list[Directive]] = {}

    def add(self, directive: Directive) -> None:
        # ProxyJump and ProxyCommand exclude each other, so they compete for one place.
        is_proxy = directive.keyword in ("proxyjump", "proxycommand")
        self._found.setdefault("proxy" if is_proxy else directive.keyword, []).append(directive)

    def every(self, keyword: str) -> list[Directive]:
        return self._found.get(keyword, [])

    def first(self, keyword: str) -> Directive | None:
        return next(iter(self.every(keyword)), None)

    def word(self, keyword: str, default: str) -> str:
        return directive.words[0] if (directive := self.first(keyword)) else default

    def flag(self, keyword: str, default: bool = False) -> bool:
        return self.word(keyword, str(default)).lower() in ("yes", "true")

    def number(self, keyword: str, default: int) -> int:
        """A count or a time in seconds, where 0 and `none` leave the default."""
        if not (directive := self.first(keyword)) or (word := directive.words[0]) == "none":
            return default
        if not re.fullmatch(r"([0-9]{1,6}[smh]?){1,3}", word):
            raise directive.error(f"{word!r} is not a number")
        units = {"": 1, "s": 1, "m": 60, "h": 3600}
        return sum(int(n) * units[unit] for n, unit in re.findall(r"(\d+)(\D?)", word)) or default

    @property
    def hostname(self) -> str:
        return self.word("hostname", "%h").replace("%h", self.alias).replace("%%", "%")

    @property
    def user(self) -> str:
        return self._user or self.word("user", "") or _local_user()

    @property
    def port(self) -> int:
        port = self._port or self.number("port", 22)
        if port > 65535 and (directive := self.first("port")):
            raise directive.error(f"{port} is not a port")
        return port

    def expand(self, text: str) -> str:
        """`text` with OpenSSH's % tokens filled in."""
        tokens = {
            "%": "%",
            "d": str(Path.home()),
            "h": self.hostname,
            "i": str(os.getuid()),
            "k": self.word("hostkeyalias", self.alias),
            "l": os.uname().nodename,
            "L": os.uname().nodename.partition(".")[0],
            "n": self.alias,
            "p": str(self.port),
            "r": self.user,
            "u": _local_user(),
        }
        return re.sub(r"%(.)", lambda token: tokens.get(token[1], token[0]), text)

    def path(self, text: str) -> Path:
        return Path(os.path.expanduser(os.path.expandvars(self.expand(text))))


class ConfigFile:
    """The user's file and the system's, read once."""

    def __init__(self) -> None:
        user_config = Path.home() / ".ssh" / "config"
        self._files = [_read(path, path.parent, 0) for path in (user_config, SYSTEM_CONFIG)]

    def options_for(self, alias: str, user: str | None, port: int | None) -> SshOptions:
        options = SshOptions(alias, user, port)
        for directives in self._files:
            self._apply(directives, options)
        return options

    def _apply(self, directives: Iterable[Directive], options: SshOptions) -> None:
        active = True
        for directive in directives:
            if directive.keyword == "host":
                active = matches(options.alias, directive.words)
            elif directive.keyword == "match":
                active = _criteria_hold(directive, options)
            elif active and directive.keyword == "include":
                self._apply(directive.included, options)
            elif active:
                options.add(directive)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern matches, and no pattern that starts with `!` does."""
    hits = [pattern for pattern in patterns if _is_like(name, pattern.removeprefix("!"))]
    return bool(hits) and not any(pattern.startswith("!") for pattern in hits)


def _is_like(name: str, pattern: str) -> bool:
    if "*" not in pattern and "?" not in pattern:
        return name == pattern
    return fnmatchcase(name, pattern.replace("[", "[[]"))


def _criteria_hold(directive: Directive, options: SshOptions) -> bool:
    subjects: dict[str, Callable[[], str]] = {
        "host": lambda: options.hostname,
        "originalhost": lambda: options.alias,
        "user": lambda: options.user,
        "localuser": _local_user,
    }
    words = iter(directive.words)
    for word in words:
        criterion, _, value = word.removeprefix("!").partition("=")
        criterion = criterion.lower()
        if criterion in ("all", "final", "canonical"):
            holds = criterion != "canonical"
        elif criterion == "exec":
            holds = _succeeds(options.expand(value or next(words, "false")))
        else:
            patterns = (value or next(words, "")).split(",")
            holds = criterion in subjects and matches(subjects[criterion](), patterns)
        if holds == word.startswith("!"):
            return False
    return True


def _succeeds(command: str) -> bool:
    with suppress(subprocess.TimeoutExpired):
        quiet = subprocess.DEVNULL
        return not subprocess.call(
            command, shell=True, stdin=quiet, stdout=quiet, timeout=SECONDS_FOR_MATCH_EXEC
        )
    return False


def _read(path: Path, folder: Path, depth: int) -> tuple[Directive, ...]:
    if not (os.access(path, os.R_OK) and path.is_file()):
        return ()
    directives = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not (parts := _LINE.fullmatch(line)):
            continue
        directive = Directive(parts[1].lower(), parts[2], f"{path}, line {number}")
        if directive.keyword != "include":
            directives.append(directive)
            continue
        if depth == MAX_INCLUDE_DEPTH:
            raise directive.error("the files include each other without end")
        for pattern in directive.words:
            full = os.path.join(glob.escape(str(folder)), os.path.expanduser(pattern))
            for name in sorted(glob.glob(full)):
                directives.append(replace(directive, included=_read(Path(name), folder, depth + 1)))
    return tuple(directives)


def _local_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return str(os.getuid())
