"""What `content_id` and `network_id` count, and what they ignore."""

import shutil

import pytest

from orchestrator.config.load import Config
from orchestrator.formats.lookup import find_models
from orchestrator.formats.onnx.hashes import hash_onnx
from orchestrator.options import Options
from orchestrator.platforms.facts import Fingerprint
from orchestrator.store.engines import Store
from orchestrator.store.identity import content_id, differences, identify, network_id
from orchestrator.values import digest_of
from tests.compatibility.snapshots import PROJECT
from tests.compatibility.test_keys import INT8, XAVIER
from tests.support.onnx_models import edit_onnx


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(PROJECT, tmp_path / "project"))


def found(spec, **options):
    model_set = find_models(spec, Options(**options), Config())
    return model_set.models[0], model_set.options


def ids(spec, **options):
    return [each(*found(spec, **options), Store().digests) for each in (content_id, network_id)]


def kept(before, after):
    """Whether the content's id and the network's stayed the same."""
    return tuple(old == new for old, new in zip(before, after, strict=True))


@pytest.mark.parametrize("spec", ["tiny.cfg", "net.prototxt", "static.onnx", "external.onnx"])
def test_with_nothing_to_ignore_the_content_id_is_the_key_less_its_fingerprint(spec):
    identity = identify(*found(spec), Fingerprint(**XAVIER), Store().digests)
    assert ids(spec)[0] == digest_of(identity | {"fingerprint": {}})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"runner": "native", "generation": "trt8"}, (True, True)),
        ({"names": "tiny.names"}, (False, True)),
        ({"samples": "samples"}, (False, True)),
        ({"labels": "labelled"}, (False, True)),
        ({"max_drop": 2}, (False, True)),
        ({"calib": "tiny.cache"}, (False, False)),
        ({"weights": "retrained.weights"}, (False, False)),
        ({"workspace": 256}, (False, False)),
    ],
)
def test_options(options, expected):
    assert kept(ids("tiny.cfg", **INT8), ids("tiny.cfg", **INT8 | options)) == expected


@pytest.mark.parametrize("spec", ["static.onnx", "external.onnx"])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda m: m.metadata_props.add(key="date", value="2026-01-01"), (True, True)),
        (lambda m: m.metadata_props.add(key="dated", value="date"), (False, True)),
        (lambda m: setattr(m, "producer_version", "9"), (False, True)),
        (lambda m: setattr(m.graph.node[0], "doc_string", "train.py:1" * 30), (False, True)),
        (lambda m: setattr(m.graph.node[0], "name", "renamed"), (False, False)),
        (lambda m: setattr(m.opset_import[0], "version", 14), (False, False)),
    ],
)
def test_edits_of_an_onnx_file(spec, change, expected):
    before = ids(spec)
    edit_onnx(spec, change)
    assert kept(before, ids(spec)) == expected


def test_a_changed_frame_is_shown_as_it_is_typed():
    old, new = (
        identify(
            *found("tiny.cfg", end_to_end=True, frame=frame), Fingerprint(**XAVIER), Store().digests
        )
        for frame in ("640x360", "1920x1080")
    )
    assert differences(old, new) == ["frame 640x360 to 1920x1080"]


def test_external_data_counts():
    before = ids("external.onnx")
    _, data = found("external.onnx")[0].files.values()
    data.write_bytes(bytes(data.stat().st_size))
    assert kept(before, ids("external.onnx")) == (False, False)


def test_a_second_call_hashes_no_file(monkeypatch):
    before = ids("external.onnx")
    for name in ("hash_onnx", "sha256_of"):
        monkeypatch.setattr(f"orchestrator.store.digests.{name}", None)
    assert ids("external.onnx") == before


def test_nothing_is_left_out_of_a_file_that_is_cut_short(tmp_path):
    (tmp_path / "cut.onnx").write_bytes((PROJECT / "static.onnx").read_bytes()[:-3])
    assert len(set(hash_onnx(tmp_path / "cut.onnx"))) == 1
