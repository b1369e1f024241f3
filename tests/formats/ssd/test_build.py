"""Through the command line, with real TensorRT-RTX."""

import json
import shutil

import pytest

from tests.support.cli import orchestrate
from tests.support.data import needs_data
from tests.support.requirements import require_rtx
from tests.support.ssd import TRAINED

pytestmark = needs_data

BUILD = ("build", "--model", "ssd_mobilenet_v1_coco", "--target", "rtx", "--json")


@pytest.fixture
def checkout(tmp_path):
    require_rtx()
    (tmp_path / "ssd").mkdir()
    shutil.copy(TRAINED, tmp_path / "ssd" / "ssd_mobilenet_v1_coco.pb")
    return tmp_path


def test_raw_outputs_are_built_under_a_name_of_their_own(checkout):
    (build,) = orchestrate(*BUILD, "--raw-outputs", cwd=checkout).json["builds"]
    engine = checkout / build["engine"]
    assert (build["status"], engine.name) == ("built", "TRT_ssd_mobilenet_v1_coco-raw.bin")
    manifest = json.loads((checkout / build["manifest"]).read_text())
    assert {tensor["name"]: tensor["shape"] for tensor in manifest["engine"]["tensors"]} == {
        "Input": [1, 3, 256, 256],
        "boxes": [1, 1278, 4],
        "scores": [1, 1278, 3],
    }


def test_nms_is_blocked_and_the_way_out_is_named(checkout):
    outcome = orchestrate(*BUILD, cwd=checkout, expect=3)
    assert outcome.json["builds"][0]["status"] == "blocked"
    assert "--raw-outputs" in outcome.text
