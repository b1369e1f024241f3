"""A job's life."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from orchestrator.errors import Blocked, BuildFailed, InputError
from orchestrator.job_format import JobSpec
from orchestrator.locations import bundled
from orchestrator.remote.jobs import follow
from orchestrator.remote.jobs.failures import explain
from orchestrator.remote.jobs.job import PYTHON, Job
from orchestrator.remote.jobs.workdir import Workdir
from orchestrator.remote.runners.native import NativeLauncher
from orchestrator.remote.transports.connections import Connections
from tests.support.jobs import Recorder, eventually, run_job, shell_job, start, until_exists
from tests.support.requirements import old_python, require

PROGRAM = """
import json, os, sys
import builders.onboard
spec = json.load(open("job.json"))
with open("events.jsonl", "a") as events:
    events.write('{"stage": "building"}\\nnot json\\n[]\\n{"progress": 7}\\n{"progress": 0.5}\\n')
print("caf\\xe9 \\x1b[2J")
os.makedirs("out/deep")
open("out/deep/result", "w").write(open("in/sub/a b").read() * spec["times"])
open("out/python", "w").write("%d.%d" % sys.version_info[:2])
open("out/empty", "w")
os.symlink("../job.json", "out/link")
sys.exit(not (os.path.isdir(os.environ["ORCHESTRATE_CACHE"]) and os.path.isdir("plugins")))
"""


@dataclass(frozen=True)
class Repeat(JobSpec):
    times: int


class IdleRunner(NativeLauncher):
    def start(self, job, folder):
        """As when a client dies between preparing a job and starting it."""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def numbers_in(path):
    eventually(lambda: path.exists() and path.read_text().endswith("\n"))
    return [int(word) for word in path.read_text().split()]


@pytest.mark.parametrize("place", ["local_host", "remote_host"])
def test_a_job_from_inputs_to_outputs_on_python_36(request, place, connections, tmp_path):
    host = request.getfixturevalue(place).model_copy(update={"python": str(old_python("3.6"))})
    workspace, heard = Workdir(connections.open(host)), Recorder()
    (tmp_path / "a").write_text("ab")
    job = Job(
        id="first",
        title="the first",
        spec=Repeat(times=2),
        inputs={"sub/a b": tmp_path / "a"},
        command=(PYTHON, "-c", PROGRAM),
        ticket={"collect_with": "this"},
    )
    assert (workspace.status("first").state, workspace.list()) == ("absent", [])

    start(workspace, job)
    status = workspace.wait("first", heard.reporter)
    assert (status.state, status.exit_code, status.ticket) == ("succeeded", 0, job.ticket)
    assert heard.texts("stage")[-1] == "building"
    assert [event.fraction for event in heard.events if event.kind == "progress"] == [0.5]
    assert heard.texts("log") == workspace.logs("first").splitlines() == ["café ?[2J"]

    out = tmp_path / "out"
    workspace.collect("first", out)
    files = {str(p.relative_to(out)): p.read_text() for p in out.rglob("*") if not p.is_dir()}
    assert files == {"deep/result": "abab", "python": "3.6", "empty": ""}
    workspace.mark_collected("first")
    assert [(job.title, job.collected) for job in workspace.list()] == [("the first", True)]
    assert workspace.cancel("first").state == "succeeded"


def test_a_job_runs_again_only_if_it_failed_or_is_wanted_fresh(workspace, tmp_path):
    runs = tmp_path / "runs"
    job = shell_job(f"echo x >> {runs}; [ $(wc -l < {runs}) -gt 1 ]")
    assert run_job(workspace, job).state == "failed"
    assert run_job(workspace, job).state == "succeeded"
    workspace.mark_collected(job.id)
    assert not run_job(workspace, job).collected
    assert runs.read_text().count("x") == 2
    assert run_job(workspace, job, fresh=True).state == "succeeded"
    assert runs.read_text().count("x") == 3


def test_several_clients_share_one_run(any_host, tmp_path):
    content = os.urandom(4 << 20)
    (tmp_path / "a").write_bytes(content)
    job = shell_job(f"echo x >> {tmp_path}/runs; cp in/a out/a", inputs={"a": tmp_path / "a"})

    def build(number):
        with Connections() as connections:
            workspace = Workdir(connections.open(any_host.model_copy(update={"cache_gib": 0})))
            assert run_job(workspace, job).state == "succeeded"
            workspace.collect(job.id, tmp_path / str(number))
            workspace.mark_collected(job.id)
        return (tmp_path / str(number) / "a").read_bytes() == content

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(build, range(4)))
    assert (tmp_path / "runs").read_text() == "x\n"


def test_jobs_take_turns_even_from_different_work_folders(workspace, connections, tmp_path):
    elsewhere = workspace.host.model_copy(update={"workdir": str(tmp_path / "other")})
    other, heard = Workdir(connections.open(elsewhere)), Recorder()
    assert start(workspace, shell_job(until_exists(tmp_path / "go"))).state == "running"
    assert start(other, shell_job("true", "second")).state == "queued"
    assert start(other, shell_job("true", "impatient")).state == "queued"
    assert other.cancel("impatient").cancelled
    assert run_job(other, shell_job("true", "slotless", needs_slot=False)).state == "succeeded"
    roomy = Workdir(connections.open(elsewhere.model_copy(update={"slots": 2})))
    assert run_job(roomy, shell_job("true", "beside")).state == "succeeded"

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(other.wait, "second", heard.reporter)
        eventually(lambda: heard.texts("stage") == ["waiting for the GPU"])
        (tmp_path / "go").touch()
        assert waiting.result().state == "succeeded"


def test_another_user_waits_for_the_same_slot(tmp_path):
    require(os.getuid() == 0, "root, to act as two users")
    program = """
