"""A rollout and its exit code do not depend on anyone reading its output, or the device's."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from tests.rigs.sshd import _descendants
from tests.support.jobs import eventually
from tests.support.requirements import slow


def unread(pair, *arguments):
    with pair.start(*arguments) as client:
        client.stdout.close()
        client.stderr.close()
    return client.returncode


def test_a_check_fails_though_nobody_reads_it(pair):
    assert unread(pair, "status", "--check") == 1


@slow
@pytest.mark.parametrize(("sick", "code", "release"), [(False, 0, "000002"), (True, 1, "000001")])
def test_a_rollout_runs_to_its_end_though_nobody_reads_it(pair, sick, code, release):
    if sick:
        pair["gate-1"].fall_sick_with(pair.new)
    assert unread(pair, "refresh") == code
    assert pair.releases() == [release] * 2
    assert "health" in pair["gate-1"].journal


@slow
def test_a_rollout_goes_on_when_a_restart_kills_its_follower(pair):
    canary = pair["gate-1"]
    canary.hold("restart")

    def followers():
        for pid in _descendants(canary._process.pid):
            with suppress(OSError):
                if b"launch(**script)" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    yield pid

    with pair.start("refresh") as client:
        eventually(lambda: "restart" in canary.journal)
        os.kill(eventually(lambda: next(followers(), None)), signal.SIGKILL)
        canary.let_go("restart")
        said = client.communicate()
    assert (client.returncode, pair.releases()) == (0, ["000002"] * 2), said
