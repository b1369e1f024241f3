"""Fixtures for tests of `remote/`. A conftest.py imports those that its folder needs."""

import pytest

from orchestrator.config.hosts import Host
from orchestrator.remote.jobs.workdir import Workdir
from orchestrator.remote.transports.connections import Connections
from tests.rigs.relay import Relay
from tests.rigs.sshd import SshClient, Sshd
from tests.support.jobs import IMPATIENT


@pytest.fixture
def client(tmp_path, monkeypatch):
    client = SshClient(tmp_path / "laptop")
    client.activate(monkeypatch)
    return client


@pytest.fixture
def server(tmp_path):
    with Sshd(tmp_path / "the dévice") as server:
        yield server


@pytest.fixture
def relay(server):
    with Relay(server.port) as relay:
        yield relay


@pytest.fixture
def connections():
    with Connections() as connections:
        yield connections


@pytest.fixture
def local_host(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_LOCKS", str(tmp_path / "locks"))
    return Host(name="local", workdir=str(tmp_path / "wörk folder"))


@pytest.fixture
def remote_host(client, server):
    return client.add("gate", server)


@pytest.fixture
def distant_host(client, server, relay):
    """One behind the relay."""
    return client.add("gate", server, port=relay.port, **IMPATIENT)


@pytest.fixture(params=["local_host", "remote_host"])
def any_host(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def workspace(connections, local_host):
    return Workdir(connections.open(local_host))