import os, sys
from builders.onboard.slots import create_lock_folder, take_slot
os.chdir(sys.argv[1]); os.umask(0o077); os.environ["ORCHESTRATE_LOCKS"] = "locks"
os.seteuid(60001)
held = take_slot(create_lock_folder(), 1)
os.seteuid(0); os.seteuid(60002)
print(take_slot(create_lock_folder(), 1), take_slot("locks", 2) is not None)
os.close(held)
print(take_slot("locks", 1) is not None)
"""
    tmp_path.chmod(0o1777)
    command = [sys.executable, "-c", program, tmp_path]
    printed = subprocess.check_output(command, cwd=bundled("builders").parent, text=True)
    assert printed.split() == ["None", "True", "True"]


def test_cancelling_stops_the_command_and_its_children(workspace, tmp_path):
    start(workspace, shell_job(f"sleep 60 & echo $$ $! > {tmp_path}/pids; wait"))
    pids = numbers_in(tmp_path / "pids")
    status = workspace.cancel("job")
    assert status.state == "failed"
    assert "was cancelled" in explain(status, None).cause
    eventually(lambda: not any(map(is_running, pids)))


def test_a_job_that_was_never_started(workspace, monkeypatch):
    monkeypatch.setattr(follow, "SECONDS_TO_START", 0.1)
    for name in ("resumed", "cancelled"):
        workspace.submit(shell_job("true", name), IdleRunner(workspace.transport))
    assert "never started" in explain(workspace.wait("resumed"), None).cause
    with pytest.raises(BuildFailed, match="is prepared: it has no result"):
        workspace.collect("resumed", Path("unused"))
    assert workspace.cancel("cancelled").cancelled
    assert run_job(workspace, shell_job("true", "resumed")).state == "succeeded"


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_job_dies_with_its_supervisor_and_a_new_boot_id_tells_why(workspace, tmp_path, how):
    status = start(workspace, shell_job(f"echo $PPID $$ > {tmp_path}/pids; exec sleep 60"))
    supervisor, command = numbers_in(tmp_path / "pids")
    os.kill(supervisor, how)
    assert "without recording a result" in explain(workspace.wait("job"), None).cause
    eventually(lambda: not is_running(command))

    progress = Path(status.folder) / ".job" / "progress.json"
    progress.write_text(json.dumps({"state": "running", "boot_id": "the one before"}))
    assert "restarted in the middle" in explain(workspace.status("job"), None).cause
    heard = Recorder()
    assert run_job(workspace, shell_job("true"), reporter=heard.reporter).state == "succeeded"
    assert "restarted in the middle" in heard.texts("warning")[0]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (("sh", "-c", "kill -9 $$"), "most likely for lack of memory"),
        (("no-such-program",), "ended with status 127.*\n.*no-such-program"),
        ((PYTHON, "-S", "-c", "import tensorrt"), "has no TensorRT module"),
    ],
)
def test_real_failures_are_explained(workspace, command, cause):
    status = run_job(workspace, Job(id="job", title="", command=command))
    with pytest.raises(BuildFailed, match=cause):
        raise explain(status, NativeLauncher(workspace.transport))


def test_a_job_outlives_its_session_and_its_secret_stays_off_the_disk(
    remote_host, server, tmp_path
):
    script = f'{until_exists(tmp_path / "go")}; [ "${{#TOKEN}} $LC_ALL" = "7 C.UTF-8" ]'
    with Connections() as connections:
        start(
            Workdir(connections.open(remote_host)),
            shell_job(script, secrets={"TOKEN": "hunter2"}),
        )
    server.stop()
    server.start()
    (tmp_path / "go").touch()
    with Connections() as connections:
        assert Workdir(connections.open(remote_host)).wait("job").state == "succeeded"
    files = [path for path in server.folder.rglob("*") if path.is_file()]
    assert not [path for path in files if b"hunter2" in path.read_bytes()]


def test_openblas_is_told_the_cpu_on_arm_only(monkeypatch):
    from builders.onboard.start import _environment

    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)
    for machine, expected in [("aarch64", "ARMV8"), ("x86_64", None)]:
        monkeypatch.setattr(os, "uname", lambda m=machine: os.uname_result(("", "", "", "", m)))
        assert _environment().get("OPENBLAS_CORETYPE") == expected


def test_a_host_whose_python_is_missing_or_is_not_one(connections, local_host, remote_host):
    def start_with(host, python):
        start(Workdir(connections.open(host.model_copy(update={"python": python}))), shell_job(""))

    with pytest.raises(Blocked, match="gate cannot run /no/python"):
        start_with(remote_host, "/no/python")
    for python in ("/no/python", shutil.which("false")):
        with pytest.raises(BuildFailed, match="could not start the job on local"):
            start_with(local_host, python)


def test_a_work_folder_that_cannot_be_made(connections, local_host, tmp_path):
    (tmp_path / "file").touch()
    host = local_host.model_copy(update={"workdir": str(tmp_path / "file" / "work")})
    with pytest.raises(BuildFailed, match=r"(?s)refused access.*`workdir`"):
        start(Workdir(connections.open(host)), shell_job("true"))


@pytest.mark.parametrize("name", ["../x", "/x", "", "a/../../x", "a\n"])
def test_names_cannot_leave_the_work_folder(workspace, name):
    with pytest.raises(InputError):
        workspace.status(name)
    with pytest.raises(InputError):
        start(workspace, shell_job("true", inputs={name: Path(__file__)}))
