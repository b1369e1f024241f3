import subprocess
import sys

import cv2

from orchestrator.events import SILENT
from orchestrator.files import sha256_of
from orchestrator.graph.reference import Reference
from orchestrator.options import Options
from orchestrator.quantisation.dataset import read_dataset
from tests.support.requirements import require_rtx
from tests.support.shapes import SHAPES_CFG, shapes_model, shapes_pictures


def test_the_weights_are_small_and_trained(tmp_path):
    model = shapes_model()
    assert sum(path.stat().st_size for path in model.files.values()) < 500_000
    labelled = shapes_pictures(tmp_path / "labelled", 50, seed=2)
    options = Options(calib=shapes_pictures(tmp_path / "calib", 1), labels=labelled)
    data = read_dataset(model, model.reference(), options, sha256_of, SILENT)
    outputs = list(data.batcher.run(Reference(model.reference()), data.validation))
    accuracy = data.accuracy(data.validation, outputs, outputs)
    assert accuracy.fp32 > 98
    assert accuracy.figures["mAP@0.5:0.95"].fp32 > 90


def test_a_seed_decides_the_pictures(tmp_path):
    first, again, other = (
        sha256_of(shapes_pictures(tmp_path / name, 1, seed) / "00000.png")
        for name, seed in (("a", 1), ("b", 1), ("c", 2))
    )
    assert first == again != other


def test_the_demo_builds_draws_and_says_what_ran(tmp_path):
    require_rtx()
    command = [sys.executable, SHAPES_CFG.with_name("demo.py"), "--target", "rtx"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "has 6 shapes" in output
    assert "shapes.png: 6 found" in output
    assert "Computed by onnxruntime" in output
    assert "this engine has not been run, as it was built with no GPU" in output
    assert cv2.imread(str(tmp_path / "engines/demo/drawn/shapes.png")).shape[1] == 640
    assert list(tmp_path.glob("engines/demo/**/shapes.trt"))
