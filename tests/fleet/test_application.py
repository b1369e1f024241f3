"""Telling a broken application from a well one, and a bad release from a board's own trouble."""

import os
import re
import shutil
import signal
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

from orchestrator.config.deploy import DeploySettings
from orchestrator.fleet import refresh, report, rollback, status
from tests.rigs.fleet import APPLICATION, states, statuses
from tests.support.cli import orchestrate
from tests.support.jobs import eventually

NOBODY, OTHER_USER, SHARED_GROUP = 65534, 54321, 54320


def dies_after(seconds, weights):
    """An application that starts well, and with those weights ends soon after."""
    dies = f"(sleep {seconds}; : > ~/running) &"
    return f"{APPLICATION['restart']}; if grep -q {weights} ~/running; then {dies} fi"


def test_an_application_that_dies_soon_after_starting_reaches_only_the_canary(pair):
    pair.declare(restart=dies_after(2, pair.new), soak=DeploySettings().soak)
    result = refresh()
    assert (statuses(result), result.exit_code) == (["failed", "skipped"], 1)
    assert result.devices[0].reason.startswith("after ")
    assert [board.weights() for board in pair] == [pair.old, pair.old]


def test_a_canary_soaks_for_longer(pair):
    events = []
    pair.declare(soak=0.1, canary_soak=0.5)
    assert refresh(listener=events.append).exit_code == 0
    soaks = [(event.subject, event.text) for event in events if "soaking" in event.text]
    assert soaks == [("gate-1", "soaking for 0.5 s"), ("gate-2", "soaking for 0.1 s")]


def test_a_device_that_stays_unhealthy_on_the_old_release_is_shown(pair):
    board = pair["gate-1"]
    wedges = f"{APPLICATION['restart']}; if grep -q {pair.new} ~/running; then touch ~/wedged; fi"
    pair.declare(restart=wedges, health="test ! -e ~/wedged")
    assert refresh().halted == "the canary gate-1 failed"
    pair.train(seed=0)
    found = status()
    assert (states(found), found.exit_code) == (["unhealthy", "current"], 1)
    page = report(found, "fleet.html").read_text()
    assert ("1 of 2 devices are up to date" in page, 'class="unhealthy"' in page) == (True, True)
    assert statuses(refresh()) == ["failed", "current"]

    (board.home / "wedged").rename(pair["gate-2"].home / "wedged")
    now = orchestrate("fleet", "status", "--health", "--check", "--json", expect=1).json
    assert [device["healthy"] for device in now["devices"]] == [True, False]
    assert statuses(refresh()) == ["current", "current"]
    assert [device.healthy for device in status().devices] == [None, None]


def test_with_no_health_command_a_release_that_wedges_restart_is_still_held(pair):
    wedges = f"grep -q {pair.new} current/*.json && touch ~/wedged; test ! -e ~/wedged"
    pair.declare(restart=wedges)
    pair.config.write_text(re.sub("(?m)^health = .*", "", pair.config.read_text()))
    assert statuses(refresh()) == ["failed", "skipped"]
    assert states(status()) == ["unhealthy", "blocked"]


def assert_only_the_board_is_blamed(pair, result):
    assert (statuses(result), result.halted) == (["failed", "updated"], None)
    board = pair["gate-1"]
    assert (board.weights(), board.state["holds"], board.state["pending"]) == (pair.old, [], None)


def test_a_board_that_was_unhealthy_already_does_not_hold_the_release(pair):
    pair["gate-1"].fall_sick_with("identity")  # Every manifest has that word.
    assert_only_the_board_is_blamed(pair, refresh())


def test_a_board_whose_sudo_refuses_does_not_hold_the_release(pair, monkeypatch):
    refuses = "echo 'sudo: a password is required' >&2; exit 1"
    for board, script in zip(pair, (refuses, "true"), strict=True):
        board.install("sudo", script)
    pair.declare(restart=f"sudo -n true && {{ {APPLICATION['restart']}; }}")
    assert_only_the_board_is_blamed(pair, refresh())

    shutil.rmtree(pair["gate-1"].deployment)
    assert statuses(refresh()) == ["failed", "current"]
    assert pair["gate-1"].state["holds"] == []


