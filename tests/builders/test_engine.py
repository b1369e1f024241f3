import numpy as np
import pytest
from onnx import TensorProto

from builders.tensors import load_tensors, save_tensors
from tests.builders.jobs import Job, classifier, make_model, node, random

FEED = {"input": random(1, 3, 8, 8)}


@pytest.mark.parametrize("version", ["7.1.3.0", "8.6.1", "11.1.0.106"])
def test_dynamic_shapes_follow_each_feed(tmp_path, version):
    job, model = Job(tmp_path, version), classifier(batch="N")
    feeds = [{"input": random(batch, 3, 8, 8)} for batch in (2, 4, 1)]
    job.use(model)
    job.feed(*feeds)
    bounds = {"min": [1, 3, 8, 8], "opt": [2, 3, 8, 8], "max": [4, 3, 8, 8]}

    result = job.succeed(profile={"input": bounds})

    assert result["tensors"][1]["shape"] == [-1, 5, 8, 8]
    job.assert_computes(model, *feeds)
    job.feed({"input": random(5, 3, 8, 8)})
    assert "outside the profile" in job.fail("running", **job.engine_as_input())


@pytest.mark.parametrize("version", ["8.5.2.2", "11.1.0.106"])
def test_outputs_may_be_sized_by_the_data(tmp_path, version):
    job = Job(tmp_path, version)
    outputs = {"file": (TensorProto.INT64, [2, "found"])}
    model = make_model(
        [node("NonZero", ["x"], "file")], {"x": (TensorProto.INT64, [2, 2])}, outputs
    )
    feeds = [{"x": np.array(x)} for x in ([[0, 7], [0, 0]], [[1, 2], [3, 4]], [[0, 0], [0, 0]])]
    job.use(model)
    job.feed(*feeds)

    result = job.succeed()

    job.assert_computes(model, *feeds)
    assert result["tensors"][0]["dtype"] == ("int32" if version == "8.5.2.2" else "int64")


def test_an_instance_norm_engine_finds_its_stock_plugin_when_only_loaded(tmp_path):
    job = Job(tmp_path, "7.2.1.6")
    nodes = [node("InstanceNormalization", ["x", "one", "one"], "y")]
    shape = [1, 1, 2, 2]
    job.use(make_model(nodes, {"x": shape}, {"y": shape}, {"one": np.ones(1, np.float32)}))
    job.succeed()

    result = job.succeed(measure_latency=True, **job.engine_as_input())

    assert (result["loaded"], result["latency_ms"]) == (True, None)
    assert len(job.double.builds()) == 1


def test_a_damaged_or_foreign_engine_fails_the_load_test(tmp_path):
    job = Job(tmp_path, "8.2.1.8")
    job.succeed()
    plan, spec = (job.out / "engine").read_bytes(), job.engine_as_input()
    job.double.set(gpu="8.7")
    assert "incompatible device" in job.fail("loading", **spec)
    job.double.set(gpu="7.2", version="8.2.4.2")
    assert "not compatible with this version" in job.fail("loading", **spec)
    job.add("engine", plan[:-1])
    assert "Magic tag does not match" in job.fail("loading", **spec)


@pytest.mark.parametrize(
    ("setting", "stage"), [("load_error", "loading"), ("run_error", "running")]
)
def test_a_failure_after_the_build_has_its_own_stage(tmp_path, setting, stage):
    job = Job(tmp_path, "6.0.1.10", **{setting: "Cuda Error: 700"})
    job.feed(FEED)
    assert job.fail(stage).endswith("\nCuda Error: 700")
    assert (job.out / "engine").exists()


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"picture": random(1, 3, 8, 8)}, "The engine's input input is not among ['picture']."),
        ({"input": random(1, 8, 8, 3)}, "takes input as [1, 3, 8, 8], and refuses [1, 8, 8, 3]."),
    ],
)
def test_a_feed_that_does_not_fit_is_refused(tmp_path, feed, message):
    job = Job(tmp_path, "8.5.2.2")
    job.feed(feed)
    assert message in job.fail("running")


@pytest.mark.parametrize("version", ["6.0.1.10", "7.1.3.0", "8.5.2.2", "11.1.0.106"])
def test_it_measures_the_engine_and_each_layer(tmp_path, version):
    job = Job(tmp_path, version)
    job.feed(FEED)

    result = job.succeed(measure_latency=True, time_layers=True)

    job.assert_computes(classifier(), FEED)
    assert min(result["latency_ms"]["median"], result["images_per_second"]) > 0
    # The double's activations take 3 MiB, and its nth layer n microseconds.
    assert (result["device_memory_mib"], result["cuda_graph"]) == (3, True)
    assert result["layer_times"][:2] == [["first", 0.001], ["relu", 0.002]]


def test_a_machine_without_a_gpu_says_so(tmp_path):
    job = Job(tmp_path, "8.5.2.2")
    job.env["CUDA_VISIBLE_DEVICES"] = ""
    assert "cuInit failed: no CUDA-capable device" in job.fail("starting")


def test_any_tensor_name_can_be_saved(tmp_path):
    arrays = {name: random(2) for name in ("file", "allow_pickle", "/head/Conv:0")}
    save_tensors(tmp_path / "outputs.npz", arrays)
    np.testing.assert_equal(load_tensors(str(tmp_path / "outputs.npz")), arrays)
