from pathlib import Path

import cv2
import numpy as np
import pytest

import orchestrator
from tests.support.cli import orchestrate
from tests.support.detectors import NAMES, write_detector
from tests.support.onnx_models import write_classifier
from tests.support.shapes import SHAPES_CFG, shapes_pictures


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shapes_pictures(Path("images"), 3)


def labelled_boxes(label_file, width, height):
    rows = np.loadtxt(label_file, ndmin=2)
    corners = np.hstack([rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 1:3] + rows[:, 3:] / 2])
    return rows[:, 0].astype(int), corners * [width, height, width, height]


@pytest.mark.parametrize("resize", ["stretch", "letterbox", "pad"])
def test_boxes_are_in_the_original_images_pixels(resize):
    width = 480 if resize == "stretch" else 400
    scene = cv2.resize(cv2.imread("images/00000.png"), (width, 400))
    cv2.imwrite("wide.png", cv2.copyMakeBorder(scene, 0, 0, 0, 480 - width, cv2.BORDER_REPLICATE))
    path = write_detector(Path("m.onnx"), "yolov8")
    preprocessing = {"resize": resize, "scale": 1 / 255}
    [image] = orchestrator.run(path, "wide.png", threshold=0.6, preprocessing=preprocessing).images
    for kind, box in zip(*labelled_boxes("images/00000.txt", width, 400), strict=True):
        found = min(image.detections, key=lambda each: np.abs(each.box - box).max())
        assert (found.name, found.box) == (NAMES[kind], pytest.approx(box, abs=10))


def test_each_image_is_decoded_once(monkeypatch):
    decoded, decode = [], cv2.imdecode
    monkeypatch.setattr(cv2, "imdecode", lambda *given: decoded.append(1) or decode(*given))
    assert len(orchestrator.run(SHAPES_CFG, "images", batch=2).images) == len(decoded) == 3


def test_the_command_prints_and_draws_each_image_of_a_batch():
    write_detector(Path("m.onnx"), "segment")
    reply = orchestrate("run", "-m", "m.onnx", "images", "--out", "drawn", "--json").json
    assert reply["computed_by"] == "onnxruntime"
    assert [image["file"] for image in reply["images"]] == ["00000.png", "00001.png", "00002.png"]
    first = reply["images"][0]["detections"]
    assert set(first[0]) == {"class", "name", "score", "box", "mask_area"}
    assert [each["score"] for each in first] == sorted((e["score"] for e in first), reverse=True)
    assert (cv2.imread("drawn/00000.png") != cv2.imread("images/00000.png")).any()

    alone, batched = (orchestrator.run(SHAPES_CFG, "images", batch=n).images for n in (1, 2))
    for one, other in zip(alone, batched, strict=True):
        assert [d.score for d in one.detections] == pytest.approx(
            [d.score for d in other.detections]
        )


def test_a_classifiers_logits_become_probabilities():
    write_classifier(Path("m.onnx"))
    [image] = orchestrator.run("m.onnx", "images/00000.png", preset="imagenet", size=32).images
    assert image.probabilities.sum() == pytest.approx(1)
    assert image.to_json()["top_classes"][0]["class"] == image.probabilities.argmax()


def test_images_of_one_name_are_kept_apart():
    shapes_pictures(Path("more"), 1)
    result = orchestrator.run(SHAPES_CFG, ["images/00000.png", "more"], out="drawn")
    drawings = [str(image.drawing) for image in result.images]
    assert drawings == ["drawn/images/00000.png", "drawn/more/00000.png"]


@pytest.mark.parametrize(
    ("model", "source", "options", "words"),
    [
        (SHAPES_CFG, "images", {"out": "images"}, "would replace images/00000.png"),
        (SHAPES_CFG, "images", {"out": "images/00000.txt"}, "is a file"),
        (SHAPES_CFG, "nowhere.png", {}, "does not exist"),
        (SHAPES_CFG, "images/00000.txt", {}, "not a readable"),
        (SHAPES_CFG, "images", {"threshold": 25}, "from 0 to 1"),
        ("m.onnx", "images", {"size": 32}, "its input.\nAdd its --preset.*imagenet"),
        ("m.onnx", "images", {"size": 32, "preprocessing": {}, "out": "o"}, "nothing to draw"),
    ],
)
def test_mistakes(model, source, options, words):
    write_classifier(Path("m.onnx"))
    before = Path("images/00000.png").read_bytes()
    with pytest.raises(orchestrator.InputError, match=words):
        orchestrator.run(model, source, **options)
    assert Path("images/00000.png").read_bytes() == before
