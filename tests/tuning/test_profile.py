"""`profile` on a stand-in Jetson."""

import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator.errors import Blocked, InputError
from tests.support.cli import orchestrate
from tests.support.darknet import write_model
from tests.support.onnx_models import write_classifier


def test_a_dla_engine_is_profiled_without_its_model(board):
    write_model(Path("models"))
    (built,) = orchestrator.build("tiny", "gate", dla=0)
    assert built.manifest.target.facts.clocks_fixed is False
    shutil.rmtree("models")
    board.system.fix_clocks()

    found = orchestrate("profile", built.engine, "--json").json
    layers = found["layers"]
    assert {(layer["device"], layer["precision"]) for layer in layers} >= {
        ("DLA", "fp16"),
        ("GPU", "fp32"),
    }
    assert not [layer for layer in layers if "ForeignNode" in layer["name"]]
    assert sum(layer["share"] for layer in layers) == pytest.approx(1, abs=0.01)
    assert found["power"] == {"mode": "MAXN", "clocks_fixed": True}

    lines = orchestrate("profile", "tiny").stdout.splitlines()
    times = [float(line.split()[0]) for line in lines[2:22]]
    assert times == sorted(times, reverse=True)
    assert f"{len(layers) - 20} more, which --all lists" in lines[22]

    board.flash("4.6")
    with pytest.raises(Blocked, match="not built for gate"):
        orchestrator.profile(built.engine, "gate")
    built.engine.write_bytes(b"other")
    with pytest.raises(InputError, match="does not match its manifest"):
        orchestrator.profile(built.engine)


def test_a_dynamic_engine_of_tensorrt_7_has_times_but_no_precisions(board):
    board.flash("4.5")
    model = write_classifier(Path("net.onnx"))
    (built,) = orchestrator.build(model, "gate", shape="x=1x3x16x16:2x3x32x32:4x3x64x64")
    result = orchestrator.profile(built.manifest.key[:8])
    assert {(layer.precision, layer.device) for layer in result.layers} == {(None, "GPU")}
    assert any(note.startswith("Precisions are unknown") for note in result.notes)
