"""A client that is killed, or whose packets vanish, at each step of a remote job."""

import os
import subprocess
import sys

import pytest

from orchestrator.events import Reporter
from orchestrator.files import sha256_of
from orchestrator.remote.jobs.workdir import Workdir
from tests.support.data import ROOT
from tests.support.jobs import Recorder, eventually, shell_job, start, until_exists

MIB = 1 << 20
SIZE = 16 * MIB

CLIENT = """
import sys
from pathlib import Path
from orchestrator.remote.transports.connections import Connections, Host
from orchestrator.remote.jobs.workdir import Workdir
from orchestrator.errors import Unreachable
from tests.support.jobs import run_job, shell_job
from tests.support.requirements import slow

pytestmark = slow

folder, script = Path(sys.argv[1]), sys.argv[2]
with Connections() as connections:
    workspace = Workdir(connections.open(Host(name="gate", ssh="gate")))
    try:
        run_job(workspace, shell_job(script, inputs={"model": folder / "model"}))
        workspace.collect("job", folder / "out")
        workspace.mark_collected("job")
    except Unreachable as error:
        sys.exit(error.exit_code)
"""


@pytest.mark.parametrize("step", ["upload", "build", "download"])
@pytest.mark.parametrize("fault", ["killed", "dropped"])
def test_a_rerun_finishes_the_work_with_one_build(distant_host, relay, tmp_path, fault, step):
    model, runs, go = tmp_path / "model", tmp_path / "runs", tmp_path / "go"
    model.write_bytes(os.urandom(SIZE))
    script = f"echo x >> {runs}; {until_exists(go)}; cp in/model out/engine"
    command = [sys.executable, "-c", CLIENT, tmp_path, script]
    if step != "build":
        go.touch()
        # This also holds the transfer still, so that the kill is sure to fall in its middle.
        relay.drop(after_bytes=SIZE * 3 // 4 + (SIZE if step == "download" else 0))

    with subprocess.Popen(command, cwd=ROOT) as first:
        if step == "build":
            eventually(runs.exists)
            relay.drop()
        assert relay.tripped.wait(60)
        if fault == "killed":
            first.kill()
            relay.cut()
        assert first.wait(60) == (-9 if fault == "killed" else 4)
    assert not (tmp_path / "out" / "engine").exists()

    relay.restore()
    go.touch()
    subprocess.run(command, cwd=ROOT, check=True)
    assert runs.read_text() == "x\n"
    assert sha256_of(tmp_path / "out" / "engine") == sha256_of(model)
    assert max(relay.sent, relay.received) < SIZE * 1.4


def test_a_wait_rides_out_a_cut_and_repeats_no_line(connections, distant_host, relay, tmp_path):
    workspace, heard = Workdir(connections.open(distant_host)), Recorder()
    start(workspace, shell_job(f"echo before; {until_exists(tmp_path / 'go')}; echo after"))

    def listen(event):
        heard.events.append(event)
        if event.text == "before":
            relay.cut()
        elif event.kind == "note":
            (tmp_path / "go").touch()

    assert workspace.wait("job", Reporter(listen)).state == "succeeded"
    assert heard.texts("log") == ["before", "after"]
    assert relay.connections == 2
