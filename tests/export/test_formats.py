"""What the formats share: checking the engines, sparing the user's files, and the command."""

import errno
import json
import shutil
from pathlib import Path

import pytest

from orchestrator import Blocked, InputError, export_engines
from tests.support.cli import orchestrate
from tests.support.exports import contents, export_one, write_engine

PLUGINS = {"libyolo_layer.so": b"code"}


@pytest.mark.parametrize("damaged", ["b.trt", "libyolo_layer.so"])
def test_a_damaged_file_stops_the_whole_export(tmp_path, damaged):
    engines = [write_engine(tmp_path / "a.trt"), write_engine(tmp_path / "b.trt", plugins=PLUGINS)]
    (tmp_path / damaged).write_bytes(b"other")
    with pytest.raises(InputError, match=f"{damaged} does not match"):
        export_engines(engines, "triton", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["triton", "deepstream"])
@pytest.mark.parametrize(
    ("engine", "error", "cause"),
    [
        ({"build": {"generation": "rtx"}}, Blocked, "TensorRT-RTX"),
        ({"names": "cat\ndog"}, InputError, "3 classes, but there are 2 names"),
    ],
)
def test_refusals(tmp_path, kind, engine, error, cause):
    with pytest.raises(error, match=cause):
        export_one(tmp_path, kind, **engine)


def test_a_failed_check_is_pointed_out(tmp_path):
    checks = {"accuracy": {"status": "failed", "reason": "boxes moved"}}
    (warning,) = export_one(tmp_path, "triton", checks=checks).warnings
    assert "accuracy check: boxes moved" in warning


def test_a_new_export_replaces_its_own_files_and_no_others(tmp_path):
    folder = export_one(tmp_path, "triton", plugins=PLUGINS).folder
    (folder / "notes").write_text("mine")
    export_one(tmp_path, "triton", classes=5)
    fresh = export_one(tmp_path / "fresh", "triton", classes=5).folder
    assert contents(folder) == {**contents(fresh), "notes": b"mine"}


def test_an_edited_file_is_replaced_only_by_force(tmp_path):
    config = export_one(tmp_path, "deepstream").folder / "nvinfer.txt"
    config.write_text("tuned")
    before = contents(tmp_path / "out")
    engines = [write_engine(tmp_path / name, classes=5) for name in ("other.trt", "net.trt")]
    with pytest.raises(InputError, match=r"nvinfer\.txt was not exported"):
        export_engines(engines, "deepstream", tmp_path / "out")
    assert contents(tmp_path / "out") == before

    export_engines(engines, "deepstream", tmp_path / "out", force=True)
    assert "num-detected-classes=5" in config.read_text()


def test_a_receipt_reaches_nothing_outside_its_folder(tmp_path):
    folder = export_one(tmp_path, "triton").folder
    shutil.copy(folder / "labels.txt", tmp_path / "mine")
    hashes = dict(json.loads((folder / ".exported").read_text()))
    (folder / ".exported").write_text(json.dumps([["../../mine", hashes["labels.txt"]]]))
    export_one(tmp_path, "triton")
    assert (tmp_path / "mine").exists()


def fail_at(monkeypatch, method, part_of_name):
    original = getattr(Path, method)

    def failing(path, *arguments):
        if part_of_name in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(path, *arguments)

    monkeypatch.setattr(Path, method, failing)


def test_a_full_disk_replaces_nothing(tmp_path, monkeypatch):
    folder = export_one(tmp_path, "deepstream").folder
    before = contents(folder)
    fail_at(monkeypatch, "write_bytes", "nvinfer.txt")
    with pytest.raises(OSError, match="No space"):
        export_one(tmp_path, "deepstream", classes=5)
    assert contents(folder) == before


def test_an_export_that_stopped_halfway_needs_no_force(tmp_path, monkeypatch):
    export_one(tmp_path, "deepstream")
    with monkeypatch.context() as patch:
        fail_at(patch, "replace", "labels.txt")
        with pytest.raises(OSError, match="No space"):
            export_one(tmp_path, "deepstream", classes=5)
    again, fresh = (export_one(at, "deepstream", classes=6) for at in (tmp_path, tmp_path / "new"))
    assert contents(again.folder) == contents(fresh.folder)


def test_the_command(tmp_path):
    engine = write_engine(tmp_path / "net-416.trt")
    (tmp_path / "names").write_text("a;\nb\nc\n")
    command = ["engines", "export", engine, "--out", "out", "--names", "names", "--format"]

    outcome = orchestrate(*command, "deepstream", "--json", cwd=tmp_path)
    (exported,) = outcome.json["exports"]
    assert exported["folder"] == "out/net-416"
    assert {*exported["files"], ".exported"} == contents(tmp_path / "out/net-416").keys()
    assert "semicolons" in outcome.stderr
    assert "Did you mean 'triton'?" in orchestrate(*command, "tritn", cwd=tmp_path, expect=2).stderr
