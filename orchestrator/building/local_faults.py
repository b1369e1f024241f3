"""Trouble with this machine's own files, as the failure of one build or device and not of all."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.errors import BuildFailed


@contextmanager
def local_faults(folder: Path) -> Iterator[None]:
    """`folder` is where the block writes, since a failed write does not name its file."""
    try:
        yield
    except BrokenPipeError:  # That is the command's own output.
        raise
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
