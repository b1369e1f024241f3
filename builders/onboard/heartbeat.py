"""Heartbeats tell a slow step, such as syncing a large file to an SD card, from a dead host."""

import os
import threading
from contextlib import contextmanager, suppress
from typing import Iterator

INTERVAL_SECONDS = 2
MAX_BEATS = 300


def beat() -> None:
    with suppress(OSError):  # The client may have gone.
        os.write(1, b"\n")


@contextmanager
def heartbeat() -> Iterator[None]:
    """Print blank lines while the block runs, but not for ever: a disk that hangs must show."""
    finished = threading.Event()

    def keep_beating() -> None:
        for _ in range(MAX_BEATS):
            if finished.wait(INTERVAL_SECONDS):
                return
            beat()

    thread = threading.Thread(target=keep_beating, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
