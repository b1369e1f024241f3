"""The `[store]` table, and hosts that are Kubernetes pools."""

from pathlib import Path

import pytest
import tomlkit

from orchestrator.config.load import load_config, parse_config
from orchestrator.errors import InputError
from orchestrator.fleet.desired import declared_deployments

STORE = '[store]\nregistry = "r.test/vision/engines"\n'
POOL = "[hosts.pool]\nkubernetes = {}\n"


def read(text):
    return parse_config(tomlkit.loads(text).unwrap(), Path("/project/orchestrate.toml"))


def test_variables_override_the_table_unless_they_are_empty(monkeypatch, tmp_path):
    monkeypatch.setenv("ORCHESTRATE_REGISTRY", "")
    monkeypatch.setenv("ORCHESTRATE_REGISTRY_READ_ONLY", "")
    store = read(f'{STORE}read-only = true\nca_bundle = "ca.pem"').store
    assert (store.registry, store.read_only) == ("r.test/vision/engines", True)
    assert store.ca_bundle == Path("/project/ca.pem")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ORCHESTRATE_REGISTRY", "http://localhost:5000/engines")
    monkeypatch.setenv("ORCHESTRATE_REGISTRY_READ_ONLY", "False")
    for store in (load_config().store, read(f"{STORE}read_only = true").store):
        assert (store.registry, store.read_only) == ("http://localhost:5000/engines", False)
    monkeypatch.setenv("ORCHESTRATE_REGISTRY_READ_ONLY", "maybe")
    with pytest.raises(InputError, match="READ_ONLY cannot be 'maybe'"):
        load_config()


@pytest.mark.parametrize(
    "address",
    [
        "",
        "r.test",
        "vision/engines",
        "r.test/Vision",
        "r.test/engines:latest",
        "r.test/../v2",
        "r.test:99999/engines",
        "https://ada:hunter2@r.test/engines",
    ],
)
@pytest.mark.parametrize("table", ["[store]", "[hosts.pool.kubernetes]"])
def test_a_bad_address_is_refused_and_not_repeated(table, address):
    with pytest.raises(InputError, match=r"\.registry is not the address") as error:
        read(f'{table}\nregistry = "{address}"')
    assert "hunter2" not in str(error.value)


def test_a_pool_takes_its_defaults_from_the_store_but_never_writes_to_a_read_only_one():
    table = '[hosts.pool.kubernetes]\npull-secrets = ["a", "b"]\n'
    host = read(STORE + table).hosts["pool"]
    pool = host.kubernetes
    assert (host.ssh, host.is_local, pool.registry_secret) == (None, False, "a")
    assert pool.registry == pool.image_registry == "r.test/vision/engines"
    pool = read(f"{STORE}read_only = true\n{table}").hosts["pool"].kubernetes
    assert (pool.registry, pool.image_registry) == (None, "r.test/vision/engines")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f'{POOL}ssh = "box"', "cannot have `ssh`"),
        (f'{POOL}app-image = "app"', "cannot have `app_image`"),
        ("[hosts.local]\nkubernetes = {}", "is this machine"),
        ("[hosts.pool]\nkubernetes = true", "kubernetes cannot be True"),
        ("[hosts.pool.kubernetes]\nnode_selecter = {}", "Did you mean 'node_selector'"),
        ('[hosts.pool.kubernetes]\nnamespace = "../x"', "namespace cannot be"),
        ('[hosts.pool.kubernetes]\nlimits = { "nvidia.com/gpu" = 2 }', "takes one GPU"),
        ('[hosts.pool.kubernetes]\nlimits = { memory = "16GB" }', "limits.memory cannot be"),
        ("[hosts.pool.kubernetes]\nrequests = { memory = 16 }", "requests.memory cannot be"),
    ],
)
def test_a_mistake_in_a_pool_is_named(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_nothing_is_deployed_to_a_pool():
    text = (
        f'{POOL}[hosts.gate]\n[models.m]\nsource = "m"\n[[deploy]]\nmodels = ["m"]\npath = "/e"\n'
    )
    assert [d.host.name for d in declared_deployments(read(text + 'to = "all"'))] == ["gate"]
    with pytest.raises(InputError, match="A pool only builds"):
        declared_deployments(read(text + 'to = "pool"'))
