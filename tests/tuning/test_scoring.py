"""Scores across input sizes, with each size's FP32 graph in place of its engine."""

from pathlib import Path

import orchestrator
from orchestrator.building.context import Context
from orchestrator.building.engine_io import EngineIO
from orchestrator.config.load import Config
from orchestrator.remote.transports.connections import Connections
from orchestrator.tuning.predictions import predictions
from orchestrator.tuning.scoring import Scorer
from orchestrator.tuning.validation import read_validation_set
from tests.support.onnx_models import write_onnx
from tests.support.shapes import SHAPES_CFG, shapes_pictures


def scores(model, sizes, **options):
    builds = (
        orchestrator.build(model, "xavier-nx", dry_run=True, size=s, **options) for s in sizes
    )
    variants = [EngineIO(build.plan) for (build,) in builds]
    data = read_validation_set(variants, Context(Config(), Connections()))
    outputs = [predictions(io, data.images, io.fp32_outputs(data.images)) for io in variants]
    return [Scorer(data).score(each) for each in outputs]


def test_labels_follow_each_sizes_letterbox_and_bad_pictures_are_left_out(project):
    folder = shapes_pictures(project / "labelled", 6)
    next(folder.glob("*.txt")).unlink()
    (folder / "broken.png").write_text("no picture")
    (project / "shapes.cfg").write_text(
        SHAPES_CFG.read_text().replace("[net]", "[net]\nletter_box=1")
    )
    weights = SHAPES_CFG.with_suffix(".weights")
    small, usual, wide = scores("shapes.cfg", [32, 128, "256x128"], labels=folder, weights=weights)
    assert small.value < 60 < 90 < min(usual.value, wide.value)
    assert (wide.against, wide.pictures) == ("labels", 5)


def test_outputs_of_another_shape_are_not_scored(project):
    model = write_onnx(Path("net.onnx"), "(float[1,3,H,W] x) => (float[1,3,H,W] y) {y = Tanh(x)}")
    samples = shapes_pictures(project / "samples", 2)
    wide, tall = scores(model, ["32x16", "16x32"], samples=samples, preprocessing={"scale": 0.01})
    assert wide.value == 100
    assert tall == "y has another shape at this size than at 32x16"
