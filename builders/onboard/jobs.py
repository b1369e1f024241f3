"""The operations on jobs that a client can request, each in one round trip."""

import os
import time
import zipfile

from builders.onboard import blobs, disk
from builders.onboard.disk import Json
from builders.onboard.layout import ACTIVE, TERMINATED, JobFolder, WorkFolder, boot_id
from builders.onboard.prune import discard, prune
from builders.onboard.slots import create_lock_folder

SECONDS_TO_CANCEL = 20


def mounts(request: Json) -> Json:
    work = WorkFolder(request["root"])
    work.create()
    locks = os.path.abspath(create_lock_folder())
    return {"cache": work.cache, "locks": locks}


def prepare(request: Json) -> Json:
    """Make the job's folder unless there is one to attach to, or say which blobs it lacks."""
    folders = mounts(request)
    work = WorkFolder(request["root"])
    job = work.job(request["id"])
    missing: Json = {}
    with work.exclusive():
        rebooted = job.status(log_bytes=0)["rebooted"]
        if _needs_new_folder(job, request["fresh"]):
            missing = blobs.find_missing(work, [request["code"], *request["inputs"].values()])
            if missing:
                prune(work, request["cache_bytes"])
            else:
                _assemble(work, job, request, folders)
        elif os.path.exists(job.collected):
            os.unlink(job.collected)
        return {"status": job.status(), "missing": missing, "mounts": folders, "rebooted": rebooted}


def status(request: Json) -> Json:
    work = WorkFolder(request["root"])
    with work.exclusive():
        return work.job(request["id"]).status()


def list_all(request: Json) -> Json:
    found = [job.status(log_bytes=0) for job in WorkFolder(request["root"]).all_jobs()]
    return {"jobs": [job for job in found if job["state"] != "absent"]}


def log(request: Json) -> Json:
    return WorkFolder(request["root"]).job(request["id"]).status(request["max_bytes"])


def cancel(request: Json) -> Json:
    job = WorkFolder(request["root"]).job(request["id"])
    if job.state() in ("prepared", *ACTIVE):
        disk.touch(job.cancel)
        with open(job.claim, "a") as claim:
            if disk.try_lock(claim.fileno()) and job.state() == "prepared":
                disk.write_json(job.exit, {"code": TERMINATED})
        give_up = time.monotonic() + SECONDS_TO_CANCEL
        while job.state() in ("prepared", *ACTIVE) and time.monotonic() < give_up:
            time.sleep(0.05)
    return job.status()


def outputs(request: Json) -> Json:
    work = WorkFolder(request["root"])
    job = work.job(request["id"])
    with work.exclusive():
        found = job.status()
        paths = [] if found["state"] in ("prepared", *ACTIVE) else job.outputs()
        files = {os.path.relpath(path, job.out): blobs.adopt(work, path) for path in paths}
    return {"status": found, "files": files}


def mark_collected(request: Json) -> Json:
    """Mark an ended job as collected. Pruning deletes it later, when others too are done."""
    work = WorkFolder(request["root"])
    job = work.job(request["id"])
    with work.exclusive():
        if job.state() in ("succeeded", "failed", "lost"):
            disk.touch(job.collected)
            prune(work, request["cache_bytes"])
        return job.status()


def _needs_new_folder(job: JobFolder, fresh: bool) -> bool:
    state = job.state()
    if state == "prepared":  # A power cut may have come before its files reached the disk.
        return bool(disk.read_json(job.settings)["boot_id"] != boot_id())
    return state in ("absent", "failed", "lost") or (state == "succeeded" and fresh)


def _assemble(work: WorkFolder, job: JobFolder, request: Json, folders: Json) -> None:
    draft = JobFolder(disk.unique(os.path.join(work.partial, "job")))
    try:
        os.makedirs(draft.records)
        os.mkdir(draft.out)
        os.mkdir(os.path.join(draft.path, "in"))
        with zipfile.ZipFile(work.blob(request["code"]["sha256"])) as code:
            code.extractall(draft.path)
        for name, file in request["inputs"].items():
            path = os.path.join(draft.path, "in", name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            disk.link_or_copy(work.blob(file["sha256"]), path)
        disk.write_json(os.path.join(draft.path, "job.json"), request["spec"])
        settings = dict(request["settings"], created=time.time(), boot_id=boot_id())
        disk.write_json(
            draft.settings, dict(settings, cache=folders["cache"], locks=folders["locks"])
        )
        discard(work, job.path)
        os.rename(draft.path, job.path)
    finally:
        disk.delete(draft.path)
