"""What the first release stored, with an engine from the TensorRT double.

Never edit version-1/: a later format gets a folder of its own.
"""

import json
import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator.config.load import load_config
from orchestrator.formats.lookup import find_models
from orchestrator.options import Options
from orchestrator.store.engines import Store
from orchestrator.store.identity import identify
from orchestrator.store.publish import require_replaceable
from orchestrator.values import digest_of

FROZEN = Path(__file__).parent / "version-1"
[MANIFEST] = FROZEN.glob("store/engines/*/manifest.json")


@pytest.fixture
def store(tmp_path):
    return Store(shutil.copytree(FROZEN / "store", tmp_path / "store"))


def is_within(old, new):
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    return old == new


def test_the_manifest_opens_whole():
    read = orchestrator.read_manifest(MANIFEST)
    assert is_within(json.loads(MANIFEST.read_text()), read.model_dump(mode="json"))
    assert Options.model_validate(read.options).workspace == 512


def test_a_manifests_path_may_be_text():
    assert orchestrator.read_manifest(str(MANIFEST)) == orchestrator.read_manifest(MANIFEST)


def test_the_same_project_still_finds_its_engine_and_its_timings(store, tmp_path):
    """A changed key would rebuild every fleet."""
    manifest = orchestrator.read_manifest(MANIFEST)
    model_set = find_models("tiny", Options(), load_config(FROZEN / "project" / "orchestrate.toml"))
    [model] = model_set.models
    identity = identify(model, model_set.options, manifest.fingerprint, store.digests)
    assert store.get(digest_of(identity)).manifest == manifest
    assert len(store.timing_caches.copy_to(manifest.fingerprint, tmp_path)) == 1

    shutil.copy(MANIFEST, tmp_path / "tiny.trt.json")
    require_replaceable(
        shutil.copy(MANIFEST.with_name("tiny-96x64.trt"), tmp_path / "tiny.trt"),
        model,
        store.digests,
    )


def test_every_key_of_the_config_still_opens():
    config = load_config(FROZEN / "project" / "orchestrate.toml")
    assert [host.name for host in config.select_hosts("gates")] == ["gate", "gate-2"]
    assert config.hosts["gate-2"].images.network == "host"
    assert config.models["everything"].shape["x"].max == (4, 3, 64, 64)
    assert (config.deploy[0].precision, config.deploy[0].models) == ("int8", ("tiny",))


def test_a_later_format_is_refused_not_misread(store, tmp_path):
    (store.root / "format").write_text("2\n")
    with pytest.raises(orchestrator.InputError, match="later release"):
        Store(store.root)
    (tmp_path / "m.json").write_text(
        json.dumps({**json.loads(MANIFEST.read_text()), "schema_version": 2})
    )
    with pytest.raises(orchestrator.InputError, match="later release"):
        orchestrator.read_manifest(tmp_path / "m.json")
