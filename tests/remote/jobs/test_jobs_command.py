"""`orchestrate jobs`, as a user runs it."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.config.hosts import Host
from orchestrator.errors import InputError
from orchestrator.files import sha256_of
from orchestrator.remote.jobs.job import JobStatus
from orchestrator.remote.jobs.listing import FoundJob, JobListing
from orchestrator.remote.jobs.workdir import Workdir
from tests.rigs.sshd import free_port
from tests.support.cli import COMMAND, orchestrate
from tests.support.darknet import write_model
from tests.support.jobs import run_job, shell_job, start, until_exists
from tests.support.requirements import require_rtx


@pytest.fixture
def gate(remote_host, connections, tmp_path, monkeypatch):
    (tmp_path / "orchestrate.toml").write_text(f"[hosts.gate]\npython = '{sys.executable}'\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-docker")
    return Workdir(connections.open(remote_host))


def test_a_running_job_is_followed_and_then_cancelled(gate):
    start(gate, shell_job("echo working; sleep 60", "abc123"))
    command = [*COMMAND, "jobs", "wait", "abc", "--verbose"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as waiting:
        assert any("working" in line for line in waiting.stderr)
        waiting.send_signal(signal.SIGINT)
        advice = waiting.stderr.read()
    assert waiting.returncode == 130
    assert gate.status("abc123").state == "running"

    stop = shlex.split(advice.partition("To stop it: orchestrate")[2])
    assert orchestrate(*stop).stdout == "Job abc123 on gate is cancelled.\n"
    ended = orchestrate("jobs", "wait", "abc", "--json", expect=1).json
    assert ended["job"]["cancelled"]
    assert "The job was cancelled" in ended["error"]["cause"]


def test_jobs_are_found_by_prefix_though_a_host_is_off(gate, client, server, tmp_path):
    run_job(gate, shell_job("printf 'one\\033[2J\\n'", "ab1", ticket={"collect_with": "do this"}))
    run_job(gate, shell_job("true", "ab2"))
    gate.mark_collected("ab2")
    client.add("off", server, port=free_port())
    with (tmp_path / "orchestrate.toml").open("a") as config:
        config.write("[hosts.off]\n")

    listed = orchestrate("jobs", "list", "--json", expect=4).json
    assert [(job["host"], job["id"]) for job in listed["jobs"]] == [("gate", "ab1")]
    assert [host["host"] for host in listed["unavailable"]] == ["off"]
    rows = orchestrate("jobs", "list", "--all", "--target", "gate").stdout.splitlines()
    assert [row.split()[2] for row in rows] == ["STATE", "succeeded", "collected"]
    assert orchestrate("jobs", "logs", "ab1").stdout == "one?[2J\n"
    assert "Collect it with: do this" in orchestrate("jobs", "wait", "ab1").stdout
    assert "any of 2 jobs" in orchestrate("jobs", "cancel", "ab", expect=2).stderr
    assert "may be on off" in orchestrate("jobs", "logs", "zz", expect=4).stderr
    assert "is empty" in orchestrate("jobs", "cancel", "", "--target", "gate", expect=2).stderr


def test_an_empty_prefix_names_no_job_even_if_there_is_only_one():
    job = FoundJob(Host(name="gate"), JobStatus(id="ab1", state="running"))
    with pytest.raises(InputError, match="no job ''"):
        JobListing([job], {}).only("")


def test_ctrl_c_at_a_question_ends_the_command(gate, client):
    client.known_hosts.write_text("")
    keyboard, terminal = os.openpty()
    command = [*COMMAND, "jobs", "list"]
    with subprocess.Popen(command, stdin=terminal, stderr=subprocess.PIPE) as asking:
        try:
            assert any(b"is a new host" in said for said in iter(asking.stderr.read1, b""))
            asking.send_signal(signal.SIGINT)
            assert asking.wait(30) == 130
        finally:
            asking.kill()
            os.close(keyboard)
            os.close(terminal)


def test_a_real_build_survives_its_client_and_is_collected_as_wait_says(gate, tmp_path):
    require_rtx()
    write_model(tmp_path)
    # The build queues behind this job, so the kill is sure to fall before its end.
    start(gate, shell_job(until_exists(tmp_path / "go"), "ahead"))
    build = ["build", "--model", "tiny.cfg", "--target", "gate", "--generation", "rtx"]
    with subprocess.Popen([*COMMAND, *build], stderr=subprocess.PIPE, text=True) as first:
        assert any("waiting for the GPU" in line for line in first.stderr)
        first.kill()
    (tmp_path / "go").touch()

    [_, job] = gate.list()
    advice = orchestrate("jobs", "wait", job.id[:-4], "--json").json["job"]["collect_with"]
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run(advice, shell=True, check=True, env=environment)
    [engine] = (tmp_path / "engines").rglob("*.trt")
    assert sha256_of(engine) == sha256_of(Path(job.folder) / "out" / "engine")
    assert [(other.id, other.created) for other in gate.list()][1:] == [(job.id, job.created)]
