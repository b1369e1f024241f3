"""A rollback withdraws one release from the whole fleet, whichever devices were listening."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

import pytest

from orchestrator.errors import InputError
from orchestrator.fleet import ledger, refresh, releases, report, rollback, status
from tests.rigs.fleet import APPLICATION, FORMAT_1, PATH, XAVIER, Fleet, states, statuses
from tests.support.cli import orchestrate
from tests.support.jobs import eventually
from tests.support.onnx_models import stamp, write_classifier


@pytest.fixture(scope="module")
def deployed_trio(tmp_path_factory):
    with (
        Fleet(tmp_path_factory.mktemp("trio"), dict.fromkeys(["g1", "g2", "g3"], XAVIER)) as fleet,
        pytest.MonkeyPatch.context() as patch,
    ):
        fleet.activate(patch)
        fleet.declare()
        for seed, label in enumerate(["first", "second"]):
            setattr(fleet, label, fleet.train(seed=seed))
            assert refresh(label=label).exit_code == 0
        fleet.save()
        patch.undo()
        yield fleet


@pytest.fixture
def trio(deployed_trio, monkeypatch):
    """Three boards that went from the weights `.first` to `.second`. The project has `.third`."""
    deployed_trio.third = deployed_trio.retrained(monkeypatch, seed=2)
    return deployed_trio


@contextmanager
def off(board):
    board.stop()
    try:
        yield
    finally:
        board.start()


def weights(fleet):
    return [board.weights() for board in fleet]


def refresh_until_restart_takes_down(board, *arguments, **options):
    """Leaves the board off."""

    def go_down(event):
        if (event.subject, event.text) == (board.folder.name, "restarting"):
            eventually(lambda: board.journal)
            board.stop()
            board.kill_jobs()

    board.hold("restart")
    try:
        return refresh(*arguments, listener=go_down, **options)
    finally:
        board.let_go("restart")


@pytest.mark.parametrize("limit", [(), "g1"])
def test_a_canary_that_goes_dark_takes_nobody_else_back(trio, limit):
    canary, *others = trio
    try:
        result = refresh_until_restart_takes_down(canary, limit)
        assert result.halted == "the canary g1 failed"
        again = refresh()
        assert statuses(again) == ["unreachable", "blocked", "blocked"]
        assert "it left g1 silent" in again.devices[1].reason
        (trio.project / "people.names").write_text("adult\nchild\n")
        trio.declare(names="people.names")
        assert states(status()) == ["unreachable", "blocked", "blocked"]
        assert statuses(rollback()) == ["unreachable", "skipped", "skipped"]
    finally:
        canary.start()
    assert [board.journal for board in others] == [[], []]
    assert [each.state for each in releases().releases] == ["withdrawn", "live", "kept"]

    # The release that took it down is not started again.
    trio.declare(restart=f"readlink current >> ~/started; {APPLICATION['restart']}")
    assert statuses(rollback()) == ["rolled_back", "skipped", "skipped"]
    assert statuses(refresh()) == ["blocked"] * 3
    assert (canary.home / "started").read_text() == "releases/000002\n"
    canary.assert_whole_and_healthy()
    trio.train(seed=1)
    assert states(status()) == ["current"] * 3


def test_a_release_that_the_canary_refused_takes_nobody_back(trio):
    orchestrate("build", "--model", "people", "--target", "g2")
    trio["g1"].double.set(load_error="out of order")
    assert statuses(refresh()) == ["failed", "skipped", "skipped"]
    result = rollback()
    assert (statuses(result), result.exit_code) == (["skipped"] * 3, 0)
    assert "--further" in result.devices[0].remedy
    assert weights(trio) == [trio.second] * 3
    trio["g1"].double.set(load_error=None)
    assert statuses(rollback(further=True)) == ["rolled_back"] * 3
    assert weights(trio) == [trio.first] * 3


def test_only_the_path_that_changed_goes_back(trio):
    board, other = trio["g1"], {"to": "g1", "models": ["ppe"], "path": "~/other"}

    def declare():
        trio.declare(["people", "ppe"], more_deploys=[other])
        trio.config.write_text(trio.config.read_text().replace('["people", "ppe"]', '["people"]'))

    trio.train(seed=1)
    for seed in (3, 4):
        trio.train("ppe", seed)
        declare()
        refresh("g1")
    trio.train(seed=2)
    refresh("g1")
    assert statuses(rollback()) == ["rolled_back", "skipped", "skipped", "skipped"]
    link = board.home / "other" / "current"
    assert (board.weights(), link.readlink().name) == (trio.second, "000002")

    # The shell has expanded the ~ to the operator's own home.
    done = orchestrate("fleet", "rollback", "--path", trio.client.home / "other", "--json")
    assert (done.json["counts"], link.readlink().name) == ({"rolled_back": 1}, "000001")
    with pytest.raises(InputError, match="table has the path ~/others"):
        rollback(path="~/others")


def test_devices_that_were_off_learn_of_a_withdrawal_from_any_other(trio):
    g1, g2, g3 = trio
    # Other options make other engines, of the same release.
    trio.declare(more_deploys=[{"to": "g3", "models": ["people"], "path": PATH, "batch": 2}])
    with off(g3):
        assert statuses(refresh()) == ["updated", "updated", "unreachable"]
        with off(g2):
            assert statuses(rollback()) == ["rolled_back", "unreachable", "unreachable"]

    found = status()
    assert states(found) == ["blocked", "stale", "blocked"]
    assert "was withdrawn" in found.devices[1].models[0].reason
    assert statuses(refresh("g3", allow_tensor_changes=True)) == ["blocked"]
    with off(g1):  # By now the others have its record.
        result = refresh(allow_tensor_changes=True)
    assert "It missed a rollback, and was taken back." in result.devices[1].reason
    assert (weights(trio), g3.journal) == ([trio.second] * 3, [])
    g2.assert_whole_and_healthy()

    with off(g1):
        refresh(retry_held=True, allow_tensor_changes=True)
    assert statuses(refresh()) == ["updated", "current", "current"]


def test_a_rollback_of_some_devices_leaves_the_others(trio):
    assert statuses(rollback("g1")) == ["rolled_back"]
    trio.train(seed=1)
    assert statuses(refresh()) == ["blocked", "current", "current"]


def test_a_release_that_only_a_new_device_runs_is_withdrawn_from_the_others(trio):
    shutil.rmtree(trio["g1"].deployment)
    refresh("g1")
    assert statuses(rollback()) == ["blocked", "skipped", "skipped"]
    assert states(status()) == ["blocked"] * 3


def test_a_device_that_skipped_a_release_still_leaves_what_came_after_it(trio):
    refresh("g1", label="third")
    refresh("g1", label="also third")
    trio.train(seed=3)
    refresh("g1,g2")
    assert statuses(rollback(to="third")) == ["rolled_back", "rolled_back", "skipped"]
    assert weights(trio) == [trio.third, trio.second, trio.second]


def test_a_repair_is_not_rolled_back_with_another_groups_change(trio):
    trio.train(seed=1)
    trio.declare(
        more_deploys=[{"to": "g1", "models": ["people"], "path": PATH, "precision": "fp32"}]
    )
    (trio["g2"].deployment / "current/people.trt.json").unlink()
    assert statuses(refresh()) == ["updated", "updated", "current"]
    assert statuses(rollback()) == ["rolled_back", "skipped", "skipped"]
    assert weights(trio) == [trio.second] * 3


def test_a_rollback_that_a_shutdown_interrupts_is_finished_by_the_next_refresh(trio):
    board = trio["g1"]
    board.hold("health")
    with trio.start("rollback", "--limit", "g1") as client:
        eventually(lambda: "health" in board.journal)
        client.kill()
    steps = subprocess.check_output(["pgrep", "-x", "release-step"]).split()
    [step] = set(map(int, steps)) & set(board.processes())
    os.kill(step, signal.SIGTERM)
    board.await_rest()
    board.let_go("health")
    trio.train(seed=0)
    assert statuses(refresh("g1")) == ["current"]
    board.assert_whole_and_healthy()


def test_a_rollback_stops_a_rollout_that_is_under_way(trio):
    def roll_back_after_the_canary(event):
        if (event.subject, event.text) == ("g1", "updated"):
            orchestrate("fleet", "rollback")

    result = refresh(listener=roll_back_after_the_canary, wave=1)
    assert statuses(result) == ["updated", "blocked", "skipped"]
    assert result.halted == "another operator has rolled back"
    assert weights(trio) == [trio.second] * 3


def test_exporting_the_same_weights_again_does_not_end_a_hold(trio):
    def export(side, date):
        stamp(write_classifier(trio.project / "people.onnx", f"1,3,{side},{side}"), date)
        trio.declare()
        trio.config.write_text(trio.config.read_text().replace("people.cfg", "people.onnx"))
        return statuses(refresh("g1", allow_tensor_changes=True))

    assert export(8, "2026-01-01") == ["updated"]
    rollback("g1")
    assert export(8, "2026-01-02") == ["blocked"]
    trio["g1"].fall_sick_with("people.onnx")
    assert export(9, "2026-01-03") == ["failed"]
    assert export(9, "2026-01-04") == ["blocked"]


@pytest.mark.parametrize("trouble", ['cat /dev/zero > "$1/filler"', 'mount -o remount,ro "$1"'])
def test_a_rollback_needs_no_room_in_the_home_folder(trio, trouble, tmp_path):
    board, elsewhere = trio["g1"], tmp_path / "engines"
    shutil.copytree(board.deployment, elsewhere, symlinks=True)
    trio.declare(path=str(elsewhere), restart="true", health="true")
    board.inside("mount", "-t", "tmpfs", "-o", "size=1m", "none", board.home)
    try:
        board.inside("sh", "-c", f"{trouble}; true", "sh", board.home)
        assert statuses(rollback("g1")) == ["rolled_back"]
    finally:
        board.inside("umount", "--lazy", board.home)
    assert (elsewhere / "current").readlink().name == "000001"


def test_releases_have_a_label_an_author_and_a_commit_and_can_be_returned_to(trio):
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.invalid"]
    try:
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Retrain"]):
            subprocess.run([*git, *command], check=True)
        commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
        done = orchestrate("fleet", "refresh", "--label", "<third>", "--canary", "g3", "--json")
    finally:
        shutil.rmtree(trio.project / ".git")
    assert [device["wave"] for device in done.json["devices"]] == [1, 1, 0]
    assert len({device["release_id"] for device in done.json["devices"]}) == 1

    third, second, first = orchestrate("fleet", "releases", "--json").json["releases"]
    assert (third["label"], third["commit"], second["commit"]) == ("<third>", commit, None)
    assert (third["devices"], second["devices"]) == (["g1", "g2", "g3"], [])
    record = json.loads((trio["g1"].deployment / "current/release.json").read_text())
    assert (record["release"], record["author"]) == (third["id"], third["author"])
    page = report(status(), "fleet.html").read_text()
    assert all(text in page for text in ("&lt;third&gt;", commit[:8], first["id"][:8]))

    with off(trio["g3"]):
        result = rollback(to="first")
    assert [each.label for each in result.releases] == ["<third>", "second"]
    assert statuses(rollback()) == ["skipped", "skipped", "rolled_back"]
    assert weights(trio) == [trio.first] * 3
    assert statuses(rollback(to=third["id"][:6])) == ["rolled_back"] * 3
    assert states(status()) == ["current"] * 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rollback(to="secnd"), "Did you mean 'second'?"),
        (lambda: rollback(to="first", further=True), "Give one of them."),
        (lambda: refresh("g1", canary="g2"), "The canary g2 is outside --limit."),
        (lambda: refresh(canary="g4"), "has no host or group 'g4'"),
        (lambda: refresh(label="\x1b[2J"), "printable"),
    ],
)
def test_a_bad_flag_changes_nothing(trio, call, message):
    with pytest.raises(InputError) as caught:
        call()
    assert message in str(caught.value)
    assert [board.journal for board in trio] == [[], [], []]


def test_deployments_of_format_1_roll_back_as_one_fleet(trio):
    """The frozen folder is on release 2, back from 3. Here g2 and g3 missed that rollback."""
    for board in trio:
        shutil.rmtree(board.deployment)
        shutil.copytree(FORMAT_1, board.deployment, symlinks=True)
    for board in (trio["g2"], trio["g3"]):
        (board.deployment / "current").unlink()
        (board.deployment / "current").symlink_to("releases/000003")
        (board.deployment / "state.json").write_text(json.dumps({**board.state, "holds": []}))
        history = "".join(f"{json.dumps(entry)}\n" for entry in board.history[:-1])
        (board.deployment / "history.jsonl").write_text(history)
    with off(trio["g3"]):
        assert statuses(rollback()) == ["skipped", "rolled_back", "unreachable"]
    assert statuses(refresh()) == ["blocked"] * 3
    assert trio.releases() == ["000002"] * 3
    assert statuses(rollback()) == ["skipped"] * 3
    assert statuses(rollback(further=True)) == ["rolled_back"] * 3
    assert weights(trio) == [trio.first] * 3


def as_the_first_version_wrote_it(board):
    (board.deployment / "ledger.json").unlink()
    state = {key: board.state[key] for key in json.loads((FORMAT_1 / "state.json").read_text())}
    state["holds"] = [
        {key: hold[key] for key in ("id", "keys", "reason", "by", "at")} for hold in state["holds"]
    ]
    (board.deployment / "state.json").write_text(json.dumps(state))
    frozen = json.loads((FORMAT_1 / "current/release.json").read_text())
    for path in board.deployment.glob("releases/*/release.json"):
        record = json.loads(path.read_text())
        for file, engine in record["engines"].items():
            record["engines"][file] = {key: engine[key] for key in frozen["engines"]["people.trt"]}
        path.write_text(json.dumps({key: record[key] for key in frozen}))


@pytest.mark.parametrize("rolled_back_by", ["this version", "the first version"])
def test_a_new_date_stamp_does_not_end_the_hold_on_an_old_release(trio, rolled_back_by):
    model = write_classifier(trio.project / "people.onnx", "1,3,8,8")
    stamp(model, "2026-01-01")
    trio.declare(to="g1")
    trio.config.write_text(trio.config.read_text().replace("people.cfg", "people.onnx"))
    assert statuses(refresh(allow_tensor_changes=True)) == ["updated"]
    steps = [lambda: as_the_first_version_wrote_it(trio["g1"]), rollback]
    for step in steps if rolled_back_by == "this version" else reversed(steps):
        step()
    assert trio["g1"].weights() == trio.second
    stamp(model, "2026-01-02")
    assert "The release is held" in refresh(allow_tensor_changes=True).devices[0].reason


def test_the_ledger_keeps_only_its_latest_entries(trio, monkeypatch):
    monkeypatch.setattr(ledger, "MAX_ROLLOUTS", 1)
    monkeypatch.setattr(ledger, "MAX_REPEATS", 1)
    trio.train(seed=1)
    for label in ("monday", "tuesday"):
        refresh(label=label)
    entries = json.loads((trio["g3"].deployment / "ledger.json").read_text())["entries"]
    assert [entry["label"] for entry in entries] == ["second", "tuesday"]
    assert statuses(rollback("g3", to="first")) == ["rolled_back"]
