"""`compare` on a stand-in Jetson, whose engines compute FP32's results at every precision."""

import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator.errors import InputError
from tests.support.cli import orchestrate
from tests.support.darknet import write_model
from tests.support.onnx_models import write_classifier
from tests.support.requirements import require_rtx
from tests.support.shapes import SHAPES_CFG, shapes_pictures


def by_name(result):
    return {row.variant.name: row for row in result.variants}


def test_each_engine_is_scored_on_its_own_outputs_and_timed_under_todays_settings(board):
    shapes_pictures(Path("calib"), 6, seed=2)
    shapes_pictures(Path("labelled"), 5)
    arguments = ["compare", "-m", SHAPES_CFG, "-t", "gate", "--precision", "fp32"]
    arguments += ["--calib", "calib", "--labels", "labelled", "--max-drop", "2"]
    variants = ["--precision", "int8", "--dla", "none", "--dla", "0", "--dla-exact"]
    first = orchestrate(*arguments, *variants, "--json", "--html", "out/page.html")

    rows = {row["name"]: row for row in first.json["variants"]}
    statuses = {"fp32": "built", "int8": "built", "fp32-dla0": "blocked", "int8-dla0": "built"}
    assert {name: row["status"] for name, row in rows.items()} == statuses
    blocked = rows.pop("fp32-dla0")
    assert blocked["reason"] == "A DLA does not run FP32."
    assert (blocked["latency_ms"], blocked["accuracy"], blocked["key"]) == (None, None, None)
    for row in rows.values():
        assert min(row["latency_ms"], row["images_per_second"]) > 0
        assert (row["accuracy"]["against"], row["accuracy"]["pictures"]) == ("labels", 5)
        assert row["accuracy"]["value"] > 95
    assert first.json["power"] == {"mode": "MAXN", "clocks_fixed": False}
    assert not [line for line in first.stderr.splitlines() if "warning" in line and "fp32" in line]
    assert {each.key for each in orchestrator.engines()} == {row["key"] for row in rows.values()}
    assert not Path("engines").exists()
    assert Path(first.json["html"]).read_text().count('class="point"') == 2 * len(rows)

    builds = len(board.double.builds())
    board.system.fix_clocks()
    board.double.set(wrong_outputs=0.3)
    again = orchestrate(*arguments)
    heading, line = (text.split() for text in again.stdout.splitlines()[1:3])
    assert (line[:2], len(board.double.builds())) == (["fp32", "cached"], builds)
    assert heading[-4] == "MAP@0.5"
    assert float(line[-5]) < 10
    assert "Power mode MAXN; the GPU's clock was fixed." in again.stdout
    assert "warning" not in again.stderr


def test_sizes_are_scored_against_one_reference_whatever_their_letterbox(board):
    Path("shapes.cfg").write_text(SHAPES_CFG.read_text().replace("[net]", "[net]\nletter_box=1"))
    shutil.copy(SHAPES_CFG.with_suffix(".weights"), ".")
    samples = shapes_pictures(Path("samples"), 5)
    sizes = ["128", "256x128", "100"]
    result = orchestrator.compare(
        "shapes.cfg", "gate", precision="fp16", size=sizes, samples=samples
    )

    rows = by_name(result)
    assert "[route] joins" in rows.pop("fp16-100").error.cause
    assert {row.accuracy.reference_size for row in rows.values()} == {"256x128"}
    assert rows["fp16-256x128"].accuracy.value == 100
    assert rows["fp16-128"].accuracy.value > 90  # The same pixels, with no borders beside them.
    assert result.exit_code == 0


def test_int8_is_never_scored_on_its_calibration_images(board):
    frames = shapes_pictures(Path("frames"), 10)
    model = write_classifier(Path("net.onnx"), "1,3,32,32")
    result = orchestrator.compare(
        model, "gate", precision="int8", preset="imagenet", calib=frames, samples=frames
    )
    (row,) = result.variants
    assert (row.accuracy.measure, row.accuracy.value) == ("top-1 agreement with FP32", 100)
    assert (row.accuracy.pictures, row.accuracy.held_out) == (2, True)
    assert row.manifest.calibration["pictures"] <= 8


def test_what_was_not_measured_is_said_and_a_failure_stops_no_other_variant(board):
    write_model(Path())
    arguments = ["compare", "-m", "tiny", "-t", "gate", "--precision", "int8"]
    done = orchestrate(*arguments, "--precision", "fp16")
    assert "int8     blocked  INT8 needs calibration data." in done.stdout
    assert "Accuracy was not measured: no pictures were given with --samples." in done.stdout

    board.double.set(run_error="out of luck")
    result = orchestrator.compare("tiny", "gate", precision=["int8", "fp16"])
    rows = [(row.status, row.latency_ms) for row in result.variants]
    assert (rows, result.exit_code) == ([("blocked", None), ("failed", None)], 1)


def test_a_target_with_no_gpu_gives_no_figures(project):
    require_rtx()
    write_model(project)
    Path("orchestrate.toml").write_text('[models.m]\nsource = "tiny"\ndla = 0\ndla_exact = true\n')
    result = orchestrator.compare("m", "rtx", precision="fp16", dla="none")
    (built,) = result.variants
    (blocked,) = orchestrator.compare("m", "rtx", precision="fp16").variants
    assert (built.status, built.latency_ms, built.device_memory_mib) == ("built", None, None)
    assert "has no DLA" in blocked.error.cause
    assert result.notes == ("Nothing was measured: this target builds with no GPU.",)


def test_wrong_labels_are_refused_before_any_build(board):
    samples = shapes_pictures(Path("samples"), 2)
    next(samples.glob("*.txt")).write_text("7 0.5 0.5 0.2 0.2\n")
    with pytest.raises(InputError, match="class 7"):
        orchestrator.compare(SHAPES_CFG, "gate", labels=samples)
    assert not board.double.builds()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"dla": "gpu"}, "--dla is 'gpu'"),
        ({"precision": ["fp16", "fp8"]}, "--precision"),
        ({"size": "big"}, "--size"),
        ({"html": "tiny.cfg"}, "--html cannot write"),
        ({"html": "tiny.cfg/page.html"}, "not a writable folder"),
        ({"weights": "absent.weights"}, "absent.weights"),
    ],
)
def test_bad_input_is_refused(project, arguments, cause):
    write_model(project)
    with pytest.raises(InputError, match=cause):
        orchestrator.compare("tiny", "local", **arguments)


def test_end_to_end_variants_are_scored_on_their_final_boxes(board):
    labelled = shapes_pictures(Path("labelled"), 4)
    options = {"end_to_end": True, "frame": "256x192", "samples": labelled, "labels": labelled}
    result = orchestrator.compare(SHAPES_CFG, "gate", precision="fp16", size=[32, 128], **options)
    small, usual = (row.accuracy.value for row in result.variants)
    assert small < 90 < usual
