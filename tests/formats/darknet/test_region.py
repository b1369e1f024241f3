"""YOLOv2's [region], and the kinds of network that are refused."""

import cv2
import numpy as np
import pytest

from orchestrator.capabilities import capabilities_of
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.darknet.model import load
from orchestrator.formats.darknet.network import read_network
from orchestrator.graph.reference import Reference
from orchestrator.options import Options, Size
from tests.support.darknet import REGION_CFG, TINY_CFG, write_region
from tests.support.data import DATA, needs_data


def assert_matches_opencv(cfg, tensorrt):
    model = load(cfg, Options())
    image = np.random.default_rng(0).random((1, *model.network.input), np.float32)
    graph = model.graph(model.route(capabilities_of(tensorrt), Options()))
    ours = Reference(graph)({"input": image})["detections"].reshape(-1, 7)

    opencv = cv2.dnn.readNetFromDarknet(str(cfg), str(cfg.with_suffix(".weights")))
    opencv.setInput(image)
    (head,) = model.network.heads
    by_cell = opencv.forward().reshape(-1, len(head.anchors), 5 + head.classes)
    theirs = by_cell.transpose(1, 0, 2).reshape(len(ours), -1)

    np.testing.assert_allclose(ours[:, :2] + ours[:, 2:4] / 2, theirs[:, :2], atol=1e-4)
    np.testing.assert_allclose(ours[:, 2:5], theirs[:, 2:5], rtol=1e-3)
    scores = ours[:, 4] * ours[:, 6]
    their_scores = theirs[np.arange(len(ours)), 5 + ours[:, 5].astype(int)]
    kept = their_scores > 0  # OpenCV zeroes low scores, and those that its NMS drops.
    assert kept.sum() > 10
    np.testing.assert_allclose(scores[kept], their_scores[kept], atol=1e-4)
    assert (theirs[:, 5:].max(axis=1) < scores + 1e-4).all()


@pytest.mark.parametrize("tensorrt", ["7.1.3", "8.2.1", "10.3"])
def test_a_region_after_a_reorg_matches_opencv(tmp_path, tensorrt):
    assert_matches_opencv(write_region(tmp_path), tensorrt)


@needs_data
def test_the_shared_case_matches_opencv():
    assert_matches_opencv(DATA / "onnx-cases" / "region.cfg", "10.3")


@pytest.mark.parametrize(
    ("tensorrt", "decode", "remedy"),
    [
        ("5.1.6", None, "TensorRT 7"),
        ("6.0.1", None, "TensorRT 7"),
        ("6.0.1", "graph", "TensorRT 7"),
        ("8.5.2", "plugin", "--decode graph"),
    ],
)
def test_the_plugin_cannot_decode_a_region(tmp_path, tensorrt, decode, remedy):
    model = load(write_region(tmp_path), Options())
    with pytest.raises(Blocked, match=r"\[region\] at line") as refusal:
        model.route(capabilities_of(tensorrt), Options(decode=decode))
    assert remedy in refusal.value.remedy


BODY = TINY_CFG.partition("[yolo]")[0]
STRIDED = "[shortcut]\nfrom=-3\n"


@pytest.mark.parametrize(
    ("cfg", "words"),
    [
        (REGION_CFG + "tree=data/9k.tree\n", "softmax tree, as in YOLO9000"),
        (REGION_CFG + "classfix=-1\n", "classfix is not supported"),
        (REGION_CFG.replace("coords=4", "coords=8"), "coords=8 is not supported"),
        (REGION_CFG.replace("softmax=1", ""), "without softmax=1"),
        (REGION_CFG.replace("num=2", "num=3"), "Make num and anchors agree"),
        (REGION_CFG.replace("classes=3", "classes=4"), "Set filters=18"),
        (BODY + STRIDED + "[avgpool]\n[softmax]\n", "is a classifier"),
        (BODY + "[connected]\n[softmax]\n[cost]\n", "is a classifier"),
        (BODY, "a.cfg has no [yolo] or [region] layer"),
        (BODY + "[connected]\n[detection]\n", "[detection] is not a supported head"),
        (TINY_CFG.replace("[yolo]", STRIDED + "[yolo]"), "[shortcut] is strided"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_refusals_name_the_cause(tmp_path, cfg, words):
    (path := tmp_path / "a.cfg").write_text(cfg)
    with pytest.raises(InputError) as refusal:
        read_network(path)
    assert words in str(refusal.value)
    assert "layer numbers" not in str(refusal.value)


def test_a_shortcut_that_only_the_size_breaks_is_not_called_strided(tmp_path):
    cfg = tmp_path / "a.cfg"
    cfg.write_text(TINY_CFG.replace("[yolo]", "[upsample]\n[shortcut]\nfrom=-4\n[yolo]"))
    assert read_network(cfg).heads
    with pytest.raises(InputError, match="multiple of the largest stride"):
        read_network(cfg, Size(56, 56))


@needs_data
def test_the_shared_strided_shortcut_is_refused_as_a_classifier():
    with pytest.raises(InputError, match="is a classifier"):
        load(DATA / "onnx-cases" / "strided_shortcut.cfg", Options())
