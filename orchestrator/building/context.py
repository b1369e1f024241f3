"""What one command's builds share."""

import errno
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.config.load import Config
from orchestrator.errors import BuildFailed, InputError
from orchestrator.events import SILENT, Reporter
from orchestrator.locations import PACKAGE
from orchestrator.platforms.facts import Target
from orchestrator.remote.targets import UnavailableTarget, resolve_targets
from orchestrator.remote.transports.connections import Connections
from orchestrator.store.engines import Store
from orchestrator.store.manifest import Command

if TYPE_CHECKING:
    from orchestrator.remote.jobs.transfer import Bandwidth
    from orchestrator.store.shared import SharedStore


class Detached(Exception):
    """The job is under way, and the user asked not to wait for it."""


def current_command() -> Command:
    """This process's command line, less any password. Another program's arguments are left out."""
    program = Path(sys.argv[0])
    is_ours = program.name == "orchestrate" or program.resolve().parent == PACKAGE
    argv = ["orchestrate", *sys.argv[1:]] if is_ours else sys.argv[:1]
    clean = [re.sub(r"(?<=://)[^/@]*:[^/]*@", "", word) for word in argv]
    return Command(argv=tuple(clean), folder=str(Path.cwd()))


@dataclass(frozen=True)
class Context:
    config: Config
    connections: Connections
    reporter: Reporter = SILENT
    store: Store = field(default_factory=Store)
    shared: "SharedStore | None" = None
    force: bool = False
    """Build even what the store has, and replace any file."""
    detach: bool = False
    bandwidth: "Bandwidth | None" = None
    command: Command = field(default_factory=current_command)
    started: datetime = field(default_factory=lambda: datetime.now(timezone.utc))
    running: dict[str, str] = field(default_factory=dict)
    """The jobs that would outlive this command, each with the `--target` that reaches it."""

    @classmethod
    def of(
        cls, config: Config, connections: Connections, reporter: Reporter, **fields: Any
    ) -> "Context":
        """With the config's registry, whose client is imported only if there is one."""
        if config.store.registry:
            from orchestrator.store.shared import SharedStore

            fields["shared"] = SharedStore(config.store)
        return cls(config, connections, reporter, **fields)

    def about(self, subject: str) -> "Context":
        return replace(self, reporter=self.reporter.about(subject))

    def waiting(self) -> "Context":
        """The context without `--detach`, for the short jobs around a build."""
        return replace(self, detach=False)

    @property
    def collect_with(self) -> str:
        argv = [word for word in self.command.argv if word != "--detach"]
        return f"cd {shlex.quote(self.command.folder)} && {shlex.join(argv)}"

    def left_running(self) -> str:
        """The message for Ctrl-C, which names the jobs that go on."""
        return "".join(
            f"\nJob {job} is still running. Run the same command to attach to it, or stop it "
            f"with: orchestrate jobs cancel {job} --target {shlex.quote(target)}"
            for job, target in self.running.copy().items()
        )


def one_target(name: str, flag: str, context: Context, *, dry_run: bool = False) -> Target:
    target, *others = resolve_targets([name], context.config, context.connections, dry_run=dry_run)
    if others:
        raise InputError(f"{flag} {name} names several hosts.", "Name one.")
    if isinstance(target, UnavailableTarget):
        raise target.error
    return target


@contextmanager
def local_file_errors(folder: Path) -> Iterator[None]:
    """Turn this machine's file errors into the failure of one build or device, not of all.

    `folder` is where the block writes, since a failed write does not name its file.
    """
    try:
        yield
    except OSError as error:
        place = Path(str(error.filename2 or error.filename or folder))
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise BuildFailed(
                f"The disk of {folder if place.is_relative_to(folder) else place} is full.",
                "Free some space (`orchestrate engines prune`), and run the same command again.",
            ) from error
        raise BuildFailed(
            f"{place}: {error.strerror or error}.",
            "Check the path and its mode, and run the same command again.",
        ) from error
