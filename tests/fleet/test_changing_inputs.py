"""A model's files change while a fleet command runs."""

from pathlib import Path

import pytest

from orchestrator.files import sha256_of
from orchestrator.fleet import refresh
from tests.rigs.fleet import statuses
from tests.support.changes import at_stage, delete, rename_over, rewrite
from tests.support.onnx_models import write_classifier
from tests.support.requirements import slow


@pytest.fixture(autouse=True)
def empty_store(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_HOME", str(tmp_path / "empty"))


def test_a_model_that_is_replaced_during_the_probe_is_not_built_under_its_new_hash(pair):
    path = write_classifier(Path("people.onnx"), "1,3,8,8")
    pair.config.write_text(pair.config.read_text().replace("people.cfg", "people.onnx"))
    result = refresh(listener=at_stage("looking at", lambda: rename_over(path)))
    assert (statuses(result), result.exit_code) == (["blocked", "blocked"], 3)
    assert result.engines[0].reason == "Since the command began, onnx changed."
    assert pair.builds() == {"gate-1": 0, "gate-2": 0}
    assert [board.weights() for board in pair] == [pair.old, pair.old]


def test_weights_that_change_before_conversion_are_not_built(pair):
    result = refresh("gate-1", listener=at_stage("preparing", lambda: delete("people.weights")))
    assert result.engines[0].reason == "Since the command began, weights changed."
    assert (pair.builds()["gate-1"], pair["gate-1"].weights()) == (0, pair.old)


@slow
@pytest.mark.parametrize("change", [rewrite, delete])
def test_weights_that_change_during_the_upload_are_deployed_as_they_were(pair, change):
    listener = at_stage("uploading", lambda: change("people.weights"))
    assert statuses(refresh(listener=listener)) == ["updated", "updated"]
    assert not Path("people.weights").exists() or sha256_of(Path("people.weights")) != pair.new
    for board in pair:
        assert board.weights() == pair.new
        assert board.manifest()["checks"]["accuracy"]["status"] == "passed"
