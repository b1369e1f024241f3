"""Real containers, and real TensorRT-RTX in an image that is made from the rendered Dockerfile."""

import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import pytest
import tomlkit

from orchestrator.config.hosts import Host
from orchestrator.errors import BuildFailed, Unreachable
from orchestrator.files import sha256_of
from orchestrator.images.catalogue import find_image
from orchestrator.platforms.facts import DockerFacts, Facts
from orchestrator.remote.jobs.failures import explain
from orchestrator.remote.jobs.job import PYTHON, Job
from orchestrator.remote.jobs.scripts import call_script
from orchestrator.remote.jobs.workdir import Workdir
from orchestrator.remote.runners.docker.api import ask_docker
from orchestrator.remote.runners.docker.image_jobs import describe_image
from orchestrator.remote.runners.docker.launcher import DockerLauncher, discard_container
from orchestrator.remote.runners.docker.runner import NO_GPU, GpuAccess, gpu_access
from orchestrator.remote.transports.connections import Connections
from tests.rigs.bases import download_wheels, python_base
from tests.rigs.dockerd import Dockerd
from tests.rigs.image_servers import Index
from tests.rigs.sshd import Sshd
from tests.support.cli import orchestrate
from tests.support.darknet import write_model
from tests.support.requirements import slow

pytestmark = slow

BASE = "python-base:1"
USER = 54321
PROXY_PASSWORD = "pr0xy-pass"


@pytest.fixture(scope="module")
def dockerd():
    with Dockerd() as daemon:
        daemon.add_base(BASE, python_base())
        yield daemon


@pytest.fixture(scope="module")
def index():
    download_wheels(find_image("rtx").pins)
    with Index() as server:
        yield server


