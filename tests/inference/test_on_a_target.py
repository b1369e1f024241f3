"""`run --target`, on a stand-in board over SSH."""

import json

import pytest

import orchestrator
from orchestrator.data import batches
from tests.building.conftest import board, project  # noqa: F401
from tests.support.cli import orchestrate
from tests.support.requirements import require_rtx
from tests.support.shapes import SHAPES_CFG, shapes_pictures


def rows(document):
    found = [each for image in document["images"] for each in image["detections"]]
    return [value for each in found for value in (each["class"], each["score"], *each["box"])]


def test_the_engine_is_built_once_and_run_there(board, tmp_path, monkeypatch):  # noqa: F811
    images = shapes_pictures(tmp_path / "images", 3)
    wanted = rows(orchestrator.run(SHAPES_CFG, images).to_json())
    flags = ("run", "--model", SHAPES_CFG, images, "--target", "gate", "--batch", 2)

    assert orchestrate(*flags).stdout.endswith("Computed by TensorRT 8.5.2.2 on gate, in fp16.\n")
    document = json.loads(orchestrate(*flags, "--json").stdout)
    assert (document["computed_by"], len(board.double.builds())) == ("tensorrt", 1)
    assert rows(document) == pytest.approx(wanted, abs=0.011)

    monkeypatch.setattr(batches, "MAX_FEED_BYTES", 2 * 4 * 3 * 128 * 128)  # Two jobs.
    found = orchestrator.run(SHAPES_CFG, images, target="gate", end_to_end=True)
    assert rows(found.to_json()) == pytest.approx(wanted, abs=0.011)
    with pytest.raises(orchestrator.InputError, match="does its own NMS"):
        orchestrator.run(SHAPES_CFG, images, target="gate", end_to_end=True, iou=0.3)

    board.double.set(wrong_outputs=0.1)
    assert rows(json.loads(orchestrate(*flags, "--json").stdout)) != rows(document)
    board.double.set(run_error="Cuda Error: 700")
    assert "Cuda Error: 700" in orchestrate(*flags, expect=1).stderr


def test_a_missing_image_is_found_before_any_build(board):  # noqa: F811
    said = orchestrate("run", "--model", "tiny", "no.png", "--target", "gate", expect=2).stderr
    assert ("no.png does not exist" in said, board.double.builds()) == (True, [])


def test_a_target_with_no_gpu_runs_the_graph(tmp_path):
    require_rtx()
    events, images = [], shapes_pictures(tmp_path, 1)
    result = orchestrator.run(SHAPES_CFG, images, target="rtx", listener=events.append)
    assert result.computed_by == "onnxruntime"
    assert "rtx has no GPU to run an engine on." in [event.text for event in events]
