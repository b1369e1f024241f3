"""Trained exports, against the answers of Ultralytics' own `predict`."""

import json

import cv2
import numpy as np
import pytest

import orchestrator
from orchestrator.capabilities import capabilities_of
from orchestrator.formats.base import Route
from orchestrator.formats.onnx.model import load
from orchestrator.fp16.simulation import Fp16Simulation
from orchestrator.options import Options
from orchestrator.verification.verifier import Verifier
from tests.support.data import DATA, needs_data
from tests.support.requirements import slow

pytestmark = needs_data
FOLDER = DATA / "ultralytics"


def results_of(name, answers_of=None, **options):
    images = orchestrator.run(FOLDER / f"{name}.onnx", FOLDER / "pictures", **options).images
    answers = json.loads((FOLDER / f"{answers_of or name}.json").read_text())
    assert {image.file for image in images} == set(answers)
    return [(image, answers[image.file]) for image in images]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((f"yolo11-{kind}", {}) for kind in ("nms", "seg", "pose", "obb")),
        ("yolo26-end2end", {}),
        # Ultralytics runs a dynamic export at 640, whatever size it was trained and exported at.
        ("yolo11-dynamic", {"size": 640}),
        # At the size in its metadata, it is the network of yolo11-nms.
        ("yolo11-dynamic", {"answers_of": "yolo11-nms"}),
    ],
)
def test_detections(name, options):
    for image, answer in results_of(name, **options):
        found = image.to_json()["detections"]
        assert [each["class"] for each in found] == [each["class"] for each in answer]
        for ours, theirs in zip(found, answer, strict=True):
            assert ours["score"] == pytest.approx(theirs["score"], abs=1e-3)
            places = theirs.keys() & {"box", "corners", "keypoints"}
            assert places
            for key in places:
                assert np.array(ours[key]) == pytest.approx(np.array(theirs[key]), abs=0.2)


def test_masks():
    masks = np.load(FOLDER / "yolo11-seg.masks.npz")
    for image, _ in results_of("yolo11-seg"):
        for detection, theirs in zip(image.detections, masks[image.file] > 0, strict=True):
            ours = np.zeros(cv2.imread(str(image.path)).shape[:2], bool)
            ours[detection.mask.region] = detection.mask.pixels
            assert (ours & theirs).sum() / (ours | theirs).sum() > 0.98


def test_classes():
    for image, answer in results_of("yolo11-cls"):
        assert image.top_classes[0][0] == np.argmax(answer["probabilities"])
        assert image.probabilities == pytest.approx(answer["probabilities"], abs=0.01)


@slow
@pytest.mark.parametrize("name", ["yolo26-end2end", "yolo11-seg", "yolo11-nms"])
def test_simulated_fp16_passes_by_its_detections(name):
    model = load(FOLDER / f"{name}.onnx", Options())
    verifier = Verifier(model, FOLDER / "pictures")
    simulation = Fp16Simulation(model.graph(Route("onnx", capabilities_of("8.5.2"))))
    outputs = [simulation(feed.tensors) for feed in verifier.feeds]
    assert verifier.check_accuracy(outputs, "fp16").status == "passed"
    detections = verifier.check_detections(outputs, "fp16")
    assert (detections.status, detections.figures["detections"]) == ("passed", 13)
    assert detections.figures["score_error"] > 1e-5
