import pytest

from tests.rigs.jetson import Jetson
from tests.rigs.sshd import SshClient


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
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
        yield jetson
