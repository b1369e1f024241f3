"""The host-wide locks under which jobs take turns on the GPU, whoever started them."""

import os
import stat
from contextlib import suppress
from typing import Optional

from builders.onboard.disk import try_lock, umask


def create_lock_folder() -> str:
    """Create and return the lock folder, which must be the same for all users, root included."""
    folder = os.environ.get("ORCHESTRATE_LOCKS")
    if not folder:
        usable = os.path.isdir("/run/lock") and os.stat("/run/lock").st_mode & stat.S_IWOTH
        folder = os.path.join("/run/lock" if usable else "/tmp", "trt-orchestrator")
    os.makedirs(os.path.dirname(os.path.normpath(folder)) or ".", exist_ok=True)
    with umask(0), suppress(FileExistsError):
        os.mkdir(folder, 0o1777)
    return folder


def take_slot(folder: str, slots: int) -> Optional[int]:
    """Lock a slot until the returned descriptor is closed. Return None if all are taken."""
    for number in range(slots):
        path = os.path.join(folder, "slot-{}".format(number))
        # fs.protected_regular refuses O_CREAT on another user's file in a sticky folder, so
        # creating and opening are separate steps.
        with umask(0), suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o444))
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        if try_lock(descriptor):
            return descriptor
        os.close(descriptor)
    return None
