"""What lets a head be added in a few lines."""

import re
from typing import get_args

import numpy as np
import pytest

from orchestrate_runtime.layouts import LAYOUTS
from orchestrator.errors import InputError
from orchestrator.heads import HEADS, RAW, head_for, head_of_preset
from orchestrator.heads.matching import ImageOutputs, match_detections
from orchestrator.options import Layout, Preset, Size
from tests.support.data import ROOT


def test_each_layout_and_each_preset_has_a_head():
    assert [head.layout for head in HEADS.values()] == list(get_args(Layout))
    assert {layout for layout, head in HEADS.items() if head.is_detector} == set(LAYOUTS)
    assert {preset for head in HEADS.values() for preset in head.presets} == set(get_args(Preset))
    for head in HEADS.values():
        assert all(isinstance(head, type(head_of_preset(preset))) for preset in head.presets)


def test_a_layout_from_a_later_manifest_is_read_as_plain_tensors():
    assert head_for("from-the-future") is RAW


def test_the_contributing_pages_head_verifies_and_scores(monkeypatch):
    page, module = (ROOT / "docs" / "contributing.md").read_text(), {}
    exec(re.search(r"(?s)```python\n(.*?)```", page)[1], module)
    monkeypatch.setitem(LAYOUTS, "corners", (module["CornersRows"], None))
    head, size = module["CornersHead"](), Size(200, 100)
    rows = np.array([[20, 10, 60, 50, 0.9, 2], [100, 40, 180, 90, 0.8, 0]], np.float32)
    moved = rows + np.array([50, 0, 50, 0, 0, 0], np.float32)
    assert head.detect({"y": rows}, size).boxes[0] == pytest.approx([0.1, 0.1, 0.3, 0.5])
    images = [ImageOutputs({"y": rows}, {"y": other}, size) for other in (rows[::-1], moved)]
    verdicts = [match_detections(head, [image], "fp16").status for image in images]
    assert verdicts == ["passed", "failed"]
    assert head.score([({"y": rows}, {"y": moved})], size).drop == 100
    with pytest.raises(InputError, match="do not have the corners layout"):
        head.detect({"y": rows[:, :5]}, size)
