"""The first release's build keys. A changed key would rebuild every fleet."""

import json
from pathlib import Path

import pytest

import orchestrator
from orchestrator.config.load import load_config
from orchestrator.formats.lookup import find_models
from orchestrator.store.engines import Store
from orchestrator.store.identity import identify
from orchestrator.values import digest_of
from tests.compatibility.scenarios import Session
from tests.compatibility.snapshots import PROJECT, frozen
from tests.rigs.jetson import Jetson

XAVIER = {
    "device": "p3668-0000",
    "compute_capability": "7.2",
    "tensorrt": "8.5.2",
    "cuda": "11.4",
    "cudnn": "8.6.0",
    "l4t": "35.4.1",
}
RTX = {"device": "any", "compute_capability": "8.6", "tensorrt": "rtx-1.7.1.116"}
INT8 = {"precision": "int8", "calib": "calib"}

CASES = {
    "darknet": ("tiny.cfg", {}),
    "caffe": ("net.prototxt", {}),
    "ssd": ("ssd.pb", {}),
    "modnet": ("modnet", {}),
    "onnx": ("static.onnx", {}),
    "onnx with external data": ("external.onnx", {}),
    "a fingerprint with gaps": ("tiny.cfg", {"fingerprint": RTX}),
    "a [models] table": ("people", {}),
    "a [models] table overridden": ("people", {"workspace": 256}),
    "a size in the name": ("tiny-96", {}),
    "darknet size": ("tiny.cfg", {"size": "96x64"}),
    "caffe size": ("net.prototxt", {"size": "16x12"}),
    "ssd size": ("ssd.pb", {"size": "16"}),
    "modnet size": ("modnet", {"size": "64x32"}),
    "onnx size": ("dynamic.onnx", {"size": "16x8"}),
    "darknet batch": ("tiny.cfg", {"batch": 2}),
    "caffe batch": ("net.prototxt", {"batch": 4}),
    "onnx batch": ("dynamic.onnx", {"size": "16x8", "batch": 4}),
    "one shape": ("dynamic.onnx", {"shape": "input=2x3x8x8"}),
    "a range of shapes": ("dynamic.onnx", {"shape": "input=1x3x8x8:2x3x16x16:4x3x32x32"}),
    "weights": ("tiny.cfg", {"weights": "retrained.weights"}),
    "names": ("tiny.cfg", {"names": "tiny.names"}),
    "preset": ("static.onnx", {"preset": "imagenet"}),
    "a preset overridden by a default": (
        "static.onnx",
        {"preset": "imagenet", "preprocessing": {"resize": "stretch"}},
    ),
    "preprocessing": ("tiny.cfg", {"preprocessing": {"color": "bgr", "mean": 104}}),
    "all preprocessing": (
        "net.prototxt",
        {
            "preprocessing": {
                "resize": "crop",
                "color": "rgb",
                "mean": [1, 2, 3],
                "scale": [0.5, 0.25, 1],
                "axes": "nchw",
                "fill": 0,
                "crop_fraction": 0.9,
            }
        },
    ),
    "layout": ("net.prototxt", {"layout": "classes"}),
    "pipeline_config": ("ssd.pb", {"pipeline_config": "pets.pbtxt"}),
    "raw_outputs": ("ssd.pb", {"raw_outputs": True}),
    "fp32": ("tiny.cfg", {"precision": "fp32"}),
    "dla 0": ("tiny.cfg", {"dla": 0}),
    "dla 1": ("tiny.cfg", {"dla": 1}),
    "dla_strict": ("net.prototxt", {"dla": 0, "dla_strict": True}),
    "samples": ("tiny.cfg", {"samples": "samples"}),
    "int8": ("tiny.cfg", INT8),
    "int8 cache": ("tiny.cfg", {**INT8, "calib": "tiny.cache"}),
    "int8 samples": ("tiny.cfg", {**INT8, "samples": "samples"}),
    "int8 max_drop": ("tiny.cfg", {**INT8, "max_drop": 2}),
    "int8 darknet labels": (
        "tiny.cfg",
        {**INT8, "samples": "samples", "labels": "labels", "max_drop": 0.5},
    ),
    "int8 coco labels": ("tiny.cfg", {**INT8, "samples": "samples", "labels": "labels.json"}),
    "int8 labels beside samples": ("tiny.cfg", {**INT8, "labels": "labelled"}),
    "int8 labels beside calib": ("tiny.cfg", {**INT8, "calib": "labelled", "labels": "labelled"}),
    "route": ("net.prototxt", {"route": "onnx"}),
    "decode": ("tiny.cfg", {"decode": "plugin"}),
    "the usual decode, asked for": ("tiny.cfg", {"decode": "graph"}),
    "generation": ("tiny.cfg", {"generation": "trt8"}),
    "image": ("tiny.cfg", {"image": "registry.example/builder:1"}),
    "runner": ("tiny.cfg", {"runner": "native"}),
    "workspace": ("tiny.cfg", {"workspace": 512}),
    "optimization_level": ("tiny.cfg", {"optimization_level": 0}),
    "tactic_sources": ("tiny.cfg", {"tactic_sources": "cublas,cudnn"}),
    "no tactic_sources": ("tiny.cfg", {"tactic_sources": "none"}),
}
# Other ways to ask for a case above.
SAME_AS = [
    ("darknet", "tiny", {}),
    ("darknet", "tiny.cfg", {"precision": "fp16", "size": "64", "batch": 1, "dla_strict": False}),
    ("darknet", "tiny.cfg", {"weights": "tiny.weights"}),
    ("darknet", "tiny.cfg", {"calib": "calib", "labels": "labelled", "max_drop": 5}),
    ("ssd", "ssd.pb", {"via": "gpu-box"}),
    ("darknet size", "tiny-96x64", {}),
    ("onnx size", "dynamic.onnx", {"shape": "input=1x3x8x16"}),
    ("int8", "tiny.cfg", {**INT8, "max_drop": 1}),
    ("tactic_sources", "tiny.cfg", {"tactic_sources": ["CUDNN", "cublas"]}),
]


