"""Streams a job's state, events and log as JSON lines, until it ends."""

import json
import os
import time
from typing import List, Tuple

from builders.onboard.disk import Json
from builders.onboard.layout import ACTIVE, WorkFolder

POLL_SECONDS = 0.05
HEARTBEAT_SECONDS = 2
BATCH_BYTES = 64 << 10


def main(request: Json) -> None:
    """Each line has the `position` from which a client that lost the link can go on."""
    work = WorkFolder(request["root"])
    job = work.job(request["id"])
    events_at, log_at = request["position"]
    last_sent = last_active = time.monotonic()
    last_state = None
    while True:
        state = job.state()
        now = time.monotonic()
        if state in ACTIVE:
            last_active = now
        starting = state == "prepared" and now - last_active < request["seconds_to_start"]
        ended = state not in ACTIVE and not starting
        events, events_at = _read_lines(job.events, events_at, ended)
        log, log_at = _read_lines(job.log, log_at, ended)
        if events or log or state != last_state or now - last_sent > HEARTBEAT_SECONDS:
            _send({"state": state, "events": events, "log": log, "position": [events_at, log_at]})
            last_sent, last_state = now, state
        elif not ended:
            time.sleep(POLL_SECONDS)
        else:
            with work.exclusive():
                status = job.status()
            if status["state"] == state:  # Or another client has just started it afresh.
                _send({"state": state, "position": [events_at, log_at], "final": status})
                return


def _send(update: Json) -> None:
    print(json.dumps(update), flush=True)


def _read_lines(path: str, position: int, ended: bool) -> Tuple[List[str], int]:
    try:
        with open(path, "rb") as stream:
            if position > os.fstat(stream.fileno()).st_size:
                position = 0
            stream.seek(position)
            data = stream.read(BATCH_BYTES)
    except FileNotFoundError:
        return [], 0
    whole_lines = data[: data.rfind(b"\n") + 1]
    if whole_lines or not (ended or len(data) == BATCH_BYTES):
        data = whole_lines
    return data.decode("utf-8", "replace").splitlines(), position + len(data)
