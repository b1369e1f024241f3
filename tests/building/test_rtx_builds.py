"""Real engines, from real TensorRT-RTX."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

import orchestrator
from orchestrator.files import sha256_of
from tests.support.cli import orchestrate
from tests.support.darknet import TINY_CFG, write_model
from tests.support.data import DATA, ROOT, needs_data
from tests.support.onnx_models import write_classifier, write_onnx, write_yolov8
from tests.support.requirements import require_rtx


@pytest.fixture(autouse=True)
def in_a_project(project):
    require_rtx()


def build(model="tiny", **options):
    [result] = orchestrator.build(model, "rtx", **options)
    assert not result.error, result.error
    return result


@needs_data
def test_trained_weights_become_an_engine_with_an_honest_manifest():
    cfg = DATA / "darknet/trained/yolo-fastest-1.1.cfg"
    outcome = orchestrate("build", "--target", "rtx", "--model", cfg)
    assert "RTX GPUs of compute capability 8.0, 8.6" in outcome.stdout
    assert "this engine has not been run" in outcome.stdout
    assert "yolo-fastest-1.1 for rtx: building" in outcome.stderr

    engine = Path("engines/rtx/yolo-fastest-1.1.trt")
    manifest = json.loads(Path(f"{engine}.json").read_text())
    jsonschema.validate(manifest, json.loads((ROOT / "docs/manifest.schema.json").read_text()))
    assert manifest["engine"]["sha256"] == sha256_of(engine)
    assert manifest["model"]["files"]["weights"]["sha256"] == sha256_of(cfg.with_suffix(".weights"))
    assert manifest["command"]["argv"] == [
        "orchestrate",
        "build",
        "--target",
        "rtx",
        "--model",
        str(cfg),
    ]
    tensors = {tensor["name"]: tensor["shape"] for tensor in manifest["engine"]["tensors"]}
    assert tensors == {"input": [1, 3, 320, 320], "detections": [1, 10500, 1, 1]}
    assert {check["status"] for check in manifest["checks"].values()} == {"not_run"}


def test_an_unchanged_build_reads_no_weights_and_loads_no_heavy_library():
    first = build()
    spy = """if True:
        import sys
        sys.addaudithook(lambda event, a: event == "open" and print("open", a[0], file=sys.stderr))
        from orchestrator.cli import main
        try: main()
        finally: print(*("loaded " + m + "." for m in sys.modules), file=sys.stderr)"""
    arguments = ["build", "-m", "tiny", "-t", "rtx", "--json"]
    done = subprocess.run([sys.executable, "-c", spy, *arguments], capture_output=True, text=True)
    [again] = json.loads(done.stdout)["builds"]
    assert (again["status"], again["engine"]) == ("cached", str(first.engine))
    assert "tiny.cfg" in done.stderr
    for unwanted in (
        "tiny.weights",
        "tiny.trt\n",
        "loaded numpy.",
        "loaded onnx.",
        "loaded paramiko.",
        "loaded orchestrator.remote.jobs.",
    ):
        assert unwanted not in done.stderr


def test_one_changed_byte_rebuilds_even_with_size_and_mtime_kept():
    build()
    weights = Path("tiny.weights")
    before = weights.stat()
    with weights.open("r+b") as stream:
        stream.seek(100)
        stream.write(bytes([weights.read_bytes()[100] ^ 1]))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    result = build()
    assert (result.status, result.reason) == ("built", "weights changed")


def test_each_option_rebuilds_says_why_and_names_its_variant():
    build()
    for options, reason, name in [
        ({"precision": "fp32"}, "precision fp16 to fp32", "tiny-fp32.trt"),
        ({"batch": 2}, "batch 1 to 2", "tiny-b2.trt"),
        ({"size": "96x64"}, "size 64 to 96x64", "tiny-96x64.trt"),
        ({"workspace": 100}, "workspace unset to 100", "tiny.trt"),
        ({"optimization_level": 1}, "optimization level unset to 1", "tiny.trt"),
    ]:
        result = build(**options)
        assert (result.status, result.reason, result.engine.name) == ("built", reason, name)
    assert build("tiny-96x64").status == "cached"
    assert build(force=True).reason == "--force was given"


def test_a_new_release_reports_the_older_recipe_and_builds_nothing(monkeypatch):
    build()
    monkeypatch.setattr("orchestrator.building.request.__version__", "99.0")
    result = build()
    assert result.status == "cached"
    assert "older recipe (converter)" in result.reason


def test_only_our_own_engine_of_the_same_model_is_replaced():
    engine = build().engine
    other = write_model(Path("other"), cfg=TINY_CFG.replace("leaky", "relu"), seed=1)
    with pytest.raises(orchestrator.InputError, match="built from another model"):
        build(other)
    with pytest.raises(orchestrator.InputError, match="would both be written"):
        orchestrator.build(["tiny", other], "rtx", out="fresh")
    engine.write_bytes(b"mine")
    with pytest.raises(orchestrator.InputError, match="changed since"):
        build()
    assert engine.read_bytes() == b"mine"
    assert build(force=True).manifest.engine.sha256 == sha256_of(engine)


def test_onnx_models_build_with_ranges_and_presets():
    ranged = build(write_classifier(Path("c.onnx")), shape=["x=1x3x8x8:2x3x16x16:4x3x32x32"])
    assert ranged.manifest.engine.tensors[0].shape == (-1, 3, -1, -1)
    detector = build(write_yolov8(Path("v8.onnx")), preset="yolov8")
    assert (detector.engine.name, detector.manifest.model.layout) == ("v8.engine", "yolov8")


def test_a_failed_build_shows_tensorrts_error_and_stops_no_other():
    """A vector times a batch of matrices is one of the faults that `check` does not predict."""
    text = "(float[4] x) => (float[2,1] product) { product = MatMul(x, w) }"
    write_onnx(Path("bad.onnx"), text, w=(2, 4, 1))
    outcome = orchestrate("build", "-t", "rtx", "-m", "bad.onnx", "-m", "tiny", "--json", expect=1)
    failed, built = outcome.json["builds"]
    assert (failed["status"], failed["engine"], built["status"]) == ("failed", None, "built")
    assert "product" in failed["reason"]
    assert "could not read the ONNX model" in outcome.stderr
    assert sorted(os.listdir("engines/rtx")) == ["tiny.trt", "tiny.trt.json"]


def test_the_store_can_be_listed_shown_verified_and_pruned(orchestrate_home):
    old, new = build(workspace=50), build()
    listed = orchestrate("engines", "list", "--json").json["engines"]
    assert [engine["key"] for engine in listed] == [new.manifest.key, old.manifest.key]
    assert "detections 1x224x1x1" in orchestrate("engines", "show", old.manifest.key[:8]).stdout
    assert "2 engines match" in orchestrate("engines", "show", "tiny", expect=2).stderr

    checks = orchestrator.verify(new.engine)
    assert (checks["integrity"].status, checks["accuracy"].status) == ("passed", "not_run")
    assert orchestrate("engines", "prune", "--json").json["removed"] == [old.manifest.key]

    Path(listed[0]["engine"]).write_bytes(b"rot")
    assert "is damaged: tiny.trt does not match" in orchestrate("engines", "list").stderr
    assert "integrity     failed" in orchestrate("engines", "verify", "tiny", expect=1).stdout
    assert "the stored engine is damaged" in build().reason


def test_eight_commands_at_once_build_each_engine_once():
    shutil.copy("tiny.cfg", "twin.cfg")
    write_model(Path(), "twin", seed=1)
    command = [sys.executable, "-m", "orchestrator", "build", "-t", "rtx", "--json", "-m"]
    running = [
        subprocess.Popen([*command, name], stdout=subprocess.PIPE) for name in ["tiny", "twin"] * 4
    ]
    statuses = [json.loads(process.communicate()[0])["builds"][0]["status"] for process in running]
    assert sorted(statuses) == ["built"] * 2 + ["cached"] * 6
    assert len(os.listdir("engines/rtx")) == 4
    assert {
        orchestrator.verify(f"engines/rtx/{n}.trt")["integrity"].status for n in ("tiny", "twin")
    } == {"passed"}
