"""The bytes that are hashed are the bytes that are converted and used as the reference."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import orchestrator
from orchestrator.building import conversion, convert_command, inspection, reverify
from orchestrator.building.copies import input_copies
from orchestrator.config.load import Config
from orchestrator.data.inputs import InputChanged
from orchestrator.files import sha256_of
from orchestrator.formats.lookup import find_models
from orchestrator.options import Options
from orchestrator.platforms.facts import Fingerprint
from orchestrator.store.engines import Store
from orchestrator.store.identity import content_id, identify, network_id
from tests.compatibility.snapshots import PROJECT
from tests.compatibility.test_keys import INT8, XAVIER
from tests.support.changes import at_stage, delete, rename_over, rewrite
from tests.support.onnx_models import edit_onnx, write_classifier
from tests.support.requirements import slow
from tests.support.shapes import SHAPES_CFG, shapes_pictures

FILES = [
    ("tiny.cfg", "tiny.cfg"),
    ("tiny.cfg", "tiny.weights"),
    ("net.prototxt", "net.prototxt"),
    ("net.prototxt", "net.caffemodel"),
    ("ssd.pb", "ssd.pb"),
    ("modnet", "modnet/modnet.onnx"),
    ("static.onnx", "static.onnx"),
    ("external.onnx", "external.onnx"),
    ("external.onnx", "external.data"),
]
DATA = [
    ("names", "tiny.names", {"names": "tiny.names"}),
    ("samples", "samples/3.png", {"samples": "samples"}),
    ("calib", "calib/night/2.png", INT8),
    ("calib", "tiny.cache", INT8 | {"calib": "tiny.cache"}),
    ("labels", "labels/3.txt", INT8 | {"samples": "samples", "labels": "labels"}),
    ("labels", "labels.json", INT8 | {"samples": "samples", "labels": "labels.json"}),
]
CHANGES = [rewrite, rename_over, delete]


@pytest.fixture
def every_format(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(PROJECT, tmp_path / "formats"))


def load(spec, **options):
    model_set = find_models(spec, Options(**options), Config())
    return model_set.models[0], model_set.options


def hashes(model, options):
    digests = Store().digests
    identity = identify(model, options, Fingerprint(**XAVIER), digests)
    return identity, content_id(model, options, digests), network_id(model, options, digests)


def weights_of(model):
    return {name: weight.read().tolist() for name, weight in model.reference().weights.items()}


def before_calling(monkeypatch, module, name, action):
    function = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: (action(), function(*a, **k))[1])


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("spec", "file"), FILES)
def test_a_model_that_changed_since_it_was_loaded_is_not_hashed(every_format, spec, file, change):
    loaded = load(spec)
    change(file)
    with pytest.raises(InputChanged, match=r"Since the command began, .* changed"):
        hashes(*loaded)


def test_nor_is_one_that_was_changed_and_changed_back_while_it_loaded(every_format, monkeypatch):
    from orchestrator.graph import reading

    parse, original = reading._parse, Path("static.onnx").read_bytes()

    def parse_another(path):
        edit_onnx(path, lambda model: setattr(model.graph.node[0], "name", "other"))
        model = parse(path)
        path.write_bytes(original)
        return model

    monkeypatch.setattr(reading, "_parse", parse_another)
    with pytest.raises(InputChanged, match="onnx changed"):
        hashes(*load("static.onnx"))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    ("spec", "file", "options"),
    [*((*row, {}) for row in FILES), *(("tiny.cfg", *row[1:]) for row in DATA)],
)
def test_once_hashed_the_ids_stay_and_other_bytes_are_not_converted(
    every_format, tmp_path, spec, file, options, change
):
    model, options = load(spec, **options)
    expected, size = hashes(*load(spec, **dict(options))), model.files.total_bytes
    content_id(model, options, Store().digests)
    change(file)
    assert (hashes(model, options), model.files.total_bytes) == (expected, size)
    with pytest.raises(InputChanged), input_copies(tmp_path, Store().digests) as copies:
        copies.of_data(model, options), copies.of_model(model)


@pytest.mark.parametrize(("spec", "file"), FILES)
def test_a_copy_is_of_the_hashed_bytes_and_outlives_them(every_format, tmp_path, spec, file):
    (model, options), original = load(spec), Path(file).read_bytes()
    expected, _ = weights_of(model), hashes(model, options)
    rewrite(file)
    Path(file).write_bytes(original)
    with input_copies(tmp_path, Store().digests) as copies:
        copy = copies.of_model(model)
        delete(file)
        assert weights_of(copy) == expected


def test_only_the_samples_that_are_run_are_copied(project, tmp_path):
    model, options = load("tiny", samples=shapes_pictures(Path("samples"), 20))
    with input_copies(tmp_path, Store().digests) as copies:
        copied = copies.of_data(model, options).samples
    assert [path.name for path in sorted(copied.iterdir())] == [
        f"{n:05}.png" for n in range(0, 20, 2)
    ]


def test_errors_name_the_users_file_and_not_its_copy(project):
    with Path("tiny.weights").open("r+b") as stream:
        stream.seek(200)
        stream.write(np.float32("nan").tobytes())
    with pytest.raises(orchestrator.InputError) as error:
        orchestrator.convert("tiny", "out.onnx")
    assert error.value.cause.startswith(str(project / "tiny.weights"))


def test_convert_writes_the_old_weights_or_nothing(project, monkeypatch):
    orchestrator.convert("tiny", "before.onnx")
    before_calling(monkeypatch, conversion, "write_graph", lambda: rewrite("tiny.weights"))
    orchestrator.convert("tiny", "during.onnx")
    assert Path("during.onnx").read_bytes() == Path("before.onnx").read_bytes()

    before_calling(monkeypatch, convert_command, "check_options", lambda: rewrite("tiny.cfg"))
    with pytest.raises(InputChanged, match="cfg changed"):
        orchestrator.convert("tiny", "never.onnx")
    assert not Path("never.onnx").exists()


@pytest.mark.parametrize("change", CHANGES)
def test_check_does_not_vouch_for_a_mixture(project, monkeypatch, change):
    before_calling(monkeypatch, inspection, "check_options", lambda: change("tiny.weights"))
    with pytest.raises(InputChanged, match="weights changed"):
        orchestrator.check("tiny")


@pytest.mark.parametrize("change", [pytest.param(rewrite, marks=slow), delete])
def test_weights_that_change_during_the_upload_fail_no_good_engine(board, change):
    old = sha256_of(Path("tiny.weights"))
    listener = at_stage("uploading", lambda: change("tiny.weights"))
    [result] = orchestrator.build("tiny", "gate", precision="fp32", listener=listener)
    assert (result.status, len(listener.calls)) == ("built", 1)
    assert result.manifest.identity["files"]["weights"] == old
    assert result.manifest.model.files["weights"].path == str(Path("tiny.weights").absolute())
    assert result.manifest.check("accuracy").status == "passed"


@slow
def test_int8_is_judged_on_the_pictures_that_were_hashed(board):
    calib = shapes_pictures(Path("calib"), 10)
    (calib / "gone.png").symlink_to("nowhere")
    listener = at_stage("uploading", lambda: shutil.rmtree(calib))
    [result] = orchestrator.build(SHAPES_CFG, "gate", listener=listener, **INT8)
    assert (result.status, result.manifest.check("int8").status) == ("built", "passed")
    assert f"in {calib.absolute()} are left out: gone.png" in " ".join(result.manifest.warnings)


@slow
def test_verify_runs_the_engine_and_the_reference_that_it_hashed(board, monkeypatch):
    path = write_classifier(Path("c.onnx"), "1,3,8,8")
    [onnx, darknet] = orchestrator.build([path, "tiny"], "gate", precision="fp32")
    with monkeypatch.context() as patch:
        before_calling(patch, reverify, "file_digests", lambda: rewrite(path))
        with pytest.raises(InputChanged, match="onnx changed"):
            orchestrator.verify(onnx.engine)

    def change_both():
        rewrite("tiny.weights")
        darknet.engine.write_bytes(b"another")

    before_calling(monkeypatch, reverify, "run_engine", change_both)
    assert orchestrator.verify(darknet.engine)["accuracy"].status == "passed"
