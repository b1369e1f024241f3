import json
import shutil

import cv2
import numpy as np
import onnx
import pytest

from orchestrator.capabilities import capabilities_of
from orchestrator.data.preprocessing import load_image, normalise
from orchestrator.formats.darknet import network
from orchestrator.formats.darknet.model import load
from orchestrator.graph.reference import Reference
from orchestrator.heads import head_for
from orchestrator.options import Options, Size
from tests.formats.darknet.interpreter import ACTIVATIONS, Interpreter, random_network
from tests.support.darknet import OFFICIAL_CFGS, write_model, write_weights
from tests.support.data import DATA, needs_data


def rows_of(graph, pictures):
    output = Reference(graph)({"input": np.asarray(pictures, np.float32)})["detections"]
    assert output.shape[::2] == (len(pictures), 1)
    return output.reshape(len(pictures), -1, 7)


def graph_for(model, tensorrt):
    return model.graph(model.route(capabilities_of(tensorrt), Options()))


def assert_same_rows(actual, expected):
    expected = np.array(expected)
    numbers = [0, 1, 2, 3, 4, 6]
    np.testing.assert_allclose(actual[:, numbers], expected[:, numbers], atol=2e-4, rtol=2e-4)
    assert np.mean(actual[:, 5] == expected[:, 5]) > 0.995


@pytest.mark.parametrize("seed", range(80))
def test_random_networks_agree_with_a_second_implementation(tmp_path, seed):
    second = random_network(seed)
    graph = graph_for(load(second.write(tmp_path), Options()), ("7.1.3", "8.2.1", "10.3")[seed % 3])
    onnx.checker.check_model(graph.to_proto(), full_check=True)
    assert_same_rows(rows_of(graph, [second.picture])[0], second.rows)


