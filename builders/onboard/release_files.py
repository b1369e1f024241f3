"""Putting a release's files together in a folder of their own."""

import errno
import os
import shutil
from contextlib import suppress

from builders.onboard import disk
from builders.onboard.release_application import Refusal
from builders.onboard.release_layout import RECORD, DeploymentFolder, Json, stamp, sync_folder

SPARE_BYTES = 1 << 20
"""For the records that a switch, and a switch back, must be able to write."""


def assemble(deployment: DeploymentFolder, record: Json, files: Json) -> None:
    """Fill `deployment.incoming`. Copies, not links: one damaged file must not spoil the rest."""
    folder = deployment.incoming
    disk.delete(folder)
    needed = sum(file["size"] for file in files.values()) + SPARE_BYTES
    free = shutil.disk_usage(deployment.root).free
    if needed > free:
        problem = "the release needs {:,} bytes, and {} has {:,} free"
        raise OSError(errno.ENOSPC, problem.format(needed, deployment.root, free))
    os.makedirs(folder)
    recorded = {}
    for name, file in files.items():
        kept = file["kept"] and os.path.join(deployment.releases, file["kept"])
        path = os.path.join(folder, name)
        _copy(kept or os.path.join("in", name), path, file["sha256"])
        recorded[name] = {"sha256": file["sha256"], "size": file["size"], "stamp": stamp(path)}
    disk.write_json(os.path.join(folder, RECORD), dict(record, files=recorded))
    sync_folder(folder)


def _copy(source: str, destination: str, sha256: str) -> None:
    shutil.copyfile(source, destination)
    with open(destination, "rb") as stream:
        os.fsync(stream.fileno())
        if disk.hash_rest(stream).hexdigest() == sha256:
            return
    # A new time makes the next look at the source distrust it, so that it is sent again.
    with suppress(OSError):
        os.utime(source)
    raise Refusal(
        "failed",
        "the copy of {} has the wrong hash".format(os.path.basename(destination)),
        "Run the same command again. If it recurs, check the device's storage.",
    )
