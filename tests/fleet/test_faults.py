"""Full disks, damaged transfers, silent hosts, bad releases and second operators."""

import json
from contextlib import contextmanager

import pytest

from orchestrator.building.sources import BuildSource
from orchestrator.errors import Unreachable
from orchestrator.fleet import refresh, status
from orchestrator.remote.jobs.transfer import Uploader
from tests.rigs.fleet import PATH, states, statuses
from tests.rigs.relay import Relay
from tests.support.cli import orchestrate
from tests.support.jobs import IMPATIENT, eventually


def assert_on(pair, *weights):
    for board in pair:
        board.await_rest()
        board.assert_whole_and_healthy()
    assert tuple(board.weights() for board in pair) == weights


def test_a_failed_canary_is_switched_back_and_the_others_are_untouched(pair):
    canary, other = pair
    canary.fall_sick_with(pair.new)
    done = orchestrate("fleet", "refresh", expect=1)
    assert "the health command gave status 1; back on release 000001" in done.stdout
    assert "The rollout was halted: the canary gate-1 failed." in done.stdout
    assert_on(pair, pair.old, pair.old)
    assert canary.journal == ["restart", "health", "restart", "health"]
    assert canary.releases == ["000001"]

    # The next run does not try it on the next device either.
    again = refresh()
    assert (statuses(again), again.exit_code) == (["blocked", "blocked"], 3)
    assert "on gate-1 it failed its health check" in again.devices[1].reason
    assert (other.journal, other.workdir.exists()) == ([], False)

    (canary.home / "sick").unlink()
    assert statuses(refresh(retry_held=True)) == ["updated", "updated"]
    assert_on(pair, pair.new, pair.new)
    assert canary.state["holds"] == []


def test_an_engine_that_does_not_load_never_goes_live(pair):
    refresh("gate-2")
    pair["gate-1"].double.set(load_error="the serialization version does not match")
    [result] = refresh("gate-1").devices
    assert result.status == "failed"
    assert "people.trt does not load" in result.reason
    assert "serialization version" in result.reason
    assert (pair["gate-1"].journal, pair["gate-1"].releases) == ([], ["000001"])
    assert pair["gate-1"].history[-1]["event"] == "refused"


@contextmanager
def load_check_running(board, statement):
    """Have the board run a statement when a rollout's load check imports TensorRT."""
    module = board.double.folder / "tensorrt" / "__init__.py"
    original = module.read_text()
    is_load_check = "os.path.basename(os.getcwd()).startswith('load-')"
    module.write_text(f"{original}\nimport os, signal\nif {is_load_check}: {statement}\n")
    try:
        yield
    finally:
        module.write_text(original)


@pytest.mark.parametrize(
    "fault",
    ["raise ImportError('libnvinfer.so.8 is missing')", "os.kill(os.getpid(), signal.SIGKILL)"],
    ids=["no TensorRT", "SIGKILL"],
)
def test_a_device_that_cannot_run_the_load_check_does_not_blame_the_release(pair, fault):
    board = pair["gate-1"]
    with load_check_running(board, fault):
        result = refresh()
    assert (statuses(result), result.halted) == (["failed", "updated"], None)
    assert "people.trt could not be checked" in result.devices[0].reason
    assert [device.wave for device in result.devices] == [0, 0]  # The next one was the canary.
    assert_on(pair, pair.old, pair.new)
    assert (board.journal, board.releases, board.state["holds"]) == ([], ["000001"], [])
    assert [entry["event"] for entry in board.history] == ["installed"]


def test_a_device_with_no_numpy_does_not_blame_the_release(pair):
    shadow = pair["gate-1"].double.folder / "numpy.py"
    refresh("gate-2")
    shadow.write_text("raise ModuleNotFoundError(\"No module named 'numpy'\")")
    try:
        result = refresh()
    finally:
        shadow.unlink()
    assert "numpy" in result.devices[0].reason
    assert (result.halted, pair["gate-1"].state["holds"]) == (None, [])
    assert statuses(refresh()) == ["updated", "current"]


def test_an_engine_that_crashes_the_loader_is_rejected(pair):
    board = pair["gate-1"]
    with load_check_running(board, "os.kill(os.getpid(), signal.SIGSEGV)"):
        result = refresh()
    assert (statuses(result), result.halted) == (["failed", "skipped"], "the canary gate-1 failed")
    assert "people.trt does not load" in result.devices[0].reason
    assert_on(pair, pair.old, pair.old)
    assert board.history[-1]["event"] == "refused"


def test_a_hanging_health_command_is_killed_and_counts_as_a_failure(pair):
    pair.declare(health=f"! grep -q {pair.new} ~/running || sleep 600", timeout=2)
    result = refresh()
    assert statuses(result) == ["failed", "skipped"]
    assert "the health command did not end in 2 s" in result.devices[0].reason
    assert_on(pair, pair.old, pair.old)


