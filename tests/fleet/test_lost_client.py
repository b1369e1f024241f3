"""The client is killed at each step of a rollout, and so is the device's own job."""

import signal

import pytest

from orchestrator.fleet import refresh, status
from tests.rigs.fleet import states, statuses
from tests.support.cli import orchestrate
from tests.support.jobs import eventually


def kill_at(client, line):
    with client:
        seen = any(said.rstrip().endswith(line) for said in client.stderr)
        client.kill()
    assert seen, f"the client never said {line!r}"


def assert_converges(pair):
    for board in pair:
        board.await_rest()
        board.assert_whole_and_healthy()
        assert board.weights() in (pair.old, pair.new)
    assert refresh().exit_code == 0
    for board in pair:
        board.assert_whole_and_healthy()
        assert board.weights() == pair.new


def test_killed_during_the_build_which_the_rerun_collects(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_HOME", str(tmp_path / "empty"))
    pair["gate-1"].double.set(hold=pair["gate-1"].home / "hold-build")
    pair["gate-1"].hold("build")
    kill_at(pair.start("refresh"), "people on gate-1: building")
    pair["gate-1"].let_go("build")
    assert_converges(pair)
    assert pair.builds() == {"gate-1": 1, "gate-2": 0}


def test_killed_in_the_middle_of_a_transfer(pair):
    partial = pair["gate-2"].workdir / "partial"
    with pair.start("refresh", "--bandwidth", "100kB/s") as client:
        eventually(lambda: partial.is_dir() and any(partial.iterdir()))
        client.kill()
    assert pair.releases() == ["000002", "000001"]
    assert_converges(pair)


@pytest.mark.parametrize("line", ["gate-1: copying", "gate-1: loading", "gate-1: updated"])
def test_killed_at(pair, line):
    kill_at(pair.start("refresh"), line)
    assert_converges(pair)


@pytest.mark.parametrize("command", ["restart", "health"])
def test_killed_after_the_switch_while_a_command_runs(pair, command):
    pair["gate-2"].hold(command)
    with pair.start("refresh") as client:
        eventually(lambda: command in pair["gate-2"].journal)
        client.kill()
    pair["gate-2"].let_go(command)
    assert_converges(pair)
    assert [board.journal for board in pair] == [["restart", "health"]] * 2


def test_a_bad_release_does_not_stay_live_when_its_client_has_gone(pair):
    canary = pair["gate-1"]
    canary.fall_sick_with(pair.new)
    canary.hold("health")
    with pair.start("refresh") as client:
        eventually(lambda: "health" in canary.journal)
        client.kill()
    assert canary.release == "000002"
    canary.let_go("health")
    canary.await_rest()
    canary.assert_whole_and_healthy()
    assert pair.releases() == ["000001", "000001"]


def test_ctrl_c_leaves_the_step_running_and_cancelling_that_switches_back(pair):
    canary = pair["gate-1"]
    canary.hold("health")
    with pair.start("refresh") as client:
        eventually(lambda: "health" in canary.journal)
        client.send_signal(signal.SIGINT)
        assert "Devices finish the steps that they have begun." in client.communicate()[1]
    assert (client.returncode, canary.release) == (130, "000002")
    orchestrate("jobs", "cancel", "install", "--target", "gate-1")
    canary.await_rest()
    canary.assert_whole_and_healthy()
    assert (canary.release, canary.history[-1]["event"]) == ("000001", "abandoned")


def test_a_switch_that_a_power_cut_interrupts_goes_back_until_it_is_retried(pair):
    canary = pair["gate-1"]
    canary.hold("health")
    with pair.start("refresh") as client:
        eventually(lambda: "health" in canary.journal)
        client.kill()
    canary.kill_jobs()
    canary.let_go("health")

    [cut] = status("gate-1").devices[0].models
    assert (cut.state, canary.release) == ("stale", "000002")
    assert "cut short before its verdict" in cut.reason

    # The dead job's lock is in nobody's way.
    result = refresh()
    assert statuses(result) == ["blocked", "blocked"]
    assert "on gate-1 it was cut short as it started" in result.devices[1].reason
    for board in pair:
        board.assert_whole_and_healthy()
        assert board.weights() == pair.old
    assert statuses(refresh(retry_held=True)) == ["updated", "updated"]
    assert states(status()) == ["current", "current"]
