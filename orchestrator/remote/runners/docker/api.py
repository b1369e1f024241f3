"""The Docker SDK over a transport.

It speaks through `docker system dial-stdio`, so it shares the one SSH connection, and it reaches
the same daemon as the host's own `docker` command, whatever the context or DOCKER_HOST.
"""

from collections.abc import Callable
from contextlib import closing
from http import HTTPStatus
from typing import Any, TypeVar

import docker
import requests
from docker.constants import MINIMUM_DOCKER_API_VERSION
from urllib3.connection import HTTPConnection
from urllib3.connectionpool import HTTPConnectionPool

from orchestrator.errors import Unreachable
from orchestrator.remote.jobs.failures import explain_message
from orchestrator.remote.transports.base import (
    DEFAULT_DEADLINE,
    LinkLost,
    Stream,
    Transport,
    reconnecting,
)

SLOW_DEADLINE = 180.0
"""For calls that wait for the disk: making a container on an SD card can take minutes."""
GONE_OR_BUSY = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)

T = TypeVar("T")


def ask_docker(
    transport: Transport,
    action: Callable[[docker.APIClient], T],
    deadline: float = DEFAULT_DEADLINE,
) -> T:
    """Run an action that is safe to repeat. No channel stays open, as sshd allows only a few."""
    return reconnecting(lambda: _call(transport, action, deadline))


def inspect_or_none(inspect: Callable[[str], Any], name: str) -> dict[str, Any] | None:
    """Call one of the SDK's `inspect_` methods. `None` means that there is no such object."""
    try:
        return dict(inspect(name))
    except docker.errors.NotFound:
        return None


def _call(transport: Transport, action: Callable[[docker.APIClient], T], deadline: float) -> T:
    name = transport.host.name
    remedy = f"`orchestrate doctor --target {name}` checks its Docker."
    with closing(_Adapter(transport)) as adapter:
        try:
            unversioned = _client(
                adapter, MINIMUM_DOCKER_API_VERSION, min(deadline, DEFAULT_DEADLINE)
            )
            version = unversioned.version(api_version=False)["ApiVersion"]
            return action(_client(adapter, version, deadline))
        except docker.errors.APIError as error:
            refusal = f"Docker on {name} refused: {error.explanation}"
            raise explain_message(refusal, remedy) from error
        except docker.errors.DockerException as error:
            raise explain_message(f"Docker on {name} cannot do this: {error}", remedy) from error
        except requests.Timeout as error:
            raise Unreachable(f"Docker on {name} did not answer in time.", remedy) from error
        except requests.RequestException as error:
            said = adapter.streams[-1].failure if adapter.streams else ""
            why = explain_message(f"Docker on {name} hung up: {said or error}", remedy)
            raise LinkLost(why.cause, why.remedy) from error


def _client(adapter: "_Adapter", version: str, deadline: float) -> docker.APIClient:
    api = docker.APIClient("tcp://docker:80", version=version, timeout=round(deadline))
    api.trust_env = False  # This machine's proxies and .netrc have no bearing on the stream.
    api.mount("http://", adapter)
    return api


class _Adapter(requests.adapters.HTTPAdapter):
    def __init__(self, transport: Transport) -> None:
        super().__init__()
        streams: list[Stream] = []

        class Connection(HTTPConnection):
            def connect(self) -> None:
                streams.append(transport.open_stream(["docker", "system", "dial-stdio"]))
                self.sock = streams[-1]
                self.sock.settimeout(DEFAULT_DEADLINE)

        class Pool(HTTPConnectionPool):
            ConnectionCls = Connection

        self.poolmanager.pool_classes_by_scheme = {"http": Pool}
        self.streams = streams

    def close(self) -> None:
        super().close()
        for stream in self.streams:
            stream.close()