@pytest.mark.parametrize("folder", [PATH[2:], ".cache"])
def test_a_full_disk_fails_that_device_alone(pair, folder):
    board = pair["gate-1"]
    disk = board.home / folder
    refresh("gate-2")
    disk.mkdir(exist_ok=True)
    move_to_a_small_disk = 'cd "$1"; mount -t tmpfs -o size=2m none "$1"; cp -a . "$1"'
    board.inside("sh", "-ec", move_to_a_small_disk, "sh", disk)
    try:
        board.inside("sh", "-c", 'cat /dev/zero > "$1/filler"; true', "sh", disk)
        result = refresh()
        assert statuses(result) == ["failed", "current"]
        assert "is full" in result.devices[0].reason
        assert (result.halted, board.journal) == (None, [])
        [device] = status("gate-1", rehash=True).devices
        assert (device.release, device.models[0].reason) == ("000001", "weights changed")
        board.inside("rm", disk / "filler")
        assert statuses(refresh()) == ["updated", "current"]
        assert states(status(rehash=True)) == ["current", "current"]
    finally:
        board.await_rest()
        board.inside("umount", disk)


def test_a_corrupted_transfer_never_reaches_a_release(pair, monkeypatch):
    refresh("gate-2")
    read = Uploader._read

    def corrupting(self, offsets, reporter):
        for chunk in read(self, offsets, reporter):
            yield chunk if chunk.startswith(b"PK") else chunk[:-1] + bytes([chunk[-1] ^ 1])

    with monkeypatch.context() as patch:
        patch.setattr(Uploader, "_read", corrupting)
        result = refresh()
    assert statuses(result) == ["failed", "current"]
    assert "damaged" in result.devices[0].reason
    assert_on(pair, pair.old, pair.new)
    assert statuses(refresh()) == ["updated", "current"]
    assert_on(pair, pair.new, pair.new)


def test_a_hung_host_holds_up_nobody_and_is_caught_up_later(pair):
    with Relay(pair["gate-1"].port) as relay:
        pair.client.add("far", pair["gate-1"], port=relay.port, **IMPATIENT)
        pair.declare(hosts={"gate-1": {"ssh": "far"}})
        relay.drop()
        result = refresh()
    assert (statuses(result), result.exit_code) == (["unreachable", "updated"], 4)
    assert_on(pair, pair.old, pair.new)
    pair.declare()
    assert statuses(refresh()) == ["updated", "current"]
    assert_on(pair, pair.new, pair.new)


def test_a_canary_that_falls_silent_after_its_switch_halts_the_rollout(pair):
    canary = pair["gate-1"]

    def unplug(event):
        if (event.subject, event.text) == ("gate-1", "checking health"):
            canary.stop()

    canary.hold("health")
    try:
        result = refresh(listener=unplug)
    finally:
        canary.start()
    assert (statuses(result), result.exit_code) == (["unreachable", "skipped"], 1)
    canary.let_go("health")
    assert_on(pair, pair.new, pair.old)


@pytest.mark.parametrize("healthy", [True, False])
def test_two_refreshes_do_not_interleave_and_share_the_verdict(pair, healthy):
    canary = pair["gate-1"]
    if not healthy:
        canary.fall_sick_with(pair.new)
    canary.hold("health")
    rivals = []

    def let_a_rival_in_first(event):
        # This refresh has looked at the devices by now, and has not touched them.
        if (event.subject, event.kind) == ("fleet", "done"):
            rivals.append(pair.start("refresh", "--json", "--limit", "gate-1"))
            eventually(lambda: "health" in canary.journal)
        elif event.text == "waiting for another operator's step":
            canary.let_go("health")

    result = refresh(listener=let_a_rival_in_first)
    [theirs] = json.loads(rivals[0].communicate()[0])["devices"]
    if healthy:
        assert (theirs["status"], statuses(result)) == ("updated", ["current", "updated"])
        assert canary.journal == ["restart", "health"]
        assert_on(pair, pair.new, pair.new)
    else:
        assert (theirs["status"], statuses(result)) == ("failed", ["failed", "skipped"])
        assert_on(pair, pair.old, pair.old)


def test_an_engine_is_not_built_twice_if_its_builder_then_drops_out(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_HOME", str(tmp_path / "empty"))
    fetch = BuildSource.fetch

    def build_and_drop_out(source):
        found = fetch(source)
        if source.host == "gate-1":
            raise Unreachable("gate-1 stopped answering.")
        return found

    monkeypatch.setattr(BuildSource, "fetch", build_and_drop_out)
    assert statuses(refresh()) == ["updated", "updated"]
    assert pair.builds() == {"gate-1": 1, "gate-2": 0}
