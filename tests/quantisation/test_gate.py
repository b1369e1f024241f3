"""What the accuracy gate warns of: after a build, from the store, and under a new budget."""

import json
from pathlib import Path

import pytest

import orchestrator
from orchestrator.cli.summaries import describe_builds, describe_manifest
from orchestrator.heads.metrics import Accuracy, Metric
from orchestrator.quantisation.gate import NO_IMAGES, NO_OBJECTS, GateResult, gate_warnings
from orchestrator.store.engines import Store
from orchestrator.values import Check
from tests.support.requirements import require_rtx
from tests.support.shapes import SHAPES_CFG, shapes_pictures


def warnings(pictures=500, objects=None, budget=1, figures=()):
    accuracy = Accuracy(
        measure="m",
        pictures=pictures,
        objects=objects,
        fp32=90,
        int8=90,
        drop=0,
        figures=dict(figures),
    )
    return GateResult(status="passed", accuracy=accuracy, max_drop=budget).warnings


@pytest.mark.parametrize("name", ["mAP@0.5:0.95", "mask mAP@0.5:0.95"])
def test_a_stricter_measure_warns_beyond_the_budget(name):
    figures = {name: Metric.of(80, 77.5), "another": Metric.of(80, 10)}
    [warning] = warnings(figures=figures)
    assert warning.startswith(f"{name} falls by 2.50 points in INT8, against a budget of 1.")
    assert warnings(figures=figures, budget=2.5) == []


@pytest.mark.parametrize(
    ("pictures", "objects", "budget", "enough", "step"),
    [
        (6, None, 1, 100, 16.67),
        (99, None, 1, 100, 1.02),
        (100, None, 0.5, 200, 1),
        (6, 24, 1, 25, 4.17),
        (400, 40, 1, 1000, 2.5),
        (6, 600, 1, 10, 1.67),
    ],
)
def test_a_small_set_warns_and_both_remedies_work(pictures, objects, budget, enough, step):
    [warning] = warnings(pictures, objects, budget)
    looser = f", or raise --max-drop to {step}" if step <= 10 else ""
    assert warning.endswith(f" {enough} or more such pictures{looser}.")
    assert warnings(enough, objects and objects * enough // pictures, budget) == []
    assert warnings(pictures, objects, step) == []


def test_no_set_resolves_a_budget_of_zero():
    [warning] = warnings(budget=0)
    assert warning.endswith("points. Raise --max-drop to 0.2.")


@pytest.mark.parametrize("reason", [NO_IMAGES, NO_OBJECTS])
def test_a_gate_that_did_not_run_has_a_remedy(reason):
    [warning] = gate_warnings(Check(status="not_run", reason=reason, figures={"max_drop": 1}))
    assert "did not run" in warning
    assert "Give --samples" in warning


def test_a_check_that_is_not_a_gates_has_no_warnings():
    assert gate_warnings(Check.not_run("the manifest does not have that check")) == []


def test_the_warnings_follow_a_stored_engine(tmp_path, monkeypatch):
    require_rtx()
    monkeypatch.chdir(tmp_path)
    calib, six = shapes_pictures(Path("calib"), 8), shapes_pictures(Path("six"), 6, seed=2)
    objects = sum(len(path.read_text().splitlines()) for path in six.glob("*.txt"))

    def build(**options):
        [result] = orchestrator.build(
            SHAPES_CFG, "rtx", precision="int8", calib=calib, labels=six, **options
        )
        return result

    def too_small(lines):
        return [line for line in lines if "too small" in line]

    built = build()
    [warning] = too_small(built.manifest.warnings)
    assert f"budget of 1: on 6 pictures with {objects} objects" in warning
    for lines in (describe_builds([built]), describe_manifest(built.manifest, built.engine)):
        assert too_small(lines) == [f"  warning       {warning}"]

    loose = build(max_drop=20)
    assert loose.manifest.reused
    assert too_small([*loose.manifest.warnings, *describe_builds([loose])]) == []
    assert any("500 or more" in text for text in loose.manifest.warnings)
    [warning] = too_small(build(max_drop=2).manifest.warnings)
    assert "budget of 2" in warning

    # As earlier versions wrote it.
    path = Store().root / "engines" / built.manifest.key / "manifest.json"
    manifest = json.loads(path.read_text()) | {"warnings": []}
    figures = manifest["checks"]["int8"]["figures"]
    del figures["warnings"], figures["accuracy"]["objects"]
    path.write_text(json.dumps(manifest))
    cached = build()
    assert cached.status == "cached"
    [line] = too_small(describe_builds([cached]))
    assert "on 6 pictures, accuracy" in line
