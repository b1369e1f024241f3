"""A cap on the combined speed of transfers."""

import threading
import time

_TURNS_PER_SECOND = 50
_MIN_TURN_BYTES = 256


class Bandwidth:
    """Share one among workspaces, and their transfers together stay under its rate."""

    def __init__(self, bytes_per_second: float) -> None:
        self._rate = bytes_per_second
        self._lock = threading.Lock()
        self._free_at = 0.0
        # Turns are short, so that none of many transfers waits long enough to look dead.
        self.turn_bytes = max(_MIN_TURN_BYTES, int(bytes_per_second / _TURNS_PER_SECOND))

    def spend(self, count: int) -> None:
        """Wait for as long as `count` bytes take, after those that others have asked for."""
        with self._lock:
            now = time.monotonic()
            # A caller that was briefly busy with its last turn does not lose that time.
            self._free_at = max(self._free_at, now - 1 / _TURNS_PER_SECOND) + count / self._rate
            delay = self._free_at - now
        time.sleep(max(0.0, delay))
