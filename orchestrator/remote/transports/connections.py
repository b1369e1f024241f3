"""The transports of one run of the program."""

import threading
from typing import TYPE_CHECKING

from orchestrator.config.hosts import Host
from orchestrator.errors import Blocked
from orchestrator.events import Prompter, Unattended
from orchestrator.remote.transports.base import Transport
from orchestrator.remote.transports.local import LocalTransport

if TYPE_CHECKING:
    from orchestrator.remote.kubernetes.cluster import Cluster
    from orchestrator.remote.transports.ssh.dialer import Dialer


class Connections:
    """Gives each host one transport, which connects when it is first used. Thread-safe."""

    def __init__(self, prompter: Prompter | None = None) -> None:
        self._prompter = prompter or Unattended()
        self._lock = threading.Lock()
        self._shut_down = threading.Event()
        self._transports: dict[str, Transport] = {}
        self._clusters: dict[str, Cluster] = {}
        self._dialer: Dialer | None = None

    def __enter__(self) -> "Connections":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def open(self, host: Host) -> Transport:
        """The host's transport. Its `close` frees that one connection until it is used again."""
        if obstacle := host.obstacle:
            raise obstacle
        if host.kubernetes:
            raise Blocked(
                f"{host.name} is a Kubernetes pool, which only builds.", "Name a machine."
            )
        key = host.model_dump_json()
        with self._lock:
            if key not in self._transports:
                self._transports[key] = self._create(host)
            return self._transports[key]

    def cluster(self, host: Host) -> "Cluster":
        """What a pool has in place of a transport."""
        from orchestrator.remote.kubernetes.cluster import Cluster

        with self._lock:
            if host.name not in self._clusters:
                self._clusters[host.name] = Cluster(host, self._shut_down)
            return self._clusters[host.name]

    def close(self) -> None:
        """End every call in progress, in any thread, and refuse new ones. Jobs go on."""
        self._shut_down.set()
        with self._lock:
            for transport in self._transports.values():
                transport.close()
            if self._dialer:
                self._dialer.close()

    def _create(self, host: Host) -> Transport:
        if host.is_local:
            return LocalTransport(host, self._shut_down)

        from orchestrator.remote.transports.ssh.dialer import Dialer
        from orchestrator.remote.transports.ssh.transport import SshTransport

        self._dialer = self._dialer or Dialer(self._prompter)
        return SshTransport(host, self._dialer, self._shut_down)
