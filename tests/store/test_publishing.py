"""What may be replaced in a folder of published engines."""

from pathlib import Path

import pytest

from orchestrator.errors import BuildFailed, InputError
from orchestrator.files import sha256_of
from orchestrator.formats.darknet.model import load
from orchestrator.options import Options
from orchestrator.store.engines import Store
from orchestrator.store.manifest import read_manifest
from orchestrator.store.publish import Publication, publish
from tests.support.stores import add_engine

MODEL = load(Path(__file__).parent / "version-1" / "project" / "tiny.cfg", Options())
LIBRARY = Path("out/libyolo_layer.so")


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored(name, plugin=None, sources="1"):
    recipe = {"plugin yolo_layer": sources}
    return add_engine(Store(), name, path=str(MODEL.files["cfg"]), plugin=plugin, recipe=recipe)


def put(entry, force=False):
    destination = Path("out", entry.engine.name).absolute()
    publish([Publication(entry, MODEL, destination)], Store().digests, force=force)


def intact():
    return [
        manifest.engine.file
        for manifest in map(read_manifest, sorted(Path("out").glob("*.json")))
        if all(sha256_of(Path("out", file.file)) == file.sha256 for file in manifest.delivered)
    ]


def test_engines_share_a_plugin_of_the_same_sources():
    put(stored("a", b"first compilation"))
    put(stored("b", b"second compilation"))
    assert (LIBRARY.read_bytes(), intact()) == (b"first compilation", ["a.trt", "b.trt"])


def test_a_plugin_is_not_replaced_under_another_engine():
    put(stored("a", b"old"))
    with pytest.raises(InputError, match=r"in use by a\.trt"):
        put(stored("b", b"new", sources="2"))
    assert (LIBRARY.read_bytes(), intact()) == (b"old", ["a.trt"])

    put(stored("a", b"new", sources="2"))
    put(stored("b", b"new", sources="2"))
    assert (LIBRARY.read_bytes(), intact()) == (b"new", ["a.trt", "b.trt"])


@pytest.mark.parametrize("name", [LIBRARY.name, "a.trt"])
def test_a_users_own_file_takes_force(name):
    LIBRARY.parent.mkdir()
    (mine := LIBRARY.with_name(name)).write_bytes(b"mine")
    with pytest.raises(InputError, match="was not built by orchestrate"):
        put(stored("a", b"ours"))
    assert mine.read_bytes() == b"mine"
    put(stored("a", b"ours"), force=True)
    assert intact() == ["a.trt"]


def test_an_engine_that_another_command_has_rebuilt_gets_no_old_manifest():
    entry = stored("a")
    entry.engine.write_bytes(b"rebuilt")
    with pytest.raises(BuildFailed, match="replaced in the store"):
        put(entry)
    assert list(Path("out").iterdir()) == []