@pytest.fixture
def workspace(dockerd, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", dockerd.env["DOCKER_HOST"])
    host = Host(name="local", workdir=str(tmp_path / "a b:é,c"), memory_limit_mib=96)
    with Connections() as connections:
        workspace = Workdir(connections.open(host))
        yield workspace
        for job in workspace.list():
            discard_container(workspace, job.id)


@pytest.fixture
def project(tmp_path, index, monkeypatch):
    write_model(tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    # Nothing goes through the proxy, since the index is on loopback.
    monkeypatch.delenv("no_proxy", raising=False)
    proxy = f"http://me:{PROXY_PASSWORD}@{index.address}"
    config = {
        "images": {"base": {"rtx": BASE}, "proxy": proxy, **index.settings},
        "hosts": {"box": {"ssh": "box"}},
    }
    Path("orchestrate.toml").write_text(tomlkit.dumps(config))
    return tmp_path / "project"


@pytest.fixture
def docker_config(tmp_path, monkeypatch):
    """The config.json of the Docker client, which does not exist yet."""
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    return tmp_path / "config.json"


@pytest.fixture
def dead_address():
    """A port of ours that refuses connections."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield "{}:{}".format(*bound.getsockname())


@pytest.fixture
def unpullable_image(dockerd, dead_address):
    tag = f"{dead_address}/base:1"
    dockerd.docker("tag", BASE, tag)
    return tag


def runner_of(workspace, access=NO_GPU, image=BASE):
    return DockerLauncher(workspace, describe_image(workspace, image), access)


def script(code, job_id="job"):
    return Job(id=job_id, title="a script", command=(PYTHON, "-c", code))


def build_with_rtx(dockerd, index, *flags):
    outcome = orchestrate("build", "--model", "tiny.cfg", *flags, "--json", "--verbose")
    [build] = outcome.json["builds"]
    manifest = json.loads(Path(build["manifest"]).read_text())
    engine = Path(build["engine"])
    assert build["status"] == "built"
    assert b"trt" in engine.read_bytes()[:4]
    assert sha256_of(engine) == manifest["engine"]["sha256"]
    assert (manifest["build"]["runner"], manifest["build"]["tensorrt"]) == ("docker", "1.7.1.116")
    assert index.downloads("tensorrt_rtx_cu13_libs") == 1
    assert dockerd.containers() == []
    return outcome


def test_a_local_build_leaks_no_credentials(dockerd, index, project, workspace, orchestrate_home):
    outcome = build_with_rtx(dockerd, index, "--target", "rtx", "--runner", "docker")

    secrets = [PROXY_PASSWORD, Index.PASSWORD, quote(Index.PASSWORD, safe="")]
    assert not any(secret in outcome.text for secret in secrets)
    places = [
        dockerd.folder / "data",
        dockerd.folder / "log",
        orchestrate_home,
        project / "engines",
    ]
    search = ["grep", "-rlF", "--devices=skip", *(f"-e{secret}" for secret in secrets), *places]
    found = subprocess.run(search, capture_output=True)
    assert (found.stdout, found.returncode) == (b"", 1)


def test_a_build_over_ssh_leaves_no_file_of_roots(dockerd, index, project, client, tmp_path):
    home = Path(tempfile.mkdtemp())  # pytest's own folders are closed to other users.
    os.chown(home, USER, USER)
    dockerd.admit(USER)
    as_user = f'setpriv --reuid={USER} --regid={USER} --clear-groups sh -c "$SSH_ORIGINAL_COMMAND"'
    env = {**dockerd.env, "HOME": home, "ORCHESTRATE_LOCKS": home / "locks"}
    try:
        with Sshd(tmp_path / "box", env=env, ForceCommand=f"cd && {as_user}") as server:
            client.add("box", server)
            build_with_rtx(dockerd, index, "--target", "box", "--generation", "rtx")
            assert server.logins == 1
        assert list(home.rglob("out/engine"))
        assert {path.lstat().st_uid for path in home.rglob("*")} == {USER}
    finally:
        shutil.rmtree(home)


def test_a_build_through_a_jump_host(dockerd, index, project, client, tmp_path):
    with Sshd(tmp_path / "jump") as jump, Sshd(tmp_path / "box", env=dockerd.env) as server:
        client.add("jump", jump)
        client.add("box", server, ProxyJump="jump")
        build_with_rtx(dockerd, index, "--target", "box", "--generation", "rtx")
        assert (jump.logins, server.logins) == (1, 1)


def test_a_container_has_no_network_and_no_privileges(workspace, dockerd, tmp_path):
    lent = tmp_path / "NvInfer.h"
    lent.write_text("header")
    code = f"""if True:
        import json, os, socket
        capabilities = open("/proc/self/status").read().split("CapEff:")[1].split()[0]
        print(json.dumps([
            [name for _, name in socket.if_nameindex()], int(capabilities, 16), os.getgroups(),
            open("{lent}").read(), os.access("{lent}", os.W_OK),
        ]))"""
    access = GpuAccess({}, groups=("44",), lent_files=(str(lent),))
    workspace.submit(script(code), runner_of(workspace, access))
    interfaces, capabilities, groups, header, writable = json.loads(workspace.wait("job").log_tail)
    assert (interfaces, capabilities, header, writable) == (["lo"], 0, "header", False)
    assert 44 in groups
    [container] = dockerd.containers()
    assert dockerd.inspect(container)["Config"]["Labels"] == {"trt-orchestrator.job": "job"}


def test_the_docker_clients_proxies_do_not_reach_a_container(
    workspace, dockerd, docker_config, dead_address
):
    proxy = f"http://me:{PROXY_PASSWORD}@{dead_address}"
    proxies = dict.fromkeys(["httpProxy", "httpsProxy", "ftpProxy", "allProxy", "noProxy"], proxy)
    docker_config.write_text(json.dumps({"proxies": {"default": proxies}}))
    code = "import os; print(*os.environ.items())"
    plain = dockerd.docker("run", "--rm", "--network=none", BASE, "python3", "-c", code)
    assert PROXY_PASSWORD in plain

    workspace.submit(script(code), runner_of(workspace))
    status = workspace.wait("job")
    assert (status.state, "HOME" in status.log_tail) == ("succeeded", True)
    assert PROXY_PASSWORD not in status.log_tail
    [container] = dockerd.containers()
    assert PROXY_PASSWORD not in dockerd.docker("inspect", container)


@pytest.mark.parametrize(
    ("name", "value"), [("DOCKER_CONTENT_TRUST", "1"), ("DOCKER_DEFAULT_PLATFORM", "linux/s390x")]
)
def test_settings_for_pulls_do_not_stop_a_job_in_a_local_image(
    workspace, docker_config, unpullable_image, monkeypatch, name, value
):
    monkeypatch.setenv(name, value)
    workspace.submit(script("pass"), runner_of(workspace, image=unpullable_image))
    assert workspace.wait("job").state == "succeeded"


def test_an_image_that_was_removed_in_the_meantime_is_not_pulled(
    workspace, dockerd, unpullable_image
):
    runner = runner_of(workspace, image=unpullable_image)
    dockerd.docker("rmi", unpullable_image)
    with pytest.raises(BuildFailed, match=r"(?i)refused: no such image"):
        workspace.submit(script("pass"), runner)


def test_a_refusal_is_given_in_the_daemons_words_alone(workspace):
    access = GpuAccess({}, lent_files=("/no/such/file",))
    with pytest.raises(BuildFailed) as raised:
        workspace.submit(script("pass"), runner_of(workspace, access))
    assert re.fullmatch(
        "Docker on local refused: invalid mount .*/no/such/file", raised.value.cause
    )


def test_a_container_killed_by_its_memory_limit_is_reported_as_such(workspace):
    runner = runner_of(workspace)
    workspace.submit(script("hoard = b'x' * (1 << 30)"), runner)
    error = explain(workspace.wait("job"), runner)
    assert "ran out of memory at its limit of 96 MiB" in error.cause
    assert "memory_limit_mib" in error.remedy

    # The same id again: the dead container is replaced, and its fate is not the new one's.
    workspace.submit(script("import os; os.kill(os.getpid(), 9)"), runner)
    assert runner.diagnose(workspace.wait("job")) is None


def test_clients_that_start_one_job_at_once_run_it_once(workspace, tmp_path):
    job = script("open('out/runs', 'a').write('x')")
    runner = runner_of(workspace)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: workspace.submit(job, runner), range(4)))
    assert workspace.wait("job").state == "succeeded"
    workspace.collect("job", tmp_path / "out")
    assert (tmp_path / "out" / "runs").read_text() == "x"


@pytest.mark.parametrize("moment", ["create", "start"])
def test_a_client_that_loses_a_race_for_the_container_tries_again(
    workspace, dockerd, monkeypatch, moment
):
    """Another client takes the name just before `create`, or removes ours just before `start`."""
    runner, replies = runner_of(workspace), []

    def interfering(*arguments, **options):
        if not replies and moment == "create":
            dockerd.docker("create", "--name", runner.name_of("job"), BASE, "python3")
        replies.append(call_script(*arguments, **options))
        if len(replies) == 1 and moment == "start":
            dockerd.docker("rm", runner.name_of("job"))
        return replies[-1]

    monkeypatch.setattr("orchestrator.remote.runners.docker.launcher.call_script", interfering)
    workspace.submit(script("pass"), runner)
    assert (workspace.wait("job").state, len(replies)) == ("succeeded", 2)


def test_cancelling_ends_the_container(workspace, dockerd):
    workspace.submit(script("import time; time.sleep(600)"), runner_of(workspace))
    assert workspace.cancel("job").cancelled
    discard_container(workspace, "job")
    assert dockerd.containers() == []


@pytest.mark.parametrize("runtimes", [(), ("nvidia",)])
def test_a_missing_gpu_runtime_is_explained(workspace, dockerd, runtimes):
    access = gpu_access(workspace.transport, Facts(docker=DockerFacts(runtimes=runtimes)))
    with pytest.raises(BuildFailed, match="Docker has no NVIDIA runtime"):
        workspace.submit(script("pass"), runner_of(workspace, access))
    assert dockerd.containers() == []


@pytest.mark.parametrize(
    ("flaw", "cause"),
    [("ENV PATH=/bin", "python3.*not found"), ("ENV PYTHONHOME=/none", "before its job began")],
)
def test_an_image_without_a_working_python_is_explained(workspace, dockerd, tmp_path, flaw, cause):
    (tmp_path / "Dockerfile").write_text(f"FROM {BASE}\n{flaw}\n")
    dockerd.docker("build", "--tag=flawed", tmp_path)
    with pytest.raises(BuildFailed, match=cause):
        workspace.submit(script("pass"), runner_of(workspace, image="flawed"))
    assert dockerd.containers() == []


def test_a_daemon_that_is_down_or_hangs_ends_in_an_error(workspace, dockerd, monkeypatch):
    path = dockerd.folder / "other"
    monkeypatch.setenv("DOCKER_HOST", f"unix://{path}")
    with pytest.raises(Unreachable, match=r"hung up.*other"):
        describe_image(workspace, BASE)
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(str(path))
        silent.listen()
        with pytest.raises(Unreachable, match="did not answer"):
            ask_docker(workspace.transport, lambda api: api.info(), deadline=1)
