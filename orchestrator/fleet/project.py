"""Who is deploying: the operator, the project and its commit."""

import getpass
import re
import socket
import subprocess
from functools import cached_property

from orchestrator.config.load import Config
from orchestrator.values import digest_of

GIT_SECONDS = 20


def operator() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        user = "unknown"
    return f"{user}@{socket.gethostname()}"


class Project:
    """One orchestrate.toml. Marks recognise it in another checkout, and reveal no address."""

    def __init__(self, config: Config) -> None:
        assert config.path
        self.name = config.fleet.project
        self.file = config.path.resolve()

    @cached_property
    def commit(self) -> str | None:
        """With `-dirty` if a tracked file has changed since."""
        return self._git("describe", "--always", "--dirty", "--abbrev=40", "--exclude=*")

    @cached_property
    def history_mark(self) -> str | None:
        """From the repository's first commit, which a shallow clone lacks."""
        if self._git("rev-parse", "--is-shallow-repository") != "false":
            return None
        return self._mark(self._git("rev-list", "--max-parents=0", "--first-parent", "HEAD"))

    @cached_property
    def marks(self) -> tuple[str, ...]:
        origin = self._git("config", "remote.origin.url") or ""
        repository = re.sub(r"^\w+://|[^/]*@|(\.git)?/*$", "", origin).replace(":", "/")
        here = digest_of([socket.gethostname(), str(self.file)])
        return tuple(filter(None, (self.history_mark, self._mark(repository), here)))

    def _mark(self, repository: str | None) -> str | None:
        if not repository:
            return None
        return digest_of([repository, self._git("rev-parse", "--show-prefix"), self.file.name])

    def _git(self, *arguments: str) -> str | None:
        try:
            done = subprocess.run(
                ["git", "-C", self.file.parent, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=GIT_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired):
            return None
        return None if done.returncode else done.stdout.decode(errors="replace").strip()
