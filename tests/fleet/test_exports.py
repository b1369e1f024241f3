"""`export` in a [[deploy]] table: configs that switch and roll back with their engine."""

import configparser
import ctypes
from pathlib import Path

import pytest

from orchestrator.fleet import refresh, rollback, status
from tests.rigs.fleet import states, statuses
from tests.support.data import ROOT


@pytest.fixture
def deepstream(pair):
    """The first board has DeepStream's headers."""
    board = pair["gate-1"]
    headers = ROOT / "tests/export/deepstream"
    board.install("wrapped-python", f'DEEPSTREAM="{headers}" exec python3 "$@"')
    return {"gate-1": {"python": "wrapped-python"}}


def nvinfer(board):
    config = configparser.ConfigParser()
    config.read(board.deployment / "current/deepstream/people/nvinfer.txt")
    keys = ("model-engine-file", "labelfile-path", "custom-lib-path")
    return [Path(config["property"][key]) for key in keys]


def test_deepstreams_config_labels_and_parser_follow_the_engine(pair, deepstream):
    board, names, events = pair["gate-1"], pair.project / "people.names", []
    names.write_text("adult\nchild\n")
    pair.declare(hosts=deepstream, export="deepstream", names="people.names")
    assert statuses(refresh(listener=events.append)) == ["updated", "updated"]
    [warning] = [event for event in events if event.kind == "warning"]
    assert (warning.subject, "libparser.so was not compiled" in warning.text) == ("gate-2", True)
    engine, labels, parser = nvinfer(board)
    assert all(path.is_relative_to(board.deployment / "current") for path in nvinfer(board))
    assert engine.samefile(board.deployment / "current/people.trt")
    assert ctypes.CDLL(str(parser)).parse_darknet

    names.write_text("adult\nyouth\n")
    builds = pair.builds()
    assert statuses(refresh("gate-1")) == ["updated"]
    assert (labels.read_text(), pair.builds()) == ("adult\nyouth\n", builds)
    assert statuses(rollback("gate-1")) == ["rolled_back"]
    assert labels.read_text() == "adult\nchild\n"

    # The network was not at fault, so it is not held.
    names.write_text("adult\nminor\n")
    pair.declare(hosts=deepstream, export="deepstream", names="people.names", keep=2)
    assert statuses(refresh("gate-1")) == ["updated"]
    assert board.releases == ["000002", "000004"]
    parser.unlink()
    assert "libparser.so" in status("gate-1").devices[0].models[0].reason


def test_a_triton_repository_is_added_to_a_live_engine_without_sending_it(pair):
    board = pair["gate-1"]
    pair.train(seed=0)
    pair.declare(export="triton")
    assert status("gate-1").devices[0].models[0].reason == "export unset to triton"
    [result] = refresh("gate-1").devices
    model = board.deployment / "current/triton/people"
    assert (model / "1/model.plan").samefile(board.deployment / "current/people.trt")
    assert 'name: "people"' in (model / "config.pbtxt").read_text()
    assert result.bytes < (model / "1/model.plan").stat().st_size
    assert states(status("gate-1")) == ["current"]
    rollback("gate-1")
    assert not model.exists()


def test_an_export_that_breaks_the_canary_is_tried_on_no_other_device(pair):
    pair.train(seed=0)
    pair.declare(export="triton", health="test ! -e current/triton")
    assert statuses(refresh()) == ["failed", "skipped"]
    assert statuses(refresh()) == ["blocked", "blocked"]


def test_the_runtime_comes_with_the_release_and_leaves_with_it(pair):
    board = pair["gate-1"]
    pair.declare(export="python", end_to_end=True, keep=2)
    assert statuses(refresh("gate-1", allow_tensor_changes=True)) == ["updated"]
    program = """if True:
        import os, sys, numpy
        os.chdir(sys.argv[1])
        sys.path.insert(0, "current/python")
        sys.dont_write_bytecode = False
        from orchestrate_runtime import Model
        Model("current/people.trt")(numpy.zeros((90, 160, 3), "uint8")).boxes"""
    board.inside(board.system.folder / "python3", "-c", program, board.deployment)
    assert any((board.deployment / "current/python").rglob("*.pyc"))
    assert states(status("gate-1")) == ["current"]

    for seed in (2, 3):
        pair.train(seed=seed)
        assert statuses(refresh("gate-1")) == ["updated"]
    assert board.releases == ["000003", "000004"]