def kill_own(pattern):
    """As pkill does it, but sparing all that runs on other boards."""
    own = '[ "$(readlink /proc/$p/ns/mnt)" = "$(readlink /proc/$$/ns/mnt)" ]'
    return f"for p in $(pgrep {pattern}); do [ $p != $$ ] && {own} && kill -9 $p; done; true"


@pytest.mark.parametrize("pattern", ["pytho[n]", "-f 'pytho[n]'"])
def test_a_restart_that_ends_every_python_does_not_end_the_step(pair, pattern):
    pair.declare(restart=f"{kill_own(pattern)}; {APPLICATION['restart']}")
    assert statuses(refresh("gate-1")) == ["updated"]
    assert statuses(rollback("gate-1")) == ["rolled_back"]
    pair["gate-1"].assert_whole_and_healthy()


def test_a_step_that_is_killed_on_a_board_that_stays_up_goes_back_and_holds_nothing(pair):
    (pair["gate-1"].home / "kill").touch()
    pair.declare(restart=f"{APPLICATION['restart']}; rm ~/kill && kill -9 $PPID; true")
    assert_only_the_board_is_blamed(pair, refresh())
    pair["gate-1"].assert_whole_and_healthy()


def test_a_daemon_that_restart_starts_writes_to_no_file_and_lives_on(pair):
    board = pair["gate-1"]
    chatter = "cd /; while echo chatter && echo chatter >&2; do echo >> ~/beats; sleep 0.05; done"
    pair.declare(restart=f"{APPLICATION['restart']}; ({chatter}) & echo $! > ~/daemon")
    assert statuses(refresh("gate-1")) == ["updated"]
    daemon = int((board.home / "daemon").read_text())
    try:
        board.await_rest()
        beats = (board.home / "beats").stat().st_size
        eventually(lambda: (board.home / "beats").stat().st_size > beats + 3)
        assert all(stat.S_ISFIFO(os.stat(f"/proc/{daemon}/fd/{n}").st_mode) for n in (1, 2))
    finally:
        os.kill(daemon, signal.SIGKILL)


@pytest.fixture
def public_folder():
    """One that other users can enter, unlike pytest's."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def as_user(user, *argv):
    identity = [f"--reuid={user}", f"--regid={user}", f"--groups={SHARED_GROUP}"]
    return ["setpriv", *identity, *map(str, argv)]


def log_in_with(pair, board, prefix):
    """Have every script on the board run after a line of shell, under a command."""
    board.install("wrapped-python", f'umask 077\n{prefix} python3 "$@"')
    return {"gate-1": {"python": "wrapped-python"}}


def test_with_umask_077_an_application_of_another_user_reads_its_engine(pair, public_folder):
    path = public_folder / "new" / "engines"
    pair.declare(hosts=log_in_with(pair, pair["gate-1"], "exec"), path=str(path), export="triton")
    assert statuses(refresh("gate-1")) == ["updated"]
    files = [path / "current" / name for name in ("people.trt", "triton/people/config.pbtxt")]
    assert subprocess.run(as_user(NOBODY, "cat", *files), capture_output=True).returncode == 0


def test_two_users_share_a_folder_that_their_group_may_write_to(pair, public_folder):
    board, path = pair["gate-1"], public_folder / "engines"
    path.mkdir()
    os.chown(path, 0, SHARED_GROUP)
    path.chmod(0o775)
    for seed, user in enumerate([NOBODY, OTHER_USER, NOBODY, OTHER_USER]):
        home = public_folder / str(user)
        home.mkdir(exist_ok=True)
        os.chown(home, user, user)
        # It may read the test's Python and the board's files, and gains no right to write.
        may_read = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        become = " ".join(as_user(user, *may_read))
        prefix = f'[ "$(id -u)" = 0 ] && become="{become}"\n'
        prefix += f"HOME={home} ORCHESTRATE_LOCKS={home}/locks exec $become"
        pair.train(seed=seed)
        orchestrate("build", "--model", "people", "--target", "gate-2")
        board.double.set(journal=str(home / "journal"))
        pair.declare(hosts=log_in_with(pair, board, prefix), path=str(path), keep=2)
        [result] = refresh("gate-1").devices
        assert result.status == "updated", result.reason
    assert sorted(os.listdir(path / "releases")) == ["000003", "000004"]
    assert statuses(rollback("gate-1")) == ["rolled_back"]
