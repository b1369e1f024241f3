"""Files on their way to a target and back, and what the target keeps."""

import hashlib
import json
import os
import shutil
import time
import tracemalloc
from pathlib import Path

import pytest

from builders.onboard.prune import MAX_OLD_JOBS
from orchestrator.errors import BuildFailed
from orchestrator.files import sha256_of
from orchestrator.remote.jobs import transfer
from orchestrator.remote.jobs.failures import explain
from orchestrator.remote.jobs.workdir import Workdir
from orchestrator.remote.transports.base import RECONNECTIONS, Completed, LinkLost
from tests.rigs.sshd import Sshd
from tests.support.jobs import run_job, shell_job, start, until_exists
from tests.support.requirements import require

MIB = 1 << 20


@pytest.fixture
def distant(connections, distant_host):
    return Workdir(connections.open(distant_host))


def random_file(path, size):
    path.write_bytes(os.urandom(size))
    return path


def test_a_file_goes_there_and_back(connections, any_host, tmp_path):
    workspace, file = Workdir(connections.open(any_host)), random_file(tmp_path / "a", MIB + 1)
    there = workspace.upload(file)
    assert Path(there).name == sha256_of(file)
    assert not Path(there).samefile(file)
    workspace.download(there, sha256_of(file), tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == file.read_bytes()

    with pytest.raises(BuildFailed, match="has the wrong hash"):
        workspace.download(there, "0" * 64, tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == file.read_bytes()
    with pytest.raises(BuildFailed, match="No such file"):
        workspace.download(there + "x", "0" * 64, tmp_path / "back")


def test_a_file_is_sent_again_only_if_it_was_altered_there(distant, relay, tmp_path):
    file = random_file(tmp_path / "a", 2 * MIB)
    there = Path(distant.upload(file))
    distant.upload(Path(shutil.copy(file, tmp_path / "b")))
    assert relay.sent < 3 * MIB
    there.chmod(0o644)
    random_file(there, 2 * MIB)
    assert sha256_of(Path(distant.upload(file))) == sha256_of(file)


def test_a_cut_transfer_goes_on_where_it_stopped(distant, relay, tmp_path):
    file = random_file(tmp_path / "a", 16 * MIB)
    relay.cut(after_bytes=12 * MIB)
    there = distant.upload(file)
    assert relay.tripped.is_set()
    relay.cut(after_bytes=12 * MIB)
    distant.download(there, sha256_of(file), tmp_path / "back")
    assert relay.tripped.is_set()
    assert sha256_of(tmp_path / "back") == sha256_of(file)
    assert max(relay.sent, relay.received) < 20 * MIB


class BadLink:
    """Is cut each time that a transfer has moved `step` bytes of its file."""

    def __init__(self, transport, relay, step):
        self.host, self.cuts = transport.host, 0
        self._run, self._relay, self._step = transport.run, relay, step

    def run(self, argv, *, stdin, sink, deadline):
        header, payload = next(stdin), b"".join(stdin)
        done = self._run(argv, stdin=header + payload[: self._step])
        if sink:
            sink(done.stdout[: self._step])
        if len(done.stdout if sink else payload) > self._step:
            self.cuts += 1
            self._run(["sh", "-c", "echo; sleep 20"], sink=lambda _: self._relay.cut())
        return done


@pytest.mark.parametrize("way", ["up", "down"])
@pytest.mark.parametrize("step", [1000, 0], ids=["advancing", "stuck"])
def test_only_cuts_with_no_progress_end_a_transfer(distant, relay, tmp_path, way, step):
    file, link = random_file(tmp_path / "a", 6000), BadLink(distant.transport, relay, step)

    def move():
        if way == "up":
            return Path(Workdir(link).upload(file))
        Workdir(link).download(str(file), sha256_of(file), tmp_path / "back")
        return tmp_path / "back"

    if step:
        assert (move().read_bytes(), link.cuts) == (file.read_bytes(), 5)
    else:
        with pytest.raises(LinkLost):
            move()
        assert link.cuts == 1 + RECONNECTIONS


def test_a_damaged_start_is_not_built_upon(distant, server, relay, orchestrate_home, tmp_path):
    file = random_file(tmp_path / "a", MIB)
    distant.mounts()
    random_file(server.workdir / "partial" / f"{sha256_of(file)}.0", 1000)
    there = distant.upload(file)
    assert sha256_of(Path(there)) == sha256_of(file)
    assert not list((server.workdir / "partial").iterdir())

    with pytest.raises(ZeroDivisionError):
        distant.download(there, sha256_of(file), tmp_path / "back", Failing())
    [partial] = (orchestrate_home / "downloads").iterdir()
    random_file(partial, 1000)
    distant.download(there, sha256_of(file), tmp_path / "back")
    assert sha256_of(tmp_path / "back") == sha256_of(file)
    assert not partial.exists()


class Failing:
    """A reporter that interrupts a download."""

    def stage(self, name): ...

    def log(self, line):
        raise ZeroDivisionError


def test_a_file_that_changes_after_it_was_hashed_is_not_stored(connections, any_host, tmp_path):
    transport, file = connections.open(any_host), random_file(tmp_path / "a", 1000)

    class Meddling:
        host = any_host

        def run(self, *arguments, **options):
            random_file(file, 1000)
            return transport.run(*arguments, **options)

    with pytest.raises(BuildFailed, match="damaged, 3 times over"):
        Workdir(Meddling()).upload(file)


def test_memory_does_not_grow_with_the_file(connections, remote_host, tmp_path):
    workspace, file = Workdir(connections.open(remote_host)), tmp_path / "a"
    file.write_bytes(bytes(40 * MIB))
    workspace.mounts()
    tracemalloc.start()
    try:
        workspace.download(workspace.upload(file), sha256_of(file), tmp_path / "back")
        assert tracemalloc.get_traced_memory()[1] < 12 * MIB
    finally:
        tracemalloc.stop()


def test_a_cap_holds_both_ways(connections, remote_host, tmp_path):
    workspace = Workdir(connections.open(remote_host), transfer.Bandwidth(2 * MIB))
    file = random_file(tmp_path / "a", MIB)
    workspace.mounts()
    began = time.monotonic()
    workspace.download(workspace.upload(file), sha256_of(file), tmp_path / "back")
    assert time.monotonic() - began > 0.95


def test_callers_that_share_a_cap_queue_behind_each_other(monkeypatch):
    delays, cap = [], transfer.Bandwidth(1000)
    monkeypatch.setattr(transfer.time, "sleep", delays.append)
    for _ in range(3):
        cap.spend(10_000)
    assert delays == pytest.approx([10, 20, 30], abs=1)


def test_a_full_disk_is_named_and_not_left_full(connections, client, tmp_path):
    require(os.getuid() == 0 and shutil.which("unshare"), "root, for a mount namespace")
    (small := tmp_path / "small").mkdir()
    mount = 'mount -t tmpfs -o size=4m small "$0" && exec "$@"'
    with Sshd(tmp_path / "gate", prefix=["unshare", "-m", "sh", "-c", mount, small]) as server:
        host = client.add("gate", server).model_copy(update={"workdir": str(small)})
        workspace = Workdir(connections.open(host))
        with pytest.raises(BuildFailed, match="The disk of gate is full: 5,242,880 bytes"):
            workspace.upload(random_file(tmp_path / "a", 5 * MIB))
        status = run_job(workspace, shell_job("cat /dev/zero > out/engine"))
        assert "The disk is full" in explain(status, None).cause


def age(workspace, days):
    """Make everything in the work folder older, keeping the order of use."""
    root, seconds = Path(workspace.host.workdir), days * 86400
    for blob in (root / "blobs").iterdir():
        os.utime(blob, (blob.stat().st_atime - seconds, blob.stat().st_mtime))
    for record in (*root.glob("jobs/*/.job"), *root.glob("jobs/*/.job/collected")):
        os.utime(record, (0, record.stat().st_mtime - seconds))


def test_pruning_takes_the_oldest_and_never_what_a_job_needs(connections, local_host, tmp_path):
    host = local_host.model_copy(update={"cache_gib": 1.9 / 1024, "slots": 2})
    workspace = Workdir(connections.open(host))
    scripts = {"running": until_exists(tmp_path / "go"), "uncollected": "true", "failed": "false"}
    scripts |= {"oldest": "true", "newest": "true"}
    files = {name: random_file(tmp_path / name, MIB) for name in scripts}
    for name, script in scripts.items():
        job = shell_job(script, name, inputs={"a": files[name]})
        (start if name == "running" else run_job)(workspace, job)
        if name in ("oldest", "newest"):
            workspace.mark_collected(name)

    def kept():
        blobs = {path.name for path in Path(host.workdir, "blobs").iterdir()}
        return {name for name, file in files.items() if sha256_of(file) in blobs}

    assert kept() == set(scripts), "another client may be about to use them"
    age(workspace, days=1)
    workspace.upload(random_file(tmp_path / "trigger", 10))
    assert kept() == set(scripts) - {"oldest"}
    assert {job.id for job in workspace.list()} == kept()

    age(workspace, days=7)
    frugal = Workdir(connections.open(host.model_copy(update={"cache_gib": 0})))
    frugal.upload(random_file(tmp_path / "trigger", 11))
    assert kept() == {job.id for job in workspace.list()} == {"running"}
    (tmp_path / "go").touch()


def test_timing_caches_count_towards_the_limit_and_are_the_last_to_go(
    connections, local_host, tmp_path
):
    workspace = Workdir(connections.open(local_host.model_copy(update={"cache_gib": 2.5 / 1024})))
    blob = Path(workspace.upload(random_file(tmp_path / "input", MIB)))
    age(workspace, days=1)
    (folder := Path(local_host.workdir, "cache", "timing", "device")).mkdir(parents=True)
    for seconds, name in enumerate("abc"):
        os.utime(random_file(folder / f"{name}.cache", MIB), (seconds, seconds))

    workspace.upload(random_file(tmp_path / "trigger", 10))
    assert sorted(path.stem for path in folder.iterdir()) == ["b", "c"]
    assert not blob.exists()


def jobs_after_pruning(workspace, days_later):
    age(workspace, days_later)
    workspace.upload(random_file(Path(workspace.host.workdir).with_name("trigger"), 10))
    return {job.id for job in workspace.list()}


def test_a_small_job_that_nobody_collects_goes_after_a_week(workspace, tmp_path):
    run_job(workspace, shell_job("true", "succeeded"))
    run_job(workspace, shell_job("false", "failed"))
    start(workspace, shell_job(until_exists(tmp_path / "go"), "running"))
    assert jobs_after_pruning(workspace, 6) == {"succeeded", "failed", "running"}
    assert jobs_after_pruning(workspace, 2) == {"running"}
    (tmp_path / "go").touch()


@pytest.mark.parametrize("jump_days", [20_000, -20_000], ids=["from 1970", "back to 1970"])
def test_a_jump_of_the_clock_starts_a_jobs_week_again(workspace, jump_days):
    run_job(workspace, shell_job("true"))
    assert jobs_after_pruning(workspace, jump_days) == {"job"}
    assert jobs_after_pruning(workspace, 8) == set()


def test_old_jobs_are_limited_in_number_too(workspace):
    folder = Path(run_job(workspace, shell_job("true")).folder)
    workspace.mark_collected("job")
    for number in range(MAX_OLD_JOBS):
        records = shutil.copytree(folder / ".job", folder.with_name(f"later-{number}") / ".job")
        (records / "collected").touch()
    age(workspace, days=1)
    workspace.mark_collected("later-0")
    assert {job.id for job in workspace.list()} == {f"later-{n}" for n in range(MAX_OLD_JOBS)}


class FaultyDevice:
    """Answers each call with the next of these outputs."""

    def __init__(self, host, *outputs):
        self.host = host.model_copy(update={"ssh": "faulty"})
        self._outputs = list(outputs)

    def run(self, argv, *, sink=None, **options):
        output = self._outputs.pop(0)
        data = output if isinstance(output, bytes) else json.dumps(output).encode()
        if sink:
            sink(data)
        return Completed(0, b"" if sink else data, b"")


def listing(name="engine", **changes):
    file = {"path": "/a", "sha256": hashlib.sha256(b"x").hexdigest(), "size": 1, **changes}
    return {"status": {"id": "job", "state": "succeeded"}, "files": {name: file}}


@pytest.mark.parametrize(
    ("outputs", "problem"),
    [
        ([listing("../escaped"), b"x"], "an output named '../escaped'"),
        ([listing("a/../../escaped"), b"x"], "an output named"),
        ([listing("/escaped"), b"x"], "an output named"),
        ([listing("a\0"), b"x"], "an output named"),
        ([listing("a" * 300), b"x"], "Cannot save"),
        ([listing(sha256="../../x")], "sha256"),
        ([listing(size=-1)], "size"),
        ([listing(size=1 << 59)], "has only"),
        ([listing(), b"xy"], "more bytes than"),
        ([listing(), b"y", b"z"], "wrong hash"),
        ([b"\x1b[2J"], "makes no sense"),
        ([b"[" * 100_000], "makes no sense"),
        ([{"status": {"id": "\x1b", "state": "failed"}, "files": {}}], "status.id"),
    ],
)
def test_a_faulty_reply_writes_nothing(local_host, tmp_path, outputs, problem):
    with pytest.raises(BuildFailed, match=problem) as refusal:
        Workdir(FaultyDevice(local_host, *outputs)).collect("job", tmp_path / "out")
    assert "\x1b" not in str(refusal.value)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("output", [b"", b"{}\n", bytes(5 * MIB)], ids=["none", "empty", "endless"])
def test_a_faulty_stream_of_events_ends_the_wait(local_host, output):
    with pytest.raises(BuildFailed, match="makes no sense"):
        Workdir(FaultyDevice(local_host, output)).wait("job")
