"""The store and the published folder, after `kill -9` or a full disk at every step."""

import errno
import gc
import os
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

import pytest

from orchestrator.files import sha256_of
from orchestrator.formats.darknet.model import load
from orchestrator.options import Options
from orchestrator.store.engines import DamagedEntry, Entry, Store
from orchestrator.store.manifest import read_manifest
from orchestrator.store.publish import Publication, publish, require_replaceable

FROZEN = Path(__file__).parent / "version-1"
MODEL = load(FROZEN / "project" / "tiny.cfg", Options())
WRITES = {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "shutil.copyfile"}


def store_and_publish(root, content):
    store = Store(root / "store")
    [manifest] = map(read_manifest, FROZEN.glob("store/engines/*/manifest.json"))
    with store.scratch() as scratch:
        (path := scratch / "engine").write_bytes(content)
        engine = manifest.engine.model_copy(
            update={"sha256": sha256_of(path), "size": len(content)}
        )
        entry = store.add(manifest.model_copy(update={"engine": engine}), {engine.file: path})
    publish([Publication(entry, MODEL, root / "out" / "tiny.trt")], store.digests)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def survives(root, disaster, step):
    """Replace the engine in a child process, which meets the disaster at its nth file operation."""
    if not (child := os.fork()):
        gc.disable()  # Freeing another test's onnxruntime session would wait for its lost threads.
        steps = count()
        sys.addaudithook(lambda event, _: event in WRITES and next(steps) == step and disaster())
        try:
            store_and_publish(root, b"new")
        finally:
            os._exit(int(next(steps) > step))
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("disaster", [kill, fill_the_disk])
def test_every_step_leaves_whole_engines_and_a_rerun_converges(tmp_path, disaster):
    published = tmp_path / "out" / "tiny.trt"
    for step in count():
        store_and_publish(tmp_path, b"old")
        assert sorted(os.listdir(published.parent)) == ["tiny.trt", "tiny.trt.json"]
        assert os.listdir(tmp_path / "store" / "scratch") == []
        if survives(tmp_path, disaster, step):
            break
        store = Store(tmp_path / "store")
        assert all(isinstance(store.verified(entry), Entry) for entry in store.entries())
        assert published.read_bytes() in (b"old", b"new")
        require_replaceable(published, MODEL, store.digests)
    assert step > 30
    assert published.read_bytes() == b"new"


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("tiny-96x64.trt", None, "trt is missing"),
        ("tiny-96x64.trt", b"rot", "does not match its hash"),
        ("manifest.json", b'{"schema_version": 1, "ke', "manifest cannot be read"),
        ("manifest.json", b"\0" * 64, "manifest cannot be read"),
    ],
)
def test_damage_is_reported(tmp_path, name, content, problem):
    store = Store(shutil.copytree(FROZEN / "store", tmp_path / "store"))
    [entry] = store.entries()
    assert store.get(entry.manifest.key) == entry
    (entry.folder / name).unlink()
    if content:
        (entry.folder / name).write_bytes(content)
    found = store.get(entry.manifest.key)
    assert isinstance(found, DamagedEntry)
    assert problem in found.problem
