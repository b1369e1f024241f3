"""A change that cannot alter an engine builds nothing, and sends devices only a manifest."""

from pathlib import Path

import pytest

from orchestrator.cli.fleet_summaries import describe_result
from orchestrator.files import sha256_of
from orchestrator.fleet import refresh, status
from tests.rigs.fleet import states, statuses
from tests.support.changes import rewrite
from tests.support.requirements import slow
from tests.support.shapes import shapes_pictures

NO_BUILDS = {"gate-1": 0, "gate-2": 0}


@pytest.fixture
def renamed(pair, tmp_path, monkeypatch):
    """The live weights with new class names, and an operator who has an empty store."""
    monkeypatch.setenv("ORCHESTRATE_HOME", str(tmp_path / "empty"))
    pair.train(seed=0)
    Path("people.names").write_text("adult\nchild\n")
    pair.declare(names="people.names")
    return pair


def engines_on(fleet):
    return [sha256_of(board.deployment / "current" / "people.trt") for board in fleet]


def test_a_dry_run_plans_no_build_and_needs_no_memory(renamed):
    for board in renamed:
        board.system.set_memory(free_mib=200)
    result = refresh(dry_run=True)
    [engine] = result.engines
    assert (engine.source, engine.status) == ("device", "planned")
    assert engine.reason.endswith("would be reused: names added")
    assert "Builds: 0." in "".join(describe_result(result, "Release"))
    assert [device.bytes_estimated for device in result.devices] == [False, False]


@slow
def test_an_empty_store_reuses_the_live_engine_and_sends_only_its_manifest(renamed):
    before = engines_on(renamed)
    for text, source in (("adult\nchild\n", "device"), ("adult\nchilb\n", "store")):
        Path("people.names").write_text(text)
        result = refresh()
        assert (statuses(result), result.engines[0].source) == (["updated", "updated"], source)
        for board, device in zip(renamed, result.devices, strict=True):
            assert board.manifest()["model"]["class_names"] == text.split()
            assert device.bytes == (board.deployment / "current/people.trt.json").stat().st_size
    assert (renamed.builds(), engines_on(renamed)) == (NO_BUILDS, before)
    assert states(status()) == ["current", "current"]


def test_no_application_is_stopped_to_reuse_an_engine(renamed, monkeypatch):
    monkeypatch.setattr("orchestrator.fleet.resolver.application_stopped", pytest.fail)
    renamed["gate-1"].system.set_memory(free_mib=200)
    renamed.declare(names="people.names", stop="true")
    [engine] = refresh("gate-1").engines
    assert (engine.status, renamed.builds()) == ("ready", NO_BUILDS)


def test_an_altered_engine_or_a_fleet_that_forbids_it_is_not_reused(renamed):
    rewrite(renamed["gate-1"].deployment / "current" / "people.trt")
    assert refresh(dry_run=True).engines[0].host == "gate-2"
    assert refresh("gate-1", dry_run=True).engines[0].source == "build"
    renamed.declare(names="people.names", fleet={"take_from_devices": False})
    assert refresh(dry_run=True).engines[0].source == "build"


@slow
def test_new_samples_are_judged_before_any_device_gets_the_manifest(renamed):
    before = engines_on(renamed), renamed.releases()
    renamed.declare(samples=str(shapes_pictures(Path("samples"), 2)))
    assert "reused and checked again" in refresh(dry_run=True).engines[0].reason
    renamed["gate-1"].double.set(wrong_outputs=0.2)
    try:
        assert statuses(refresh()) == ["failed", "failed"]
    finally:
        renamed["gate-1"].double.set(wrong_outputs=None)
    assert (engines_on(renamed), renamed.releases()) == before

    assert statuses(refresh()) == ["updated", "updated"]
    assert "accuracy" in renamed["gate-2"].manifest()["reused"]["checks_repeated"]
    assert (renamed.builds(), engines_on(renamed)) == (NO_BUILDS, before[0])


@slow
def test_two_spellings_of_a_new_model_share_one_build(renamed):
    renamed.train(seed=1)
    renamed.declare(more_deploys=[{"to": "gate-2", "models": ["people"], "path": "~/other"}])
    renamed.config.write_text(f'{renamed.config.read_text()}names = "people.names"\n')
    result = refresh()
    assert [engine.source for engine in result.engines] == ["build", "store"]
    assert sum(renamed.builds().values()) == 1
