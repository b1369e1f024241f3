"""The library as a build drives it, with a simulation standing in for the engine."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from orchestrator.capabilities import capabilities_of
from orchestrator.errors import Blocked, BuildFailed, InputError
from orchestrator.graph.topology import Topology
from orchestrator.options import Options, Preprocessing
from orchestrator.quantisation.calibration import format_cache, read_cache
from orchestrator.quantisation.dataset import check_int8
from orchestrator.quantisation.layers import find_layers, needed_scales
from orchestrator.quantisation.ranges import measure_scales
from orchestrator.quantisation.simulation import Simulation
from orchestrator.strategies.base import BuildInputs
from orchestrator.strategies.int8 import Int8Strategy
from tests.support.shapes import SHAPES_CFG, shapes_model, shapes_pictures

TRT7, TRT8, RTX = (
    capabilities_of("7.1.3"),
    capabilities_of("8.5.2"),
    capabilities_of("1.7", rtx=True),
)
HEADS = ("020_convolutional", "027_convolutional")


@pytest.fixture(scope="module")
def calib(tmp_path_factory):
    return shapes_pictures(tmp_path_factory.mktemp("calib"), 40)


@pytest.fixture(scope="module")
def scales(calib):
    graph = shapes_model().reference()
    batches = shapes_model().batcher(graph).batches(sorted(calib.glob("*.png")))
    return measure_scales(graph, needed_scales(find_layers(Topology(graph))), batches)


@pytest.fixture
def start(tmp_path, tmp_path_factory):
    store = tmp_path / "store"

    def start(tensorrt=TRT8, model=None, **options):
        model, options = model or shapes_model(), Options(precision="int8", **options)
        route, scratch = model.route(tensorrt, options), tmp_path_factory.mktemp("scratch")
        inputs = BuildInputs(model, route, model.graph(route), scratch, store)
        return Int8Strategy(options).start(inputs)

    return start


def finish(build, attempt, scales, out):
    """Judge what an engine calibrated to `scales` would give."""
    (out / "calibration.cache").write_text(format_cache(scales, (8, 5, 2)))
    simulation = Simulation(attempt.graph, scales, rounds_outputs=True)
    engine = simulation.with_int8(set(simulation.layers) - set(attempt.fp16_tensors))
    return build.judge(attempt, out, (engine(dict(np.load(f))) for f in build.feeds()), None)


def test_one_device_calibrates_for_all(start, calib, scales, tmp_path):
    build = start(calib=calib, max_drop=5)
    attempt = build.first()
    pixels = np.load(attempt.inputs["calibration.npy"])
    assert (pixels.shape, pixels.dtype) == ((28, 3, 128, 128), np.uint8)
    assert attempt.fp16_tensors == list(HEADS)
    assert len(attempt.int8_tensors) == 12  # Nor the first, which has three channels.
    report = finish(build, attempt, scales, tmp_path)
    assert (report.status, report.judged_on) == ("passed", "engine")
    assert not report.calibration.reused

    other = start(
        TRT7, calib=shutil.copytree(calib, tmp_path / "moved"), max_drop=5, decode="plugin"
    )
    attempt = other.first()
    assert attempt.calibration == {"cache": "in/calibration.cache"}
    assert attempt.inputs["calibration.cache"].read_text().startswith("TRT-7103-")
    assert scales.items() <= read_cache(attempt.inputs["calibration.cache"]).items()
    assert other.judge(attempt, tmp_path, None, None).status == "not_run"


def test_a_stale_or_damaged_calibration_is_never_used(start, scales, tmp_path):
    few = shapes_pictures(tmp_path / "few", 2)
    weights = shutil.copy(SHAPES_CFG.with_suffix(".weights"), tmp_path / "other.weights")
    with weights.open("r+b") as stream:
        stream.seek(20)
        stream.write(b"\x01")

    def calibrates(**changes):
        return "pixels" in start(**{"calib": few} | changes).first().calibration

    build = start(calib=few)
    key = finish(build, build.first(), scales, tmp_path).calibration.key
    assert not calibrates()
    assert not calibrates(model=shapes_model(batch=2))
    assert calibrates(model=shapes_model(weights=weights))
    assert calibrates(model=shapes_model(size="160"))
    assert calibrates(model=shapes_model(preprocessing=Preprocessing(color="bgr", scale=1 / 255)))
    assert calibrates(calib=shapes_pictures(tmp_path / "others", 2, seed=9))
    stored = tmp_path / "store" / "calibration" / key / "tensorrt.cache"
    stored.write_text(stored.read_text()[:200])
    assert calibrates()


def test_the_second_build_holds_the_layer_that_real_calibration_spoilt(
    start, calib, scales, tmp_path
):
    spoilt = scales | {"003_convolutional": scales["003_convolutional"] * 300}
    build = start(calib=calib, max_drop=5)
    first = build.first()
    report = finish(build, first, spoilt, tmp_path)
    assert report.status == "failed"

    second = build.retry(first, report)
    assert second.fp16_layers == (*HEADS, "003_convolutional")
    assert "cache" in second.calibration
    assert second.id != first.id
    report = finish(build, second, spoilt, tmp_path)
    assert (report.status, report.builds) == ("passed", 2)
    assert start(TRT7, calib=calib, max_drop=5).first().fp16_layers == second.fp16_layers
    with pytest.raises(BuildFailed, match="--max-drop"):
        build.retry(second, report)


def test_a_users_cache_has_its_sensitive_layers_found_before_any_build(
    start, calib, scales, tmp_path
):
    cache = tmp_path / "user.cache"
    cache.write_text(format_cache(scales | {"002_convolutional": 50.0}, (7, 1, 3)))
    attempt = start(calib=cache, samples=calib, max_drop=5).first()
    assert attempt.fp16_layers == (*HEADS, "002_convolutional")
    assert "002_convolutional_lrelu" in attempt.fp16_tensors


def test_a_cache_alone_gives_qdq_and_no_verdict(start, scales, tmp_path):
    cache = tmp_path / "user.cache"
    cache.write_text(format_cache(scales, (7, 1, 3)))
    build = start(RTX, calib=cache)
    report = build.judge(build.first(), tmp_path, None, None)
    assert (report.status, report.int8_share, build.feeds()) == ("not_run", 1, [])
    assert "--samples" in report.summary
    cache.write_text(format_cache({"input": 1.0}, (7, 1, 3)))
    with pytest.raises(InputError, match="does not cover"):
        check_int8(shapes_model(), Options(calib=cache))


def test_batches_are_filled_up_and_each_picture_counts_once(start, calib, tmp_path):
    build = start(RTX, shapes_model(batch=3), calib=calib, labels=calib, max_drop=5)
    report = build.judge(build.first(), tmp_path, None, None)
    assert [np.load(feed)["input"].shape for feed in build.feeds()] == [(3, 3, 128, 128)] * 3
    assert (report.accuracy.pictures, report.accuracy.measure) == (8, "mAP@0.5")
    assert report.accuracy.int8 > 95


def test_what_cannot_be_calibrated_is_blocked(start, calib):
    with pytest.raises(Blocked, match="needs calibration data"):
        start()
    with pytest.raises(Blocked, match="declares no preprocessing"):
        start(model=replace(shapes_model(), preprocessing=None), calib=calib)
