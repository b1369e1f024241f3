"""What follows a build on a GPU, here against the TensorRT double on a stand-in board."""

import signal
import subprocess
from pathlib import Path

import cv2
import pytest

import orchestrator
from orchestrator.store.engines import Store
from tests.rigs.jetson import Jetson
from tests.support.cli import COMMAND, orchestrate
from tests.support.darknet import write_weights
from tests.support.onnx_models import write_classifier
from tests.support.shapes import SHAPES_CFG, shapes_pictures


def statuses(checks):
    return {name: check.status for name, check in checks.items()}


def test_an_engine_is_checked_when_it_is_built_and_again_on_request(board):
    samples = shapes_pictures(Path("samples"), 3)
    [result] = orchestrator.build(SHAPES_CFG, "gate", samples=samples, batch=2)
    assert statuses(result.manifest.checks) == {
        **dict.fromkeys(
            ["deserialised", "bindings", "accuracy", "detections", "latency"], "passed"
        ),
        "dla_placement": "not_run",
    }
    assert result.manifest.checks["detections"].figures["pictures"] == 3
    assert set(statuses(orchestrator.verify(result.engine)).values()) == {"passed"}

    board.double.set(wrong_outputs=0.2)
    assert "accuracy      failed" in orchestrate("engines", "verify", "shapes", expect=1).stdout
    board.flash("4.6")
    with pytest.raises(orchestrator.Blocked, match=r"TensorRT 8\.5\.2 to 8\.0\.1"):
        orchestrator.verify(result.engine, "gate")


@pytest.mark.parametrize(
    ("fault", "words"),
    [({"wrong_outputs": 0.2}, "failed verification"), ({"load_error": "bad plan"}, "bad plan")],
)
def test_an_engine_that_fails_is_neither_stored_nor_published(board, fault, words):
    board.double.set(**fault)
    [result] = orchestrator.build("tiny", "gate")
    assert (result.status, result.error.exit_code) == ("failed", 1)
    assert words in result.reason
    assert (orchestrator.engines(), Path("engines").exists()) == ([], False)

    board.double.set(**dict.fromkeys(fault))
    assert orchestrator.build("tiny", "gate")[0].status == "built"


def test_pictures_with_nothing_in_them_are_no_pass(board):
    blank = shapes_pictures(Path("samples"), 1) / "00000.png"

    cv2.imwrite(str(blank), cv2.imread(str(blank)) * 0)
    [result] = orchestrator.build(SHAPES_CFG, "gate", samples="samples")
    assert statuses(result.manifest.checks)["detections"] == "not_run"


def test_a_range_is_tried_at_its_usual_shape_and_both_ends(board):
    model = write_classifier(Path("c.onnx"))
    [result] = orchestrator.build(model, "gate", shape=["x=1x3x8x8:2x3x16x16:4x3x32x32"])
    assert result.manifest.checks["accuracy"].figures["inputs"] == 3


def test_timings_are_reused_with_no_flag_and_travel_between_stores(board, tmp_path, monkeypatch):
    orchestrator.build("tiny", "gate")
    write_weights(Path("tiny.cfg"), seed=1)
    orchestrator.build("tiny", "gate")
    assert orchestrate("timing", "export", "t.zip", "--json").json["caches"] == 1

    monkeypatch.setenv("ORCHESTRATE_HOME", str(tmp_path / "colleague"))
    orchestrate("timing", "import", "t.zip")
    orchestrator.build("tiny", "gate")
    assert [build["kernels_timed"] > 0 for build in board.double.builds()] == [True, False, False]
    assert "not an export" in orchestrate("timing", "import", "tiny.cfg", expect=2).stderr


def test_a_matrix_builds_once_for_each_fingerprint(board, tmp_path):
    with Jetson(tmp_path / "twin") as twin, Jetson(tmp_path / "nano", "nano", "4.6") as nano:
        for name, jetson in (("twin", twin), ("kiosk", nano)):
            board.client.add(name, jetson)
        Path("orchestrate.toml").write_text("[hosts.gate]\n[hosts.twin]\n[hosts.kiosk]\n")
        results = orchestrator.build(["tiny", "tiny-32"], "all")
        builds = [len(jetson.double.builds()) for jetson in (board, twin, nano)]
    assert [result.status for result in results] == ["built", "cached", "built"] * 2
    assert builds == [2, 0, 2]
    assert len(list(Path("engines").glob("*/*.trt"))) == 6


def test_ctrl_c_names_the_job_and_a_rerun_attaches_to_it(board, tmp_path):
    (hold := tmp_path / "hold").touch()
    board.double.set(hold=hold)
    arguments = ["build", "-m", "tiny", "-t", "gate"]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as client:
        next(line for line in client.stderr if line.endswith(": building\n"))
        client.send_signal(signal.SIGINT)
        assert "orchestrate jobs cancel build-" in client.stderr.read()
    assert client.returncode == 130

    assert orchestrate(*arguments, "--detach", "--json").json["builds"][0]["status"] == "running"
    hold.unlink()
    assert "tiny for gate: built" in orchestrate(*arguments).stdout
    assert len(board.double.builds()) == len(Store().entries()) == 1