@pytest.mark.parametrize("activation", sorted(network.ACTIVATIONS))
@pytest.mark.parametrize("tensorrt", ["6.0.1", "8.5.2"])
def test_each_activation_over_its_whole_range(tmp_path, activation, tensorrt):
    random = np.random.default_rng(0)
    second = Interpreter(np.ones((1, 8, 8)), random)
    second.add("convolutional", filters=6, activation=activation)
    second.add("yolo", anchors=[(1, 1)], classes=1, num=1)
    model = load(second.write(tmp_path), Options())
    graph = model.graph(model.route(capabilities_of(tensorrt), Options(decode="plugin")))
    picture = np.linspace(-12, 12, 64, dtype=np.float32).reshape(1, 1, 8, 8)

    [actual] = Reference(graph)({"input": picture}).values()

    bias, kernel = second.stored
    expected = ACTIVATIONS[activation]((kernel[..., 0] * picture[0] + bias).astype(np.float64))
    np.testing.assert_allclose(actual[0], expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("tensorrt", ["8.2.1", "8.5.2"])
def test_the_first_of_equal_classes_wins(tmp_path, tensorrt):
    second = Interpreter(np.zeros((1, 1, 1)), np.random.default_rng(0))
    second.add("convolutional", filters=9, activation="linear")
    second.add("yolo", anchors=[(1, 1)], classes=4, num=1)
    second.stored[0][5:, 0, 0] = [-3, 2, 2, np.nextafter(np.float32(2), np.float32(0))]
    graph = graph_for(load(second.write(tmp_path), Options()), tensorrt)
    assert rows_of(graph, [second.picture])[0, 0, 5] == 1


def test_the_decode_has_no_constant_that_tensorrt_7_would_refuse_in_fp16(tmp_path):
    constants = graph_for(load(write_model(tmp_path), Options()), "7.1.3").proto.graph.initializer
    values = np.concatenate([onnx.numpy_helper.to_array(each).ravel() for each in constants])
    assert np.abs(values).max() <= np.finfo(np.float16).max


def test_each_picture_of_a_batch_gets_its_own_rows(tmp_path):
    cfg = write_model(tmp_path)
    pictures = np.random.default_rng(0).random((3, 3, 64, 64))
    together = rows_of(load(cfg, Options(batch=3)).reference(), pictures)
    alone = [rows_of(load(cfg, Options()).reference(), [picture])[0] for picture in pictures]
    np.testing.assert_allclose(together, alone, atol=1e-5)
    assert np.abs(together[0] - together[1]).max() > 1e-2


def test_batch_norm_is_folded_and_only_the_decode_is_held_in_fp32(tmp_path):
    graph = graph_for(load(write_model(tmp_path), Options()), "8.2.1")
    nodes = graph.proto.graph.node
    body = [node.op_type for node in nodes if node.output[0] not in graph.fp32_tensors]
    assert body == ["Conv", "LeakyRelu", "MaxPool", "Conv", "Softplus", "Tanh", "Mul", "Conv"]
    assert "detections" in graph.fp32_tensors


@needs_data
@pytest.mark.parametrize("tensorrt", ["7.1.3", "8.5.2"])
def test_trained_weights_give_darknets_own_rows(tensorrt):
    model = load(DATA / "darknet/trained/yolo-fastest-1.1.cfg", Options())
    picture = load_image(DATA / "expected/dog-320x320.png", model.preprocessing, (1, 3, 320, 320))
    rows = rows_of(graph_for(model, tensorrt), [normalise(picture.pixels, model.preprocessing)])
    expected = np.load(DATA / "expected/yolo-fastest-1.1-320.dog.rows.npy")
    np.testing.assert_allclose(rows[0], expected, atol=1e-4, rtol=0)


@needs_data
@pytest.mark.parametrize("name", ["1.1-320", "1.1-416x256", "1.1-xl-320"])
def test_trained_weights_give_darknets_detections_on_photographs(name):
    case = json.loads((DATA / f"expected/yolo-fastest-{name}.json").read_text())
    size = Size(*case["input_wh"])
    model = load(DATA / case["cfg"], Options(size=size))
    for photograph, known in case["images"].items():
        picture = load_image(DATA / "images" / photograph, model.preprocessing, (3, *size[::-1]))
        rows = rows_of(model.reference(), [normalise(picture.pixels, model.preprocessing)])
        found = head_for("darknet").detect({"y": rows[0]}, size)
        assert list(found.classes) == [row["class_id"] for row in known["darknet"]]
        assert found.scores == pytest.approx([row["score"] for row in known["darknet"]], abs=1e-3)


@needs_data
@pytest.mark.parametrize("name", OFFICIAL_CFGS)
def test_official_cfgs_agree_with_opencv(tmp_path, name):
    cfg = shutil.copy(DATA / f"darknet/cfg/{name}.cfg", tmp_path / "net.cfg")
    weights = write_weights(cfg)
    assert weights.stat().st_size == OFFICIAL_CFGS[name]
    model = load(cfg, Options(size="160x96"))
    picture = np.random.default_rng(0).random((1, 3, 96, 160), np.float32)
    ours, mirrored = rows_of(
        load(cfg, Options(size="160x96", batch=2)).reference(), [picture[0], picture[0, ..., ::-1]]
    )

    opencv = cv2.dnn.readNetFromDarknet(str(cfg), str(weights))
    weights.unlink()
    opencv.setInput(picture)
    heads = zip(
        model.network.heads, opencv.forward(opencv.getUnconnectedOutLayersNames()), strict=True
    )
    theirs = np.concatenate(
        [
            rows.reshape(-1, len(h.anchors), 85).transpose(1, 0, 2).reshape(-1, 85)
            for h, rows in heads
        ]
    )

    np.testing.assert_allclose(ours[:, :2] + ours[:, 2:4] / 2, theirs[:, :2], atol=1e-4)
    np.testing.assert_allclose(ours[:, 2:4], theirs[:, 2:4], rtol=2e-3)
    np.testing.assert_allclose(ours[:, 4], theirs[:, 4], atol=1e-4)
    scored = ours[:, 4] * ours[:, 6] > 0.21  # OpenCV zeroes lower scores.
    assert scored.sum() > 100
    their_score = theirs[np.arange(len(ours)), 5 + ours[:, 5].astype(int)]
    np.testing.assert_allclose((ours[:, 4] * ours[:, 6])[scored], their_score[scored], atol=1e-4)
    np.testing.assert_allclose(their_score[scored], theirs[scored, 5:].max(axis=1), atol=1e-4)
    assert np.abs(mirrored[:, 4] - ours[:, 4]).max() > 2e-3, "these weights would hide a mistake"
