import shutil

import numpy as np
import pytest

from builders import plugins
from builders.errors import JobError
from tests.builders.jobs import Job, make_model, node, random, reference
from tests.plugins.yolo import Head
from tests.support.data import ROOT

HEADS = {"coarse": Head(3, 2, 32, [10, 14, 23, 27], 3), "fine": Head(6, 4, 16, [5, 7], 9, 1.1)}
FEED = {"input": random(2, 14, 4, 6)}


def plugin_job(folder, version, heads=HEADS):
    job = Job(folder, version, toolkit=True)
    nodes = {
        "coarse": node("MaxPool", ["wide"], "coarse", kernel_shape=[2, 2], strides=[2, 2]),
        "fine": node("Tanh", ["input"], "fine"),
    }
    graph = [node("Conv", ["input", "w"], "wide"), *(nodes[name] for name in heads)]
    outputs = {name: [2, *head.shape] for name, head in heads.items()}
    job.model = make_model(
        graph, {"input": [2, 14, 4, 6]}, outputs, {"w": random(16, 14, 1, 1) / 4}
    )
    layers = [head.tail_layer(name) for name, head in heads.items()]
    job.use(job.model, tail={"output": "detections", "layers": layers})
    job.spec["plugins"] = ["yolo_layer"]
    job.feed(FEED)
    return job


@pytest.mark.parametrize(
    ("version", "names"),
    [
        ("6.0.1.10", ["coarse", "fine"]),
        ("8.5.2.2", ["fine", "coarse"]),
        ("10.3.0", ["fine"]),
        ("11.1.0.106", ["fine", "coarse"]),
    ],
)
def test_the_tail_joins_the_decoded_heads_as_the_only_output(tmp_path, version, names):
    job = plugin_job(tmp_path, version, {name: HEADS[name] for name in names})

    result = job.succeed(precision="fp16")

    raw = reference(job.model, FEED)
    rows = np.concatenate([HEADS[name].decode(raw[name]) for name in names], axis=1)
    assert [tensor["name"] for tensor in result["tensors"]] == ["input", "detections"]
    np.testing.assert_allclose(job.outputs()["detections"], rows.reshape(2, -1, 1, 1), atol=1e-4)


def test_the_engine_loads_only_with_its_library(tmp_path):
    job = plugin_job(tmp_path, "8.2.1.8")
    job.succeed()
    library = job.add("libyolo_layer.so", (job.out / "libyolo_layer.so").read_bytes())
    spec = {**job.engine_as_input(), "plugins": []}

    assert job.succeed(libraries=[library], **spec)["loaded"]
    assert "could not find plugin YoloLayer_TRT" in job.fail("loading", **spec)
    empty = job.add("libempty.so", (job.double.folder / "cuda" / "empty.so").read_bytes())
    assert "libempty.so registered no plugin" in job.fail("loading", libraries=[empty], **spec)
    junk = job.add("libjunk.so", b"junk")
    assert "libjunk.so cannot be loaded" in job.fail("loading", libraries=[junk], **spec)


def test_a_library_is_compiled_again_only_when_something_changed(tmp_path):
    job, code = plugin_job(tmp_path, "8.5.2.2"), tmp_path / "code"
    for name in ("builders", "orchestrate_runtime", "plugins"):
        shutil.copytree(ROOT / name, code / name)
    job.env.update(
        PYTHONPATH=f"{code}:{job.double.folder}", ORCHESTRATE_CACHE=str(tmp_path / "cache")
    )
    header = code / "plugins" / "yolo_layer" / "head.h"

    def compilations():
        job.succeed(feeds=[])
        return len(job.double.journal("compile"))

    assert (compilations(), compilations()) == (1, 1)
    next((tmp_path / "cache").rglob("*.so")).write_bytes(b"")
    assert compilations() == 2
    job.double.set(gpu="8.7")
    assert compilations() == 3
    header.write_text(header.read_text() + "\n")
    assert compilations() == 4
    (header.parent / "broken.cu").write_text("#error no such header\n")
    assert "no such header" in job.fail("compiling plugins")


def test_a_tail_without_its_plugin_is_refused(tmp_path):
    message = plugin_job(tmp_path, "8.5.2.2").fail("parsing", plugins=[])
    assert message == "No plugin YoloLayer_TRT, version 1, is registered."


def test_headers_of_another_tensorrt_are_not_used(tmp_path, monkeypatch):
    (tmp_path / "NvInferVersion.h").write_text("#define TRT_MAJOR_ENTERPRISE 10\n")
    monkeypatch.setenv("TENSORRT_INCLUDE_DIR", str(tmp_path))
    assert plugins.find_headers(10) == tmp_path
    with pytest.raises(JobError, match=r"headers of TensorRT 8.*set TENSORRT_INCLUDE_DIR"):
        plugins.find_headers(8)


@pytest.mark.parametrize(("release", "standard"), [("10.0", "c++14"), ("13.0", "c++17")])
def test_the_language_standard_suits_the_compiler(release, standard):
    flags = plugins.compiler_flags(
        f"Cuda compilation tools, release {release}, V{release}.88", (5, 3)
    )
    assert {f"-std={standard}", "-gencode=arch=compute_53,code=sm_53"} <= set(flags)
