import pytest

from tests.rigs.jetson import Jetson
from tests.rigs.sshd import SshClient
from tests.support.darknet import write_model


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder, whose name must stay text, with the model `tiny` in it."""
    folder = tmp_path / "café $(touch x) 'q'"
    write_model(folder)
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def board(tmp_path, project, monkeypatch):
    """A stand-in Xavier NX, known to the project as `gate`."""
    client = SshClient(tmp_path / "laptop")
    client.activate(monkeypatch)
    with Jetson(tmp_path / "gate") as jetson:
        client.add("gate", jetson)
        (project / "orchestrate.toml").write_text('[hosts.gate]\nboard = "xavier-nx"\n')
        jetson.client = client
        yield jetson
