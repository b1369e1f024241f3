"""Making a release's folder, and deleting of it only what a step provably made."""

import errno
import os
import re
import shutil
from contextlib import suppress
from typing import List

from builders.onboard import disk
from builders.onboard.disk import Json
from builders.onboard.release_application import Refusal
from builders.onboard.release_layout import RECORD, DeploymentFolder, stamp

SPARE_BYTES = 1 << 20
"""Disk space kept free, so that a switch and a switch back can write their records."""
# What Python leaves beside a module that the application imports from a release.
_BYTECODE = re.compile(r"/__pycache__/(\w+)\.[\w.-]+\.pyc$")


def copy_in(deployment: DeploymentFolder, files: Json, links: Json) -> None:
    """Fill `deployment.incoming` with copies. With links, damage would spread between releases."""
    disk.delete(deployment.incoming)
    needed = sum(file["size"] for file in files.values()) + SPARE_BYTES
    free = disk.free_bytes(deployment.root)
    if needed > free:
        problem = "the release needs {:,} bytes, and {} has {:,} free"
        raise OSError(errno.ENOSPC, problem.format(needed, deployment.root, free))
    paths = {name: os.path.join(deployment.incoming, name) for name in (*files, *links)}
    for path in paths.values():
        os.makedirs(os.path.dirname(path), exist_ok=True)
    share(deployment, deployment.incoming)  # Now, so that another user can clear up after a crash.
    for name, target in links.items():
        os.symlink(target, paths[name])
    for name, file in files.items():
        kept = file["kept"] and deployment.folder(file["kept"])
        _copy(kept or os.path.join("in", name), paths[name], file["sha256"])


def add(deployment: DeploymentFolder, record: Json, hashes: Json) -> str:
    """Make `deployment.incoming` a release with the files of `hashes`, and return its number."""
    folder, files = deployment.incoming, {}
    for name, sha256 in hashes.items():
        path = os.path.join(folder, name)
        deployment.share(path)
        files[name] = {"sha256": sha256, "size": os.path.getsize(path), "stamp": stamp(path)}
    disk.write_json(os.path.join(folder, RECORD), dict(record, files=files))
    deployment.share(os.path.join(folder, RECORD))
    for inner, _, _ in os.walk(folder):
        disk.sync_path(inner)
    made = deployment.numbers()
    last = max([deployment.state()["last_release"], *map(int, made)]) + 1
    number = "{:06d}".format(last)
    deployment.save(last_release=last, made=[*made, number])
    os.rename(folder, deployment.folder(number))
    disk.sync_path(deployment.releases)
    return number


def share(deployment: DeploymentFolder, folder: str) -> None:
    """Give a release the deployment's modes, whatever the umask was when it was made."""
    deployment.share(deployment.releases)
    for inner, _, names in os.walk(folder):
        for path in (inner, *(os.path.join(inner, name) for name in names)):
            deployment.share(path)


def prune(deployment: DeploymentFolder, keep: int) -> List[str]:
    """Keep the live release, then those that rollbacks would reach, then the newest.

    Return the folders that had to stay, since they have files that no step put there.
    """
    whole = [number for number in deployment.numbers() if deployment.release(number)]
    wanted: List[str] = []
    number = deployment.current()
    while number in whole and number not in wanted:
        wanted.append(number)
        number = (deployment.release(number) or {}).get("previous")
    wanted += [number for number in reversed(whole) if number not in wanted]
    for number in wanted[keep:]:
        discard(deployment, number)
    return list(filter(os.path.exists, map(deployment.folder, wanted[keep:])))


def discard(deployment: DeploymentFolder, number: str) -> None:
    """Delete the files that are as the record has them. Any other may be the user's only copy."""
    record, folder = deployment.release(number), deployment.folder(number)
    if not record or os.path.islink(folder):
        return
    recorded = {*record["files"], *record.get("links", ())}
    ours = recorded - set(deployment.altered(number, rehash=False))
    with suppress(PermissionError):  # Another user made it, and did not share it.
        for inner, _, names in os.walk(folder, topdown=False):
            for path in (os.path.join(inner, name) for name in names):
                name = os.path.relpath(path, folder)
                if _BYTECODE.sub(r"/\1.py", name) in ours:
                    os.unlink(path)
            if inner == folder:  # Last, so that an interrupted deletion can be finished.
                os.unlink(os.path.join(folder, RECORD))
            if not os.listdir(inner):
                os.rmdir(inner)


def _copy(source: str, destination: str, sha256: str) -> None:
    shutil.copyfile(source, destination)
    disk.sync_path(destination)
    if disk.sha256_of(destination) == sha256:
        return
    # A new mtime marks the source as altered, so that it is sent again.
    with suppress(OSError):
        os.utime(source)
    raise Refusal(
        "failed",
        "the copy of {} has the wrong hash".format(os.path.basename(destination)),
        "Run the same command again. If it recurs, check the device's storage.",
    )
