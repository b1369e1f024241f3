"""An engine is built only if it would differ. Otherwise it gets a new manifest."""

import json
import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator.cli.summaries import describe_manifest
from orchestrator.files import sha256_of
from orchestrator.options import Options
from orchestrator.quantisation.report import Int8Report
from orchestrator.store.engines import Store
from orchestrator.strategies import strategy_for
from orchestrator.strategies.base import EarlierBuild
from orchestrator.values import digest_of
from tests.support.darknet import write_weights
from tests.support.onnx_models import edit_onnx, stamp, write_classifier
from tests.support.requirements import require_rtx, slow
from tests.support.shapes import SHAPES_CFG, shapes_pictures


def build(model="tiny", target="gate", **options):
    [result] = orchestrator.build(model, target, **options)
    return result


def names(text="cat\ndog\n"):
    Path("tiny.names").write_text(text)
    return "tiny.names"


def edit_manifest(result, change):
    path = Store().root / "engines" / result.manifest.key / "manifest.json"
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))


def as_the_previous_version_wrote(result):
    edit_manifest(result, lambda m: (m.pop("reused"), m["model"].pop("onnx_network")))
    shutil.rmtree(Store().root / "digests")


def test_new_names_get_the_same_engine_with_a_new_manifest(board):
    first = build(names=names())
    as_the_previous_version_wrote(first)
    planned = build(names=names("cat\ndig\n"), dry_run=True)
    assert (
        planned.reason == f"the engine of {first.manifest.key[:12]} would be reused: names changed"
    )
    assert len(Store().entries()) == 1

    result = build(names="tiny.names", detach=True)
    old, new = first.manifest, result.manifest
    assert (result.status, result.reason) == ("cached", planned.reason.replace("would be", "was"))
    assert (new.model.class_names, new.key) == (("cat", "dig"), digest_of(new.identity))
    assert (new.engine, new.build, new.checks) == (old.engine, old.build, old.checks)
    assert (new.reused.key, new.built, new.reused.checks_repeated) == (old.key, old.created, ())
    assert sha256_of(result.engine) == old.engine.sha256
    assert f"the engine of {old.key[:12]}" in "".join(describe_manifest(new, result.engine))

    for text in ("cat\ndig\n", "cat\ndog\n"):
        assert build(names=names(text)).reason is None
    assert "has 1 names, but tiny has 2" in build(names=names("cat\n")).reason
    assert (len(board.double.builds()), len(board.double.journal("load"))) == (1, 1)


@slow
def test_the_runner_and_generation_are_reused_only_if_they_built_it(board):
    first = build()
    for options in ({"runner": "native"}, {"generation": "trt8"}):
        assert "would be reused" in build(**options, dry_run=True).reason
    edit_manifest(first, lambda manifest: manifest["build"].update(runner="docker"))
    assert build(runner="native", dry_run=True).reason == "runner unset to native"
    assert (build(generation="trt8").status, len(board.double.builds())) == ("cached", 1)


@slow
def test_what_could_differ_or_is_damaged_or_forced_is_not_reused(board):
    def is_reused(**options):
        return "reused" in build(names=names(), dry_run=True, **options).reason

    first = build()
    assert is_reused()
    assert not any(is_reused(**o) for o in ({"force": True}, {"workspace": 99}, {"batch": 2}))
    write_weights(Path("tiny.cfg"), seed=1)
    assert not is_reused()
    write_weights(Path("tiny.cfg"))
    board.flash("5.0.2")
    assert not is_reused()
    board.flash("5.1.2")
    assert is_reused()
    Store().get(first.manifest.key).engine.write_bytes(b"decayed")
    assert not is_reused()


@slow
def test_a_damaged_entry_is_mended_from_another_and_no_gpu_needs_no_run(project):
    require_rtx()
    first = build(target="rtx")
    second = build(target="rtx", samples=shapes_pictures(Path("samples"), 1))
    assert (second.status, second.manifest.check("detections").status) == ("cached", "not_run")
    Store().get(first.manifest.key).engine.write_bytes(b"decayed")
    assert build(target="rtx").manifest.reused.key == second.manifest.key


def test_onnx_metadata_is_no_reason_to_build(board):
    stamp(model := write_classifier(Path("c.onnx"), "1,3,8,8"), "Monday")
    first = build(model)
    shutil.rmtree(Store().root / "digests")
    stamp(model, "Tuesday")
    edit_onnx(model, lambda proto: setattr(proto, "producer_version", "2.9"))
    result = build(model)
    assert result.reason.endswith("was reused: ONNX metadata changed")
    assert result.manifest.model.files["onnx"].sha256 == sha256_of(model)
    assert result.manifest.engine == first.manifest.engine
    edit_onnx(model, lambda proto: setattr(proto.graph.node[1], "op_type", "Tanh"))
    assert build(model, dry_run=True).reason == "onnx changed"


