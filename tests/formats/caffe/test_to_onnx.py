"""Each layer against OpenCV, or against Caffe's definition where OpenCV departs from it."""

import numpy as np
import onnx
import pytest

from orchestrator.capabilities import capabilities_of
from orchestrator.formats.caffe.model import load
from orchestrator.graph.reference import Reference
from orchestrator.options import ModelOptions, Options
from tests.support.caffe import declare_input, layer, random_blobs, write_caffe
from tests.support.caffe_layers import LAYERS, SHAPE, opencv_output

PICTURES = np.random.default_rng(1).normal(0, 2, SHAPE).astype(np.float32)


def assert_every_opset_gives(prototxt, expected, pictures=PICTURES):
    model = load(prototxt, ModelOptions())
    for tensorrt in ("5.1.6", "6.0.1", "7.1.3", "8.5.2"):
        graph = model.graph(model.route(capabilities_of(tensorrt), Options(route="onnx")))
        onnx.checker.check_model(graph.to_proto(), full_check=True)
        outputs = Reference(graph)({"data": pictures})
        assert list(outputs) == list(expected)
        for name, values in expected.items():
            assert outputs[name].shape == values.shape + (1,) * (4 - values.ndim)
            np.testing.assert_allclose(outputs[name].reshape(values.shape), values, 1e-4, 2e-5)


@pytest.mark.parametrize("case", LAYERS)
def test_a_layer_matches_opencv(tmp_path, case):
    prototxt = write_caffe(tmp_path, declare_input(*SHAPE) + LAYERS[case])
    assert_every_opset_gives(prototxt, {"out": opencv_output(prototxt, PICTURES)})


def pooled_as_caffe_does(line, kernel, stride, pad, method):
    count = -((kernel - len(line) - 2 * pad) // stride) + 1
    if pad and (count - 1) * stride >= len(line) + pad:
        count -= 1
    for start in range(-pad, count * stride - pad, stride):
        stop = min(start + kernel, len(line) + pad)
        inside = line[max(start, 0) : stop]
        yield inside.max() if method == "MAX" else inside.sum() / (stop - start)


@pytest.mark.parametrize("method", ["MAX", "AVE"])
@pytest.mark.parametrize(
    ("kernel", "stride", "pad"), [(3, 2, 0), (3, 2, 1), (2, 2, 1), (3, 3, 2), (4, 3, 1), (8, 3, 0)]
)
def test_pooling_rounds_and_divides_as_caffe_does(tmp_path, method, kernel, stride, pad):
    window = f"pooling_param {{ pool: {method} kernel_size: {kernel} stride: {stride} pad: {pad} }}"
    expected = PICTURES
    for axis in (2, 3):
        expected = np.apply_along_axis(
            lambda line: list(pooled_as_caffe_does(line, kernel, stride, pad, method)),
            axis,
            expected,
        )
    prototxt = write_caffe(tmp_path, declare_input(*SHAPE) + layer("Pooling", window))
    assert_every_opset_gives(prototxt, {"out": expected})


def test_a_transposed_inner_product(tmp_path):
    parameters = "inner_product_param { num_output: 5 transpose: true }"
    prototxt = write_caffe(tmp_path, declare_input(*SHAPE) + layer("InnerProduct", parameters))
    matrix, bias = random_blobs(prototxt)["InnerProduct-out"]
    assert_every_opset_gives(prototxt, {"out": PICTURES.reshape(2, -1) @ matrix + bias})


def test_lrn_adds_k(tmp_path):
    parameters = "lrn_param { local_size: 3 alpha: 0.6 beta: 0.5 k: 2 }"
    prototxt = write_caffe(tmp_path, declare_input(*SHAPE) + layer("LRN", parameters))
    squares = np.pad(PICTURES**2, [(0, 0), (1, 1), (0, 0), (0, 0)])
    sums = squares[:, :-2] + squares[:, 1:-1] + squares[:, 2:]
    assert_every_opset_gives(prototxt, {"out": PICTURES / np.sqrt(2 + 0.2 * sums)})


def test_normalize_across_the_map_with_a_scale_for_each_channel(tmp_path):
    text = declare_input(*SHAPE) + layer("Normalize", "norm_param { channel_shared: false }")
    prototxt = write_caffe(tmp_path, text)
    (scales,) = random_blobs(prototxt)["Normalize-out"]
    lengths = np.linalg.norm(PICTURES.reshape(2, -1), axis=1).reshape(2, 1, 1, 1)
    assert_every_opset_gives(prototxt, {"out": PICTURES / lengths * scales[:, None, None]})


def test_slices_are_equal_by_default(tmp_path):
    prototxt = write_caffe(tmp_path, declare_input(*SHAPE) + layer("Slice", top="a b c"))
    assert_every_opset_gives(prototxt, dict(zip("abc", np.split(PICTURES, 3, 1), strict=True)))


def test_channels_are_shuffled_through_five_dimensions(tmp_path):
    text = (
        declare_input(*SHAPE)
        + layer("Reshape", "reshape_param { shape { dim: [2, 3] } axis: 1 num_axes: 1 }", top="a")
        + layer("Permute", "permute_param { order: [0, 2, 1] }", "a", "b")
        + layer("Flatten", "flatten_param { end_axis: 2 }", "b")
    )
    model = load(write_caffe(tmp_path, text), ModelOptions())
    shuffled = Reference(model.reference())({"data": PICTURES})["out"]
    np.testing.assert_array_equal(shuffled, PICTURES[:, [0, 3, 1, 4, 2, 5]])


def test_a_layer_in_place_leaves_earlier_readers_the_old_value(tmp_path):
    text = (
        declare_input(*SHAPE)
        + layer("Sigmoid", top="before")
        + layer("ReLU", top="data")
        + layer("Eltwise", bottom="before data", top="sum")
        + layer("Dropout", bottom="sum")
    )
    expected = 1 / (1 + np.exp(-PICTURES)) + np.maximum(PICTURES, 0)
    assert_every_opset_gives(write_caffe(tmp_path, text), {"out": expected})
