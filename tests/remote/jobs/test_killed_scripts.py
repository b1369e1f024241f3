"""Something on the device kills the client's scripts, and the link stays up."""

import os
import signal
import sys

import pytest

from orchestrator.errors import BuildFailed
from orchestrator.events import Reporter
from orchestrator.remote.jobs.workdir import Workdir
from orchestrator.remote.transports import base
from tests.support.jobs import shell_job, start, until_exists


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(base, "SECONDS_BETWEEN_KILLS", 0)


@pytest.fixture
def pids(tmp_path):
    """A line for each script that the device has run."""
    return tmp_path / "pids"


@pytest.fixture
def device(connections, remote_host, pids, tmp_path):
    def with_python(first=""):
        python = tmp_path / "python"
        python.write_text(f'#!/bin/sh\necho $$ >> {pids}\n{first}\nexec {sys.executable} "$@"\n')
        python.chmod(0o755)
        return Workdir(connections.open(remote_host.model_copy(update={"python": str(python)})))

    return with_python


def test_a_wait_outlasts_kills_and_repeats_no_line(device, server, pids, tmp_path):
    signals = [signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP, signal.SIGTERM]
    lines = [str(number) for number in range(len(signals))]
    script = "; ".join(f"echo {line}; {until_exists(tmp_path / line)}" for line in lines)
    workspace, heard = device(), []
    start(workspace, shell_job(script))

    def kill_follower(event):
        if event.kind == "log":
            heard.append(event.text)
            os.kill(int(pids.read_text().split()[-1]), signals.pop())
            (tmp_path / event.text).touch()

    assert workspace.wait("job", Reporter(kill_follower)).state == "succeeded"
    assert (heard, server.logins) == (lines, 1)


@pytest.mark.parametrize(
    ("call", "remedy"), [("wait", "The job goes on"), ("status", "keeps killing Python")]
)
def test_a_script_that_is_always_killed_is_given_up(device, pids, call, remedy):
    with pytest.raises(BuildFailed, match=f"was killed on gate.\n.*{remedy}"):
        getattr(device("kill -9 $$"), call)("job")
    assert len(pids.read_text().split()) == 1 + base.RECONNECTIONS


def test_a_script_that_fails_is_not_repeated(device, pids):
    with pytest.raises(BuildFailed, match="failed on gate with status 1"):
        device("exit 1").list()
    assert len(pids.read_text().split()) == 1


def test_a_script_is_repeated_if_the_shell_that_starts_it_is_killed(device, server):
    (server.home / ".bashrc").write_text("[ -e ~/killed ] || { touch ~/killed; kill -9 $$; }\n")
    assert device().list() == []
    if not (server.home / "killed").exists():
        pytest.skip("this user's login shell does not read .bashrc")
