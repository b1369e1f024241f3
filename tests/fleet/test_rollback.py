"""Going back, holds, and what a device keeps."""

import getpass
import json
import shutil

from orchestrator.fleet import refresh, rollback, status
from tests.rigs.fleet import FORMAT_1, states, statuses


def test_a_halted_rollout_is_undone_once_with_no_model_and_no_store(pair, tmp_path, monkeypatch):
    gate, untouched = pair
    refresh("gate-1")
    shutil.rmtree(gate.workdir)
    (pair.project / "people.weights").unlink()
    monkeypatch.setenv("ORCHESTRATE_HOME", str(tmp_path / "empty"))
    assert statuses(rollback(dry_run=True)) == ["planned", "skipped"]
    assert statuses(rollback()) == ["rolled_back", "skipped"]
    gate.assert_whole_and_healthy()
    assert (gate.weights(), untouched.journal) == (pair.old, [])
    assert gate.journal == ["restart", "health"] * 2
    [the_tool_itself] = (gate.workdir / "blobs").iterdir()
    assert the_tool_itself.read_bytes().startswith(b"PK")

    assert statuses(rollback()) == ["skipped", "skipped"]
    assert statuses(rollback(further=True)) == ["blocked", "blocked"]
    events = [(entry["event"], entry["release"], entry["detail"]) for entry in gate.history]
    assert events[1:] == [
        ("installed", "000002", "people: weights changed"),
        ("rolled back", "000001", "from release 000002 to 000001"),
    ]
    assert gate.history[-1]["by"].startswith(f"{getpass.getuser()}@")


def test_a_held_engine_does_not_return_with_another_models_change(pair):
    gate = pair["gate-1"]
    refresh("gate-1")
    rollback("gate-1")
    pair.train("ppe", seed=2)
    pair.declare(["people", "ppe"], keep=2)
    [held] = refresh("gate-1").devices
    assert (held.status, gate.weights()) == ("blocked", pair.old)
    assert "The release is held: it was withdrawn" in held.reason

    pair.train("people", seed=0)
    [updated] = refresh("gate-1").devices
    sent = sum(path.stat().st_size for path in (gate.deployment / "current").glob("ppe.*"))
    assert (updated.status, updated.bytes) == ("updated", sent)
    gate.assert_whole_and_healthy()
    # Of the three, the one to go is the held one, not the one that a rollback needs.
    assert gate.releases == ["000001", "000003"]


def test_a_release_that_is_unloadable_damaged_or_unhealthy_is_refused(pair):
    gate = pair["gate-1"]
    refresh("gate-1")

    def refusal():
        [result] = rollback("gate-1").devices
        gate.assert_whole_and_healthy()
        assert gate.weights() == pair.new
        return f"{result.status}: {result.reason}"

    gate.flash("4.6.1")
    try:
        assert refusal().startswith("blocked: people.trt does not load")
    finally:
        gate.flash("5.1.2")
    gate.fall_sick_with(pair.old)
    assert refusal() == "failed: the health command gave status 1; back on release 000002"
    (gate.deployment / "releases" / "000001" / "people.trt").write_bytes(b"")
    assert refusal() == "blocked: release 000001 is damaged: people.trt"


def test_a_first_release_that_is_unhealthy_leaves_none(pair):
    gate = pair["gate-1"]
    shutil.rmtree(gate.deployment)
    gate.fall_sick_with(pair.new)
    [result] = refresh("gate-1").devices
    assert (result.status, gate.release, gate.releases) == ("failed", None, [])
    assert result.reason.endswith("none is live")


def test_a_deployment_of_format_1_is_read_and_built_upon(pair):
    """The folder is frozen: never write it anew. It has seeds 0, 1, and 2 rolled back."""
    gate = pair["gate-1"]
    shutil.rmtree(gate.deployment)
    shutil.copytree(FORMAT_1, gate.deployment, symlinks=True)
    [device] = status("gate-1").devices
    assert (device.release, device.models[0].state) == ("000002", "current")
    assert [entry.event for entry in device.history] == ["installed"] * 3 + ["rolled back"]
    [plan] = rollback("gate-1", dry_run=True, further=True).devices
    assert plan.reason == "from release 000002 to 000001"

    pair.train(seed=2)
    assert states(status("gate-1")) == ["blocked"]
    gate.flash("4.6.1")
    try:
        assert "The release is held" in status("gate-1").devices[0].models[0].reason
    finally:
        gate.flash("5.1.2")
    pair.train(seed=3)
    assert statuses(refresh("gate-1")) == ["updated"]
    gate.assert_whole_and_healthy()
    record = json.loads((gate.deployment / "current" / "release.json").read_text())
    assert (gate.release, record["previous"]) == ("000004", "000002")
