"""All that the first release offered is still offered. Additions pass."""

import subprocess
import sys

import pytest

from tests.compatibility import surface
from tests.compatibility.scenarios import SCENARIOS, play, trained_model
from tests.compatibility.snapshots import assert_kept, breaks, frozen
from tests.support.data import ROOT

IMPORT_EVERYTHING = """
import importlib, pkgutil, orchestrator
for module in pkgutil.walk_packages(orchestrator.__path__, "orchestrator."):
    if not module.name.endswith(".__main__"):
        importlib.import_module(module.name)
from tests.compatibility.surface import kind_of, public
for name, value in public().items():
    print(name, kind_of(value))
"""


def test_the_python_api_and_the_manifests_records():
    assert_kept("api", surface.api())


def test_a_results_plan(tmp_path):
    assert_kept("plan", surface.plan(tmp_path))


def test_fetchs_files(tmp_path):
    assert_kept("fetched", surface.fetched(trained_model(tmp_path / "models")))


def test_no_submodule_hides_a_public_name():
    """In a new process, where no public name has been looked up before the imports."""
    said = subprocess.check_output([sys.executable, "-c", IMPORT_EVERYTHING], cwd=ROOT, text=True)
    kinds = dict(line.split(" ", 1) for line in said.splitlines())
    released = {name: entry["kind"] for name, entry in frozen("api").items() if name in kinds}
    assert released.items() <= kinds.items()
    assert "module" not in kinds.values()


def test_the_commands_and_their_flags():
    assert_kept("commands", surface.commands())


def test_the_keys_of_the_config(tmp_path):
    assert_kept("config", surface.config(tmp_path))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_json_keys_and_exit_codes(scenario, tmp_path, monkeypatch):
    assert_kept(f"json/{scenario}", play(scenario, tmp_path, monkeypatch))


def test_every_command_has_a_json_case_that_succeeds():
    cases = [case for scenario in SCENARIOS for case in frozen(f"json/{scenario}").items()]
    lines = [f"orchestrate {line} " for line, case in cases if case.get("exit_code") == 0]
    commands = [name for name, command in frozen("commands").items() if not command["is_group"]]
    assert [c for c in commands if not any(line.startswith(f"{c} ") for line in lines)] == []


@pytest.mark.parametrize(
    ("today", "is_kept"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a, b=1, d=0, *, e=0, c=2: None, True),
        (lambda a=0, b=1, *, c=2: None, True),
        (lambda a, b=1: None, False),
        (lambda z, b=1, *, c=2: None, False),
        (lambda a, d=0, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
        (lambda a, b=1, *, c=3: None, False),
    ],
)
def test_only_additions_pass(today, is_kept):
    released = surface.parameters_of(lambda a, b=1, *, c=2: None)
    assert any(breaks(released, surface.parameters_of(today))) != is_kept
