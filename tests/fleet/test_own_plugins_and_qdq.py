"""A release with a user's plugin library, and one with a model that came quantised."""

import json

import pytest
import tomlkit

from orchestrator import InputError
from orchestrator.fleet import refresh, rollback, status
from tests.doubles import build_plugin_library
from tests.rigs.fleet import APPLICATION, PATH, states, statuses
from tests.support.plugins import pass_for_aarch64, write_plugin_model
from tests.support.quantised import write_quantised
from tests.support.requirements import slow


def declare(config, hosts, models):
    deploy = {"to": "all", "models": list(models), "path": PATH, **APPLICATION}
    hosts = {name: {} for name in hosts}
    config.write_text(tomlkit.dumps({"hosts": hosts, "models": models, "deploy": [deploy]}))


@slow
def test_a_library_is_deployed_checked_and_rolled_back_with_its_engine(pair, monkeypatch):
    pass_for_aarch64(monkeypatch)
    write_plugin_model(pair.project / "house.onnx")
    write_quantised(pair.project / "q.onnx")
    library = build_plugin_library(pair.project / "libs/warp.so", "HouseWarp")
    house = {"source": "house.onnx", "plugin_library": ["libs/warp.so"]}
    quantised = {"source": "q.onnx", "precision": "int8"}
    declare(pair.config, pair.boards, {"house": house, "q": quantised})
    assert statuses(refresh()) == ["updated", "updated"]
    current, first = pair["gate-2"].deployment / "current", library.read_bytes()
    assert (current / "libwarp.so").read_bytes() == first
    assert json.loads((current / "q.engine.json").read_text())["build"]["precision"] == "int8"

    build_plugin_library(library, "HouseWarp", "-s")
    found = status("gate-2")
    assert states(found) == ["stale", "current"]
    assert found.devices[0].models[0].reason == "plugin libwarp.so changed"
    assert statuses(refresh("gate-2")) == ["updated"]
    assert (current / "libwarp.so").read_bytes() == library.read_bytes()
    rollback("gate-2")
    assert (current / "libwarp.so").read_bytes() == first


def test_two_libraries_of_one_name_cannot_share_a_release(tmp_path):
    write_plugin_model(tmp_path / "house.onnx")
    models = {}
    for name in ("a", "b"):
        build_plugin_library(tmp_path / name / "libwarp.so", name)
        models[name] = {"source": "house.onnx", "plugin_library": f"{name}/libwarp.so"}
    declare(config := tmp_path / "orchestrate.toml", ["gate"], models)
    with pytest.raises(InputError, match=r"differ, but would both be libwarp\.so"):
        status(config=config)
