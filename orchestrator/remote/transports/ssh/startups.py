"""Trying again when an sshd hangs up because too many logins are under way (its MaxStartups).

Logins are not queued to stay under the limit: it is unknown, other people's logins count towards
it, and each dead host would hold up the queue for a whole timeout.
"""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

FIRST_PAUSE_SECONDS = 0.2
MAX_PAUSE_SECONDS = 1.0
PATIENCE_SECONDS = 1.0

T = TypeVar("T")


class HungUp(EOFError):
    """The other end closed the connection before the login, and gave no lasting reason."""


class Startups:
    """The logins under way, to all hosts together: a ProxyCommand hides which share a bastion.

    A tunnel to a dead host hangs up just as a busy sshd does. So retries go on only while other
    logins could be the cause, and a little longer.
    """

    def __init__(self, closed: threading.Event) -> None:
        self._closed = closed
        self._lock = threading.Lock()
        self._first_tries = 0
        self._busy_until = 0.0

    def retrying(self, connect: Callable[[bool], T], seconds: float) -> T:
        """Call `connect(is_retry)` until it is not hung up on, for about `seconds` at most."""
        give_up, pause, is_retry = time.monotonic() + seconds, FIRST_PAUSE_SECONDS, False
        while True:
            began = time.monotonic()
            try:
                return connect(is_retry)
            except HungUp:
                now = time.monotonic()
                is_busy = self._first_tries or now < self._busy_until
                if not is_busy or now + (now - began) > give_up:
                    raise
                # At random, or all that were turned away together would come back together.
                if self._closed.wait(pause * random.uniform(0.5, 1.5)):
                    raise
            pause, is_retry = min(2 * pause, MAX_PAUSE_SECONDS), True

    @contextmanager
    def login(self, is_retry: bool) -> Iterator[None]:
        """Count a login. A retry counts only if it succeeds, or dead hosts would never end."""
        began, patience = time.monotonic(), 0.0 if is_retry else PATIENCE_SECONDS
        with self._lock:
            self._first_tries += not is_retry
        try:
            yield
            # The login that takes this one's place will be as slow.
            patience = PATIENCE_SECONDS + time.monotonic() - began
        finally:
            with self._lock:
                self._first_tries -= not is_retry
                if patience:
                    self._busy_until = max(self._busy_until, time.monotonic() + patience)
