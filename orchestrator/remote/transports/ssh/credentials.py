"""Logging in: the agent's keys, then key files, then a password. Answers last for one run."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm
from paramiko.agent import AgentSSH

from orchestrator.errors import Unreachable
from orchestrator.events import Prompter
from orchestrator.remote.transports.ssh.config_file import SshRoute
from orchestrator.text import printable

TRIES = 3
SECONDS_FOR_AGENT = 60
_KEY_KINDS = (paramiko.Ed25519Key, paramiko.ECDSAKey, paramiko.RSAKey)
_UNREADABLE = (paramiko.SSHException, OSError, ValueError, IndexError, UnsupportedAlgorithm)


class Credentials:
    def __init__(self, prompter: Prompter, prompt_lock: threading.Lock) -> None:
        self._prompter = prompter
        self._prompt_lock = prompt_lock
        self._keys: dict[Path, paramiko.PKey | None] = {}
        self._passwords: dict[str, str] = {}

    def log_in(self, session: paramiko.Transport, route: SshRoute) -> None:
        """Log in, or raise EOFError if the link ends first."""
        login = _Login(session, route.user)
        with _agent_keys(route.agent_socket) as agent_keys:
            for key in self._keys_to_offer(route, agent_keys):
                if login.with_key(key):
                    return
                if "publickey" not in login.methods:
                    break
        if self._with_password(login, route):
            return
        locked = [str(path) for path in route.identities if self._keys.get(path, True) is None]
        raise Unreachable(
            f"{route} refused the login. It accepts: {printable(', '.join(login.methods))}."
            + (f" Could not unlock or read {', '.join(locked)}." if locked else ""),
            "Check the user's name, and install your key there with `ssh-copy-id`. "
            "Without a terminal, a key that has a passphrase must be in the agent (`ssh-add`).",
        )

    def _keys_to_offer(
        self, route: SshRoute, agent_keys: tuple[paramiko.AgentKey, ...]
    ) -> Iterator[paramiko.PKey]:
        """Named keys come before the agent's others, since a server allows only a few tries."""
        in_agent = {key.get_base64(): key for key in agent_keys}
        needing_passphrase = []
        for path in filter(Path.is_file, route.identities):
            if key := in_agent.pop(_public_key(path), None):
                yield key
                continue
            try:
                if loaded := self._load(path):
                    in_agent.pop(loaded.get_base64(), None)
                    yield loaded
            except paramiko.PasswordRequiredException:
                needing_passphrase.append(path)
        if not route.identities_only:
            yield from in_agent.values()
        for path in needing_passphrase:
            if unlocked := self._unlock(path, route):
                yield unlocked

    def _load(self, path: Path) -> paramiko.PKey | None:
        if path not in self._keys:
            self._keys[path] = _read_key(path, None)
        return self._keys[path]

    def _unlock(self, path: Path, route: SshRoute) -> paramiko.PKey | None:
        with self._prompt_lock:
            if path not in self._keys:
                key = None
                for _ in range(TRIES):
                    passphrase = self._ask(route, f"Passphrase for {path}:")
                    if not passphrase or (key := _read_key(path, passphrase)):
                        break
                self._keys[path] = key
            return self._keys[path]

    def _with_password(self, login: "_Login", route: SshRoute) -> bool:
        """A password is only ever sent to the host for which it was typed."""
        if not login.accepts_password():
            return False
        for _ in range(TRIES):
            with self._prompt_lock:
                password = self._passwords.get(str(route)) or self._ask(
                    route, f"Password for {route}:"
                )
                if not password:
                    return False
                self._passwords[str(route)] = password
            if login.with_password(password):
                return True
            self._passwords.pop(str(route), None)
        return False

    def _ask(self, route: SshRoute, question: str) -> str | None:
        return None if route.batch_mode else self._prompter.secret(question)


class _Login:
    """Attempts on one connection, and the methods that the server has said it would take."""

    def __init__(self, session: paramiko.Transport, user: str) -> None:
        self._session = session
        self._user = user
        self.methods = ["publickey"]

    def with_key(self, key: paramiko.PKey) -> bool:
        return self._attempt(lambda: self._session.auth_publickey(self._user, key))

    def accepts_password(self) -> bool:
        self._attempt(lambda: self._session.auth_none(self._user))
        return bool({"password", "keyboard-interactive"} & set(self.methods))

    def with_password(self, password: str) -> bool:
        if "password" in self.methods:
            return self._attempt(lambda: self._session.auth_password(self._user, password))
        return self._attempt(
            lambda: self._session.auth_interactive(
                self._user, lambda title, instructions, prompts: [password for _ in prompts]
            )
        )

    def _attempt(self, method: Callable[[], list[str]]) -> bool:
        if self._session.is_authenticated():
            return True
        try:
            self.methods = method() or self.methods
        except paramiko.BadAuthenticationType as refusal:
            self.methods = refusal.allowed_types
        except paramiko.SSHException as refusal:
            if not self._session.is_active() or "timeout" in str(refusal):
                raise EOFError("it ended the connection during the login") from refusal
        return self._session.is_authenticated()


class _Agent(AgentSSH):
    """paramiko's own Agent knows only $SSH_AUTH_SOCK, and waits for it without a deadline."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self._connect(connection)  # type: ignore[attr-defined]


@contextmanager
def _agent_keys(path: str | None) -> Iterator[tuple[paramiko.AgentKey, ...]]:
    with socket.socket(socket.AF_UNIX) as connection:
        keys: tuple[paramiko.AgentKey, ...] = ()
        if path:
            with suppress(*_UNREADABLE):
                connection.settimeout(SECONDS_FOR_AGENT)
                connection.connect(path)
                keys = _Agent(connection).get_keys()
        yield keys


def _public_key(identity: Path) -> str:
    """The base64 of its .pub file, by which the agent's copy of the key is recognised."""
    with suppress(OSError, ValueError, IndexError):
        return Path(f"{str(identity).removesuffix('.pub')}.pub").read_text().split()[1]
    return ""


def _read_key(path: Path, passphrase: str | None) -> paramiko.PKey | None:
    for kind in _KEY_KINDS:
        try:
            return kind.from_private_key_file(str(path), passphrase)
        except paramiko.PasswordRequiredException:
            raise
        except _UNREADABLE:
            continue
    return None
