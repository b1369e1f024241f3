from pathlib import Path

import numpy as np
import onnx
import pytest

import orchestrator
from tests.support.cli import orchestrate
from tests.support.onnx_models import write_onnx, write_yolov8
from tests.support.requirements import require_rtx

BAD_WEIGHTS = {
    "short": (
        lambda good: good[:2000],
        "2,000 bytes, but the cfg needs 6,828: it runs out in layer 2",
    ),
    "long": (lambda good: good + b"1234", "6,832 bytes, but the cfg needs 6,828: 4 are left over"),
    "empty": (lambda good: b"", "has 0 bytes"),
    "lfs": (lambda good: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "html": (lambda good: b"\n<!DOCTYPE html><title>404</title>", "HTML page"),
    "nan": (lambda good: good[:20].ljust(len(good), b"\xff"), "NaN or infinite values in layer 0"),
    "one infinity": (lambda good: good[:-4] + np.float32("inf").tobytes(), "values in layer 3"),
}


@pytest.mark.parametrize("kind", BAD_WEIGHTS)
def test_bad_weights_exit_2_before_any_build(project, orchestrate_home, kind):
    require_rtx()
    spoil, words = BAD_WEIGHTS[kind]
    Path("tiny.weights").write_bytes(spoil(Path("tiny.weights").read_bytes()))
    assert words in orchestrate("build", "-t", "rtx", "-m", "tiny", expect=2).stderr
    assert not list(orchestrate_home.glob("work/jobs/*"))
    assert not Path("engines").exists()
    with pytest.raises(orchestrator.InputError, match=words):
        orchestrator.check("tiny")
    with pytest.raises(orchestrator.InputError, match=words):
        orchestrator.convert("tiny", "out.onnx")
    assert sorted(path.name for path in project.iterdir()) == ["tiny.cfg", "tiny.weights"]


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("tinny", {}, "Did you mean 'tiny'?"),
        ("yolov4-416", {}, "orchestrate fetch yolov4"),
        ("tiny.weights", {}, "holds only weights"),
        ("./model.pt", {}, "exported to ONNX"),
        ("tiny", {"size": "0"}, "--size cannot be"),
        ("tiny", {"precision": "fp8"}, "--precision cannot be 'fp8'"),
        ("tiny", {"shape": ["x=3:2:1"]}, "MIN <= OPT <= MAX"),
        ("tiny", {"tactic_sources": "cublas,magic"}, "--tactic-sources cannot be 'magic'"),
        ("tiny", {"preset": "yolov8"}, "--preset does not apply"),
        ("tiny", {"dla_strict": True}, "needs a core"),
        ("tiny", {"samples": "nowhere"}, "nowhere"),
        ("tiny", {"names": "tiny.cfg"}, "but tiny has 2 classes"),
    ],
)
def test_wrong_names_and_options_are_explained(project, model, options, words):
    with pytest.raises(orchestrator.InputError) as refusal:
        orchestrator.check(model, **options)
    assert words in str(refusal.value)


def test_an_error_is_still_one_json_document(project):
    outcome = orchestrate("build", "-m", "tiny", "--batch", "0", "--json", expect=2)
    assert (outcome.json["builds"], outcome.json["error"]["exit_code"]) == ([], 2)


def test_a_nano_gets_a_lower_opset_or_is_blocked_with_no_device(project):
    [lowered] = orchestrator.build(write_yolov8(Path("v8.onnx")), "nano", dry_run=True)
    assert lowered.status == "planned"
    write_onnx(Path("new.onnx"), "(float[2,2] x) => (float[2,2] y) { y = Trilu(x) }", 17)
    outcome = orchestrate("build", "-m", "new.onnx", "-t", "nano", "--dry-run", expect=3)
    assert "TensorRT 8.2.1 cannot read new, which has Trilu" in outcome.stderr


def test_convert_fits_the_generation_and_never_overwrites_its_source(project):
    orchestrate("convert", "-m", "tiny", "--out", "a/b.onnx", "--generation", "trt7", "--batch", 2)
    model = onnx.load("a/b.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert model.opset_import[0].version == 11
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2
    assert {tensor.data_type for tensor in model.graph.initializer} <= {1, 7}
    with pytest.raises(orchestrator.InputError, match="model's own files"):
        orchestrator.convert("a/b.onnx", "a/b.onnx")
