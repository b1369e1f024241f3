"""Reading ssh_config, and finding the route to a host from it.

paramiko's reader ignores Include, and cannot say which line is wrong.
"""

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
from orchestrator.remote.transports.address import Address, parse_address
from orchestrator.text import read_text

SYSTEM_CONFIG = Path("/etc/ssh/ssh_config")
MAX_INCLUDE_DEPTH = 16
SECONDS_FOR_MATCH_EXEC = 30
CONNECT_SECONDS = 15
KEEPALIVE_SECONDS = 5
MISSED_KEEPALIVES = 3
MAX_JUMPS = 8
_LINE = re.compile(r"\s*(\w+)\s*=?\s*(.*?)\s*")
_DEFAULT_IDENTITIES = ("~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa")
_KNOWN_HOSTS = {
    "userknownhostsfile": ["~/.ssh/known_hosts", "~/.ssh/known_hosts2"],
    "globalknownhostsfile": ["/etc/ssh/ssh_known_hosts"],
}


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


@dataclass(frozen=True)
class SshRoute:
    """How to reach one host, from its address and ssh_config together."""

    hostname: str
    port: int
    user: str
    jump: "SshRoute | None"
    proxy_command: str | None
    identities: tuple[Path, ...]
    identities_only: bool
    agent_socket: str | None
    batch_mode: bool
    key_name: str
    """The host's name in known_hosts."""
    user_known_hosts: tuple[Path, ...]
    system_known_hosts: tuple[Path, ...]
    hash_known_hosts: bool
    host_key_checking: str
    connect_seconds: int
    keepalive_seconds: int
    silence_seconds: int
    """How long keepalives may go unanswered before the link counts as dead."""

    def __str__(self) -> str:
        return f"{self.user}@{self.hostname}" + (f":{self.port}" if self.port != 22 else "")


class ConfigFile:
    """The user's file and the system's, read once."""

    def __init__(self) -> None:
        user_config = Path.home() / ".ssh" / "config"
        self._files = [_read(path, path.parent, 0) for path in (user_config, SYSTEM_CONFIG)]

    def route_to(
        self, address: Address, hops: tuple[Address, ...] = (), depth: int = 0
    ) -> SshRoute:
        """Find the route. `hops` come from a ProxyJump chain, and override the host's own proxy."""
        options = SshOptions(address.host, address.user, address.port)
        for directives in self._files:
            _apply(directives, options)
        proxy_command = None
        proxy = options.first("proxy")
        if proxy and not hops and proxy.text.lower() != "none":
            if proxy.keyword == "proxycommand":
                proxy_command = options.expand(proxy.text)
            else:
                try:
                    hops = tuple(map(parse_address, options.expand(proxy.words[0]).split(",")))
                except InputError as error:
                    raise proxy.error(error.cause.rstrip(".")) from error
        if hops and depth == MAX_JUMPS:
            raise InputError(
                f"The way to {address.host} has more than {MAX_JUMPS} jump hosts, or is a loop.",
                "In ~/.ssh/config, give the jump host itself `ProxyJump none`.",
            )
        hostname, port = options.hostname, options.port
        plain_name = hostname if port == 22 else f"[{hostname}]:{port}"
        identities = [directive.words[0] for directive in options.every("identityfile")]
        keepalive = options.number("serveraliveinterval", KEEPALIVE_SECONDS)
        return SshRoute(
            hostname=hostname,
            port=port,
            user=options.user,
            jump=self.route_to(hops[-1], hops[:-1], depth + 1) if hops else None,
            proxy_command=proxy_command,
            identities=tuple(map(options.path, identities or _DEFAULT_IDENTITIES)),
            identities_only=options.flag("identitiesonly"),
            agent_socket=_agent_socket(options),
            batch_mode=options.flag("batchmode"),
            key_name=options.word("hostkeyalias", plain_name).lower(),
            user_known_hosts=_known_hosts(options, "userknownhostsfile"),
            system_known_hosts=_known_hosts(options, "globalknownhostsfile"),
            hash_known_hosts=options.flag("hashknownhosts"),
            host_key_checking=options.word("stricthostkeychecking", "ask").lower(),
            connect_seconds=options.number("connecttimeout", CONNECT_SECONDS),
            keepalive_seconds=keepalive,
            silence_seconds=keepalive
            * (options.number("serveralivecountmax", MISSED_KEEPALIVES) + 1),
        )


def _apply(directives: Iterable[Directive], options: SshOptions) -> None:
    active = True
    for directive in directives:
        if directive.keyword == "host":
            active = matches(options.alias, directive.words)
        elif directive.keyword == "match":
            active = _match_applies(directive, options)
        elif active and directive.keyword == "include":
            _apply(directive.included, options)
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


def _match_applies(directive: Directive, options: SshOptions) -> bool:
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
            is_met = criterion != "canonical"
        elif criterion == "exec":
            is_met = _succeeds(options.expand(value or next(words, "false")))
        else:
            patterns = (value or next(words, "")).split(",")
            is_met = criterion in subjects and matches(subjects[criterion](), patterns)
        if is_met == word.startswith("!"):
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


def _known_hosts(options: SshOptions, keyword: str) -> tuple[Path, ...]:
    directive = options.first(keyword)
    names = directive.words if directive else _KNOWN_HOSTS[keyword]
    return tuple(options.path(name) for name in names if name != "none")


def _agent_socket(options: SshOptions) -> str | None:
    chosen = options.word("identityagent", "SSH_AUTH_SOCK")
    if chosen == "SSH_AUTH_SOCK":
        return os.environ.get(chosen)
    return None if chosen == "none" else str(options.path(chosen))
