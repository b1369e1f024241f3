"""One SSH connection that has logged in."""

import threading
from contextlib import suppress

import paramiko

from orchestrator.remote.transports.ssh.route import SshRoute
from orchestrator.remote.transports.ssh.wire import Wire

BROKEN = (paramiko.SSHException, EOFError, OSError)
"""What paramiko raises when a connection or a channel fails."""


class Link:
    def __init__(self, route: SshRoute, session: paramiko.Transport, wire: Wire) -> None:
        self.route = route
        self.session = session
        self.wire = wire
        self._closed = threading.Event()
        wire.limit_silence(route.silence_seconds)
        threading.Thread(target=self._keep_alive, daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self.session.is_active() and not (self._closed.is_set() or self.wire.went_silent)

    def close(self) -> None:
        self._closed.set()
        self.wire.close()  # First, so that nothing below waits for a host that has gone.
        self.session.close()

    def _keep_alive(self) -> None:
        """Unlike paramiko's own keepalives these ask for a reply, so silence means a dead link."""
        with suppress(*BROKEN):
            while not self._closed.wait(self.route.keepalive_seconds) and self.is_alive:
                self.session.global_request("keepalive@openssh.com", wait=True)
        self.close()