@slow
def test_an_onnx_entry_of_the_previous_version_is_reused_only_with_proof(board):
    stamp(model := write_classifier(Path("c.onnx"), "1,3,8,8"), "Monday")
    as_the_previous_version_wrote(build(model))
    stamp(model, "Friday")
    assert build(model, dry_run=True).reason == "onnx changed"

    stamp(model, "Monday")
    stamp(copy := shutil.copy(model, "copy.onnx"), "Sunday")
    assert "would be reused" in build(copy, dry_run=True).reason  # The old file is still there.
    stamp(model, "Friday")
    assert "would be reused" in build(model, dry_run=True).reason  # It has been seen since.


@slow
def test_new_samples_are_run_and_judged(board):
    first, samples = build(SHAPES_CFG), shapes_pictures(Path("samples"), 3)
    board.double.set(wrong_outputs=0.2)
    failed = build(SHAPES_CFG, samples=samples)
    assert (failed.status, len(Store().entries())) == ("failed", 1)
    assert "failed verification" in failed.reason
    assert orchestrator.read_manifest(f"{first.engine}.json") == first.manifest

    board.double.set(wrong_outputs=None)
    result = build(SHAPES_CFG, samples=samples, detach=True)
    assert result.reason.endswith("was reused and checked again: samples added")
    detections, reused = result.manifest.check("detections"), result.manifest.reused
    assert (detections.status, detections.figures["pictures"]) == ("passed", 3)
    assert ("detections" in reused.checks_repeated, reused.checked_on) == (True, "gate")
    assert len(board.double.builds()) == 1
    assert build(SHAPES_CFG, samples=samples, force=True).manifest.reused is None


@pytest.mark.parametrize(
    ("drop", "options", "changed", "expected"),
    [
        (0.8, {"max_drop": 2}, "max_drop", "keep"),
        (0.8, {"max_drop": 0.8}, "max_drop", "keep"),
        (0.8, {"max_drop": 0.5}, "max_drop", "build"),
        (None, {"max_drop": 2}, "max_drop", "keep"),
        (None, {"max_drop": 0.5}, "max_drop", "build"),
        (0.8, {"labels": "samples"}, "names", "keep"),
        (0.8, {"labels": "coco.json"}, "names", "run"),
        (0.8, {"labels": "samples"}, "labels", "run"),
        (0.8, {}, "samples", "run"),
        (0.8, {"calib": "user.cache"}, "tolerance", "run"),
        (0.8, {"samples": "calib"}, "samples", "build"),
        (0.8, {"samples": None}, "samples", "build"),
        (0.8, {"calib": "user.cache"}, "samples", "build"),
        (0.8, {"samples": None, "labels": "calib"}, "labels", "build"),
    ],
)
def test_what_int8_can_carry_over(project, drop, options, changed, expected):
    shapes_pictures(Path("calib"), 1), shapes_pictures(Path("samples"), 1, seed=2)
    accuracy = drop and {"measure": "mAP", "pictures": 1, "fp32": 99, "int8": 98, "drop": drop}
    report = Int8Report(
        status="passed" if drop else "not_run",
        accuracy=accuracy,
        max_drop=1,
        builds=1,
        calibration={"key": "k", "source": "tensorrt", "pictures": 1, "reused": False},
    )
    earlier = EarlierBuild({"int8": report.as_check()}, {"calib", "samples"}, {changed}, True)
    asked = Options(**{"precision": "int8", "calib": "calib", "samples": "samples"} | options)
    found = strategy_for(asked).carry_over(earlier, sha256_of)
    assert ("build" if not found else "run" if found.needs_run else "keep") == expected


@slow
def test_int8_is_reused_within_its_budget_and_judged_on_new_samples(board):
    def int8(samples, **options):
        return build(SHAPES_CFG, precision="int8", calib="calib", samples=samples, **options)

    for seed, (folder, count) in enumerate({"calib": 10, "a": 2, "b": 3, "c": 4}.items()):
        shapes_pictures(Path(folder), count, seed)
    (Path("a") / "cut.png").write_text("no")
    assert "cut.png" in " ".join(int8("a").manifest.warnings)
    figures = int8("a", max_drop=5).manifest.check("int8").figures
    assert (figures["max_drop"], "budget of 5" in figures["summary"]) == (5, True)

    manifest = int8("b").manifest
    assert manifest.check("int8").figures["accuracy"]["pictures"] == 3
    assert "int8" in manifest.reused.checks_repeated
    assert "cut.png" not in " ".join(manifest.warnings)
    assert ["on 3 pictures" in text for text in manifest.warnings if "too small" in text] == [True]
    assert len(board.double.builds()) == 1

    # More pinned layers might pass, so a failed gate is not the last word.
    board.double.set(wrong_outputs=0.05)
    result = int8("c")
    assert (result.status, len(board.double.builds()) > 1) == ("failed", True)
    assert "INT8 loses more accuracy" in result.reason


@slow
def test_int8_is_built_if_the_old_samples_were_kept_out_of_its_calibration(board):
    shapes_pictures(Path("calib"), 10)
    for samples in (shapes_pictures(Path("a"), 3), shapes_pictures(Path("b"), 3, seed=2)):
        result = build(SHAPES_CFG, precision="int8", calib="calib", samples=samples)
        assert result.status == "built"
