"""What TensorRT's Caffe parser is handed."""

from dataclasses import asdict

import numpy as np
import pytest

from orchestrator.capabilities import capabilities_of
from orchestrator.formats.caffe.model import load
from orchestrator.options import ModelOptions, Options
from tests.support.caffe import declare_input, layer, write_caffe
from tests.support.caffe_layers import LAYERS, SHAPE, opencv_output

ONLY_ONNX = {"slice", "weighted sum", "inner product axis", "squeeze and excite", "scale by row"}


def native_source(folder, text, **options):
    model = load(write_caffe(folder, text), ModelOptions(**options))
    return model.native_source(model.route(capabilities_of("8.5.2"), Options()), folder)


def handed_text(folder, text, **options):
    path = native_source(folder, text, **options).files["model.prototxt"]
    return " ".join(path.read_text(encoding="utf-8").split())


# `torch_pooling`, NVIDIA's word for rounding down, is unknown to OpenCV.
@pytest.mark.parametrize("case", sorted(set(LAYERS) - ONLY_ONNX - {"floor"}))
def test_the_rewritten_files_compute_what_the_users_do(tmp_path, case):
    source = native_source(tmp_path, declare_input(*SHAPE) + LAYERS[case])
    pictures = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
    np.testing.assert_allclose(
        opencv_output(source.files["model.prototxt"], pictures).ravel(),
        opencv_output(tmp_path / "net.prototxt", pictures).ravel(),
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("text", "spelt_out"),
    [
        (layer("LRN"), "beta: 0.75"),
        (layer("Scale"), "bias_term: false"),
        (layer("Flatten"), "shape { dim: 0 dim: 420 dim: 1 dim: 1 }"),
        (layer("Concat", "concat_param { concat_dim: 2 }"), "concat_param { axis: 2 }"),
        (layer("Softmax", "softmax_param { axis: -1 }"), "axis: 3"),
        (layer("Permute", "permute_param { order: [0, 3] }"), "order: 3 order: 1 order: 2"),
        (layer("ReLU", "phase: TEST"), 'top: "out" relu_param'),
        (layer("ReLU", top="data") + layer("Sigmoid"), 'bottom: "data" top: "data_1"'),
        (LAYERS["deconvolution"], "kernel_h: 4 kernel_w: 3"),
        (LAYERS["floor"], "torch_pooling: true"),
        ('layers { name: "é\\"" type: RELU bottom: "data" top: "b" }', 'name: "é\\"" type: "ReLU"'),
    ],
)
def test_nothing_is_left_to_the_parsers_own_reading(tmp_path, text, spelt_out):
    assert spelt_out in handed_text(tmp_path, declare_input(*SHAPE) + text)


def test_the_parser_gets_the_asked_size_and_batch_and_no_byte_order_mark(tmp_path):
    text = "\ufeff" + declare_input(*SHAPE) + layer("ReLU")
    handed = handed_text(tmp_path, text, size="32x16")
    assert handed.startswith("name:")
    assert "dim: 1 dim: 6 dim: 16 dim: 32" in handed
    assert asdict(native_source(tmp_path, text, batch=8).source) == {
        "format": "caffe",
        "prototxt": "in/model.prototxt",
        "caffemodel": "in/model.caffemodel",
        "outputs": ["out"],
        "max_batch": 8,
    }
