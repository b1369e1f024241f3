"""A board whose application leaves too little memory for a build or a load test."""

import json
import shlex

import pytest

from orchestrator.fleet import refresh, status
from tests.rigs.fleet import APPLICATION, states, statuses
from tests.support.jobs import eventually


@pytest.fixture
def gate(pair):
    """Its memory comes back with `stop`, and goes again with `restart`."""
    gate = pair["gate-1"]
    meminfo = gate.system.folder / "meminfo"
    stopped = shlex.quote(meminfo.read_text())
    gate.system.set_memory(free_mib=200)
    running = shlex.quote(meminfo.read_text())
    gate.commands = {
        "stop": f"echo stop >> ~/journal; printf %s {stopped} > '{meminfo}'",
        "restart": f"printf %s {running} > '{meminfo}'; {APPLICATION['restart']}",
    }
    pair.declare(**gate.commands)
    return gate


@pytest.fixture
def empty_store(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_HOME", str(tmp_path / "empty"))


def test_without_a_stop_command_it_neither_builds_nor_loads(pair, gate, empty_store):
    pair.declare()
    [result] = refresh("gate-1").devices
    assert result.reason.endswith("The build needs 768 MiB of free memory, and gate-1 has 200 MiB.")

    result = refresh()
    assert statuses(result) == ["blocked", "updated"]
    assert "the load test needs 768 MiB of free memory" in result.devices[0].reason
    assert (pair.builds(), gate.double.journal("load")) == ({"gate-1": 0, "gate-2": 1}, [])


def test_the_application_is_stopped_for_the_build_and_for_the_load_test(gate, empty_store):
    assert statuses(refresh("gate-1")) == ["updated"]
    assert gate.journal == ["stop", "restart", "health"] * 2
    gate.assert_whole_and_healthy()


@pytest.mark.parametrize("fault", ["build_error", "load_error"])
def test_it_is_started_again_after_a_failure(pair, gate, request, fault):
    if fault == "build_error":
        request.getfixturevalue("empty_store")
    else:
        refresh("gate-2")
    gate.double.set(**{fault: "out of order"})
    assert statuses(refresh("gate-1")) == ["failed"]
    gate.await_rest()
    assert gate.journal == ["stop", "restart"]


def test_it_is_started_again_when_the_build_of_a_dead_client_ends(pair, gate, empty_store):
    gate.double.set(hold=gate.home / "hold-build")
    gate.hold("build")
    with pair.start("refresh", "--limit", "gate-1") as client:
        eventually(gate.double.builds)
        client.kill()
    assert states(status("gate-1")) == ["stale"]
    assert gate.journal == ["stop"]
    gate.let_go("build")
    gate.await_rest()
    assert gate.journal == ["stop", "restart"]
    gate.assert_whole_and_healthy()


def test_a_rerun_attaches_to_that_build_and_does_not_wait_to_stop_it_again(pair, gate, empty_store):
    gate.double.set(hold=gate.home / "hold-build")
    gate.hold("build")
    with pair.start("refresh", "--limit", "gate-1") as client:
        eventually(gate.double.builds)
        client.kill()
    gate.system.set_memory(free_mib=100)  # The build has it now.

    def let_go_once_attached(event):
        if event.text.startswith("Attached to job build-"):
            attached_after.extend(gate.journal)
            gate.let_go("build")

    attached_after = []
    assert statuses(refresh("gate-1", listener=let_go_once_attached)) == ["updated"]
    assert (attached_after, len(gate.double.builds())) == (["stop"], 1)


def test_an_application_that_a_killed_step_left_stopped_is_started(pair, gate):
    pair.train(seed=0)
    (gate.deployment / "state.json").write_text(json.dumps({**gate.state, "stopped": True}))
    assert "stopped, and not started again" in status("gate-1").devices[0].models[0].reason
    assert (statuses(refresh("gate-1")), gate.journal) == (["current"], ["restart"])


def test_a_failed_stop_command_blocks_the_build(pair, gate, empty_store):
    pair.declare(stop="echo no such unit; exit 5")
    [result] = refresh("gate-1").devices
    assert result.reason.endswith("not stopped: the stop command gave status 5: no such unit")
    assert (result.status, gate.journal, gate.double.builds()) == ("blocked", ["restart"], [])


def test_another_projects_application_is_not_stopped_for_a_build(pair, gate, empty_store):
    owner = {**gate.state["owner"], "project": "theirs"}
    (gate.deployment / "state.json").write_text(json.dumps({**gate.state, "owner": owner}))
    pair.declare(hosts={"gate-1": {"builder": True}}, fleet={"project": "ours"}, **gate.commands)
    assert (statuses(refresh()), gate.journal) == (["blocked", "blocked"], [])