def key_of(model, fingerprint=XAVIER, **options):
    """The only user of internals. Paths start at the working folder."""
    fingerprint = orchestrator.Manifest.model_fields["fingerprint"].annotation(**fingerprint)
    model_set = find_models(model, orchestrator.Options(**options), load_config())
    [model] = model_set.models
    return digest_of(identify(model, model_set.options, fingerprint, Store().digests))


@pytest.fixture(autouse=True)
def project(monkeypatch):
    monkeypatch.chdir(PROJECT)


@pytest.mark.parametrize("case", CASES)
def test_the_key_is_the_releases(case):
    model, options = CASES[case]
    assert key_of(model, **options) == frozen("keys")[case]


@pytest.mark.parametrize(("case", "model", "options"), SAME_AS)
def test_what_did_not_count_still_does_not(case, model, options):
    assert key_of(model, **options) == frozen("keys")[case]


def test_every_option_of_the_release_has_a_case():
    assert CASES.keys() == frozen("keys").keys()
    given = {name for *_, options in (*CASES.values(), *SAME_AS) for name in options}
    assert frozen("api")["orchestrator.Options"]["fields"].keys() <= given


def test_a_real_build_in_another_folder_gets_that_key(tmp_path, monkeypatch):
    """So `key_of` cannot drift from what the command does."""
    user = Session(tmp_path, monkeypatch)
    with Jetson(tmp_path / "gate", "xavier-nx", "5.1.2") as gate:
        user.client.add("gate", gate)
        engine = user.build("build --model people --target ssh://gate")
    manifest = json.loads(Path(f"{engine}.json").read_text())
    assert (manifest["fingerprint"], manifest["key"]) == (
        XAVIER,
        frozen("keys")["a [models] table"],
    )
