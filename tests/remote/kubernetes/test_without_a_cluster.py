"""What is decided before a cluster answers, or because it does not."""

import json
import socket
import sys
from pathlib import Path

import pytest

from orchestrator.config.hosts import Host
from orchestrator.config.pools import PoolSettings
from orchestrator.errors import Blocked, Unreachable
from orchestrator.options import Options
from orchestrator.platforms.environment import choose_environment
from orchestrator.platforms.facts import DockerFacts, Facts, Target
from orchestrator.remote.kubernetes import cluster
from orchestrator.remote.transports.connections import Connections
from tests.support.cli import orchestrate

POOL = Host(name="pool", kubernetes=PoolSettings())
T4 = Facts(gpu="Tesla T4", compute_capability="7.5", driver="550.54")


def test_a_pool_builds_in_the_image_and_under_the_key_of_a_docker_host_with_its_gpu():
    docker = T4.model_copy(update={"docker": DockerFacts(version="27", runtimes=("nvidia",))})
    box = choose_environment(
        Target(name="box", host=Host(name="box"), facts=docker), Options(), "trt8"
    )
    pool = Target(name="pool", host=POOL, facts=T4)
    found = choose_environment(pool, Options(), "trt8")
    assert (found.runner, found.image, found.fingerprint) == (
        "kubernetes",
        box.image,
        box.fingerprint,
    )
    with pytest.raises(Blocked, match="Leave out --runner"):
        choose_environment(pool, Options(runner="docker"), "trt8")


def test_without_the_extra_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "kubernetes", None)
    with pytest.raises(Blocked, match=r"pip install '\.\[kubernetes\]'"):
        Connections().cluster(POOL)


@pytest.mark.parametrize(
    "text", [None, "users: [token: hunter2", '{"users": [{"user": {"token": "hunter2"}}]}']
)
def test_a_bad_kubeconfig_is_named_and_not_quoted(tmp_path, monkeypatch, text):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("KUBECONFIG", str(path := tmp_path / "kubeconfig"))
    if text:
        path.write_text(text)
    with pytest.raises(Blocked, match="no credentials for the cluster of pool") as error:
        Connections().cluster(POOL)
    assert "hunter2" not in str(error.value)


def test_an_api_server_that_is_down_is_unreachable(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "RETRY_SECONDS", (0,))
    monkeypatch.setenv("KUBECONFIG", str(path := tmp_path / "kubeconfig"))
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        server = "https://{}:{}".format(*ours.getsockname())
        config = {
            "current-context": "a",
            "clusters": [{"name": "a", "cluster": {"server": server}}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "namespace": "builds"}}],
        }
        path.write_text(json.dumps(config))
        found = Connections().cluster(POOL)
        assert found.namespace == "builds"
        with pytest.raises(Unreachable, match=f"at {server}, did not answer.*refused"):
            found.job("any")


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["trt10"], 2, "either --target or --registry"),
        (["--registry=r.test/images"], 2, "Which image"),
        (["trt10", "--registry=https://ada:hunter2@r.test/images"], 2, "--registry is not"),
        (["trt10", "--target=pool"], 3, "Set `registry` under [store]"),
        (["trt10", "--target=pool", "--target=local"], 2, "both machines and pools"),
    ],
)
def test_images_push_says_what_it_lacks(tmp_path, monkeypatch, arguments, code, message):
    monkeypatch.chdir(tmp_path)
    Path("orchestrate.toml").write_text("[hosts.pool]\nkubernetes = {}\n")
    said = orchestrate("images", "push", *arguments, expect=code).stderr
    assert message in said
    assert "hunter2" not in said
