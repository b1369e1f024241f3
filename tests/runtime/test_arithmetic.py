"""The runtime's own resize and NMS, against OpenCV's."""

import json

import cv2
import numpy as np
import pytest

from orchestrate_runtime import frames
from orchestrate_runtime.detections import Detections
from orchestrate_runtime.manifest import EngineManifest
from orchestrate_runtime.nms import nms
from tests.support.data import ROOT


@pytest.mark.parametrize("size", [(416, 416), (960, 540), (2000, 31), (1, 1)])
@pytest.mark.parametrize("channels", [(3,), ()])
def test_without_opencv_a_resize_is_within_a_grey_level(monkeypatch, size, channels):
    frame = np.random.default_rng(0).integers(0, 256, (1080, 1920, *channels), np.uint8)
    monkeypatch.setattr(frames, "_opencv", lambda: None)
    assert np.abs(frames.resize(frame, size) - cv2.resize(frame, size).astype(int)).max() <= 1


@pytest.mark.parametrize(("count", "limit"), [(0, 300), (30, 300), (1000, 300), (1000, 40)])
def test_nms_keeps_what_opencvs_keeps(count, limit):
    random = np.random.default_rng(count)
    corners, sides = random.uniform(0, 100, (count, 2)), random.uniform(20, 60, (count, 2))
    scores, classes = random.random(count, np.float32), random.integers(0, 3, count)
    found = Detections(np.hstack([corners, corners + sides]), scores, classes).best_first()
    kept = cv2.dnn.NMSBoxesBatched(np.hstack([corners, sides]).tolist(), scores, classes, 0, 0.4)
    assert nms(found, 0.4, limit).scores.tolist() == scores[list(kept)][:limit].tolist()


def test_it_reads_the_manifests_of_version_1():
    paths = list((ROOT / "tests/store/version-1").rglob("manifest.json"))
    manifests = [EngineManifest(json.loads(path.read_text())) for path in paths]
    assert any(each.decoder and each.format for each in manifests)
    assert all(min(each.shapes(1)[each.input]) > 0 for each in manifests)
