"""Trouble around a build neither loses it nor repeats it, and no old result stands for a new."""

import shutil
import sys
from pathlib import Path

import pytest

import orchestrator
from orchestrator.building.context import current_command
from orchestrator.errors import BuildFailed, Unreachable
from orchestrator.store.engines import Store
from tests.support.changes import at_stage
from tests.support.darknet import write_model
from tests.support.disks import filled, small_disk
from tests.support.shapes import shapes_pictures

NAME = "-a $(touch x) 'b' \"c\" <d> *é"


@pytest.fixture
def model(project):
    """Its name must stay text, here and on the device."""
    write_model(project, NAME)


def build(**options):
    [result] = orchestrator.build(f"{NAME}.cfg", "gate", **options)
    return result


def raising(error):
    def fail(*_):
        raise error

    return fail


def test_one_build_serves_through_every_setback(board, model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Store, "add", raising(BuildFailed("In the store, it does not match.")))
        assert build().status == "failed"

    with small_disk(tmp_path / "out") as out, filled(out), monkeypatch.context() as patch:
        lost_link = raising(Unreachable("The link dropped."))
        patch.setattr("orchestrator.remote.jobs.workdir.Workdir.mark_collected", lost_link)
        result = build(out=out)
    assert (result.status, result.error.exit_code) == ("failed", 1)
    assert "is full" in result.reason

    result = build()
    assert (result.status, result.engine.name) == ("cached", f"{NAME}.trt")
    assert not list(tmp_path.rglob("x"))
    assert len(board.double.builds()) == 1

    # The verdict of a check that was interrupted says nothing about the device today.
    with pytest.raises(KeyboardInterrupt):
        orchestrator.verify(NAME, listener=at_stage("collecting", raising(KeyboardInterrupt)))
    board.double.set(run_error="illegal address")
    checks = orchestrator.verify(NAME)
    assert (checks["deserialised"].status, checks["accuracy"].status) == ("passed", "failed")

    key, said = orchestrator.engines()[0].key, []
    with Store().lock_key(key, pytest.fail):
        assert build(force=True, detach=True, listener=said.append).status == "running"
    assert "waiting for another command that is building it" in [event.text for event in said]


def test_calibration_pictures_or_samples_that_change_meanwhile_are_noticed(board, model):
    samples = shapes_pictures(Path("samples"), 1)
    add_one = at_stage("converting", lambda: shutil.copy(samples / "00000.png", samples / "b.png"))
    result = build(samples=samples, listener=add_one)
    assert (result.status, board.double.builds()) == ("failed", [])
    assert "samples changed" in result.reason


@pytest.mark.parametrize(
    ("argv", "recorded"),
    [
        (["/bin/orchestrate", "-t", "ssh://me:pw@gate"], ("orchestrate", "-t", "ssh://gate")),
        (["/srv/orchestrator/deploy.py", "--token", "t"], ("/srv/orchestrator/deploy.py",)),
    ],
)
def test_only_our_own_arguments_are_recorded_and_no_password(monkeypatch, argv, recorded):
    monkeypatch.setattr(sys, "argv", argv)
    assert current_command().argv == recorded
