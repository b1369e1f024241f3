"""Nothing of the user's, or of another project's, is lost from a deployment's folder."""

import os
import pty
import shutil
import subprocess

import pytest

from orchestrator.fleet import refresh, rollback, status
from tests.rigs.fleet import FORMAT_1, PATH, states, statuses
from tests.support.cli import COMMAND, orchestrate


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def live_engines(board):
    return sorted(path.name for path in (board.deployment / "current").glob("*.trt"))


@pytest.mark.parametrize(
    ("script", "named"),
    [
        (
            "for n in 1 2 3 4 5; do mkdir -p releases/24010$n; date > releases/24010$n/a; done",
            "240105",
        ),
        ('echo \'{"format": "mine"}\' > state.json', "state.json"),
        ("echo mine > history.jsonl; echo [] > ledger.json", "ledger.json, history.jsonl"),
        ("ln -s /mnt/unplugged current", "not a link to one of its releases"),
    ],
)
def test_the_users_own_files_block_the_folder_and_stay(pair, script, named):
    board = pair["gate-1"]
    shutil.rmtree(board.deployment)
    board.deployment.mkdir()
    subprocess.run(["sh", "-ec", script], cwd=board.deployment, check=True)
    before = contents(board.deployment), sorted(board.deployment.iterdir())
    result = refresh()
    assert statuses(result) == ["blocked", "updated"]
    assert named in result.devices[0].reason
    rollback()
    assert (contents(board.deployment), sorted(board.deployment.iterdir())) == before


def test_pruning_leaves_what_was_added_to_a_release_or_altered(pair):
    board, events = pair["gate-1"], []
    first = board.deployment / "releases" / "000001"
    (first / "notes.txt").write_text("mine")
    (first / "people.trt").write_text("my own engine")
    pair.declare(keep=2)
    for seed in (1, 2, 3):
        pair.train(seed=seed)
        assert statuses(refresh("gate-1", listener=events.append)) == ["updated"]
    assert sorted(contents(first).values()) == [b"mine", b"my own engine"]
    assert board.releases == ["000001", "000003", "000004"]
    assert sum("000001 stays" in e.text for e in events if e.kind == "warning") == 1


def test_a_live_file_keeps_its_name_when_its_size_is_spelt_out(pair):
    pair.train(seed=0)
    pair.declare(size=64)
    assert states(status()) == ["current", "current"]
    shutil.rmtree(pair["gate-2"].deployment)
    pair.train(seed=1)
    assert statuses(refresh()) == ["updated", "updated"]
    assert [live_engines(board) for board in pair] == [["people.trt"]] * 2


def answering(answer, *arguments):
    """Run a fleet command at a terminal."""
    typed, terminal = pty.openpty()
    try:
        os.write(typed, f"{answer}\n".encode())
        command = ["setsid", "--ctty", "--wait", *COMMAND, "fleet", *arguments]
        return subprocess.run(command, stdin=terminal, capture_output=True, text=True)
    finally:
        os.close(typed)
        os.close(terminal)


def test_a_removal_is_named_and_asked_about_at_a_terminal_but_not_in_a_script(pair):
    pair.train("persons", seed=0)
    pair.declare(["persons"])
    assert "a refresh removes people.trt" in orchestrate("fleet", "refresh", "--dry-run").stdout
    refused = answering("n", "refresh")
    assert (refused.returncode, "--allow-removals" in refused.stdout) == (3, True)
    assert [live_engines(board) for board in pair] == [["people.trt"]] * 2

    assert answering("y", "refresh", "--limit", "gate-1").returncode == 0
    orchestrate("fleet", "refresh")
    assert [live_engines(board) for board in pair] == [["persons.trt"]] * 2


@pytest.fixture
def elsewhere(pair, tmp_path, monkeypatch):
    """Work in another folder, as a second project or a second checkout does."""
    monkeypatch.setattr(pair, "project", tmp_path)
    monkeypatch.setattr(pair, "config", tmp_path / "orchestrate.toml")
    monkeypatch.chdir(tmp_path)


def test_a_second_project_is_blocked_until_it_takes_over(pair, elsewhere):
    shutil.rmtree(pair["gate-2"].deployment)
    shutil.copytree(FORMAT_1, pair["gate-2"].deployment, symlinks=True)
    pair.train("ppe", seed=5)
    pair.declare(["ppe"])
    before = [contents(board.deployment) for board in pair]
    result = refresh()
    assert statuses(result) == ["blocked", "blocked"]
    assert "belongs to another project" in result.devices[0].reason
    assert statuses(rollback(further=True)) == ["blocked", "blocked"]
    assert [contents(board.deployment) for board in pair] == before

    orchestrate("fleet", "refresh", "--take-over")
    assert [live_engines(board) for board in pair] == [["ppe.trt"]] * 2
    assert states(status()) == ["current", "current"]


def test_a_second_checkout_is_the_same_project_unless_it_is_named_otherwise(pair, elsewhere):
    pair.train(seed=1)
    pair.declare(fleet={"project": "gates"})
    assert statuses(refresh("gate-1")) == ["updated"]
    pair.train(seed=2)
    pair.declare(fleet={"project": "kiosks"})
    assert "belongs to another project (gates)" in refresh("gate-1").devices[0].reason


@pytest.mark.parametrize("twice", ["host", "folder"])
def test_one_folder_declared_twice_does_not_flip(pair, twice):
    board = pair["gate-1"]
    pair.train(seed=0)
    second = {"models": ["people"], "precision": "fp32"}
    if twice == "host":
        second |= {"to": "alias", "path": PATH}
        pair.declare(hosts={"alias": {"ssh": "gate-1"}}, more_deploys=[second])
    else:
        pair.declare(more_deploys=[second | {"to": "gate-1", "path": str(board.deployment)}])
    for take_over in (False, True):
        [blocked] = [d for d in refresh(take_over=take_over).devices if d.status != "current"]
        assert f"is the same folder as {PATH} on gate-1" in blocked.reason
    assert (board.release, board.journal) == ("000001", [])


def test_another_name_for_the_host_is_blocked_until_it_takes_over(pair):
    pair.declare(hosts={"renamed": {"ssh": "gate-1"}}, to="renamed")
    assert "was deployed to as gate-1" in refresh().devices[0].reason
    pair.train(seed=0)
    assert statuses(refresh()) == ["current"]
    assert statuses(refresh(take_over=True)) == ["updated"]
    assert pair["gate-1"].state["owner"]["host"] == "renamed"


def test_a_refresh_that_changes_nothing_records_the_owner_of_an_old_deployment(pair):
    board = pair["gate-1"]
    shutil.rmtree(board.deployment)
    shutil.copytree(FORMAT_1, board.deployment, symlinks=True)
    pair.declare(fleet={"project": "gates"})
    assert statuses(refresh("gate-1")) == ["current"]
    assert (board.state["owner"]["project"], board.journal) == ("gates", [])
