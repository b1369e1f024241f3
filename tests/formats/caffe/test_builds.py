"""`orchestrate build`: with real TensorRT-RTX, and on a stand-in board for the older parsers."""

import json
from pathlib import Path

import pytest

from orchestrator.capabilities import capabilities_of
from orchestrator.formats.caffe.model import find
from orchestrator.options import ModelOptions, Options
from tests.rigs.jetson import Jetson
from tests.rigs.sshd import SshClient
from tests.support.caffe import write_googlenet
from tests.support.cli import orchestrate
from tests.support.data import DATA, needs_data
from tests.support.modnet import write_modnet
from tests.support.requirements import require_rtx

MTCNN = DATA / "caffe" / "mtcnn_relu"


@pytest.fixture(autouse=True)
def work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def board(tmp_path, monkeypatch):
    client = SshClient(tmp_path / "laptop")
    client.activate(monkeypatch)
    with Jetson(tmp_path / "gate", "agx-xavier", "4.4") as board:
        client.add("gate", board)
        yield board


def build(model, folder, target, *flags, expect=0):
    arguments = ["--model", model, "--models-dir", folder, "--target", target, *flags]
    return orchestrate("build", *arguments, "--json", expect=expect).json["builds"]


def manifest_of(result):
    return json.loads(Path(result["manifest"]).read_text())


def shapes_of(result):
    return [(t["name"], *t["shape"]) for t in manifest_of(result)["engine"]["tensors"]]


def give_twins(board, models, scratch):
    """The double has no Caffe parser: for each caffemodel, it runs the graph that it is given."""
    for model in models:
        source = model.native_source(model.route(capabilities_of("7.1.3"), Options()), scratch)
        (twin,) = model.reference().save(scratch / "twin.onnx")
        board.double.twin(source.files["model.caffemodel"], twin)


@needs_data
def test_rtx_builds_mtcnn():
    require_rtx()
    pnet, rnet, onet = build("mtcnn", MTCNN, "rtx")
    names = sorted(path.name for path in Path("engines/rtx").glob("*.engine"))
    assert names == ["det1.engine", "det2.engine", "det3.engine"]
    assert shapes_of(pnet)[:2] == [("data", 1, 3, 710, 384), ("prob1", 1, 2, 350, 187)]
    assert shapes_of(rnet)[2] == ("conv5-2", -1, 4, 1, 1)
    assert shapes_of(onet)[3] == ("conv6-3", -1, 10, 1, 1)
    assert "batch axis" in manifest_of(pnet)["warnings"][0]


@needs_data
def test_rtx_builds_googlenet(tmp_path):
    require_rtx()
    write_googlenet(tmp_path)
    (result,) = build("googlenet", tmp_path, "rtx")
    assert Path(result["engine"]).name == "deploy.engine"
    assert shapes_of(result) == [("data", 1, 3, 224, 224), ("prob", 1, 1000, 1, 1)]


def test_rtx_builds_modnet(tmp_path):
    require_rtx()
    write_modnet(tmp_path)
    (result,) = build("modnet", tmp_path, "rtx")
    assert Path(result["engine"]).name == "modnet.engine"
    assert shapes_of(result) == [("input", 1, 3, 480, 640), ("output", 1, 1, 480, 640)]


@needs_data
def test_the_native_route_publishes_all_of_mtcnn_or_none(board, tmp_path):
    models = find("mtcnn", [MTCNN], ModelOptions(size="96x64"))
    give_twins(board, models[:2], tmp_path)
    build("mtcnn", MTCNN, "ssh://gate", "--size", "96x64", expect=1)
    assert not list(tmp_path.glob("engines/**/*.engine"))

    give_twins(board, models[2:], tmp_path)
    results = build("mtcnn", MTCNN, "ssh://gate", "--size", "96x64")

    manifests = [manifest_of(result) for result in results]
    assert [manifest["engine"]["implicit_batch"] for manifest in manifests] == [1, 256, 64]
    assert {manifest["checks"]["accuracy"]["status"] for manifest in manifests} == {"passed"}
    assert shapes_of(results[1]) == [("data", 3, 24, 24), ("prob1", 2, 1, 1), ("conv5-2", 4, 1, 1)]


@needs_data
def test_a_pairing_that_cannot_work_exits_3():
    results = build("mtcnn", MTCNN, "rtx", "--route", "native", expect=3)
    assert ["--route onnx" in result["remedy"] for result in results] == [True] * 3
