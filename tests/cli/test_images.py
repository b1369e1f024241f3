import os
import zipfile
from pathlib import Path

import certifi
import pytest
import tomlkit

from orchestrator.config.hosts import Host, ImageSettings
from orchestrator.events import SILENT
from orchestrator.images.catalogue import catalogue, find_image
from orchestrator.images.recipe import recipe_for
from orchestrator.remote.jobs.workdir import Workdir
from orchestrator.remote.runners.docker.image_jobs import build_image, pull_image
from orchestrator.remote.transports.connections import Connections
from tests.rigs.bases import python_base
from tests.rigs.dockerd import Dockerd
from tests.rigs.image_servers import Index, Registry
from tests.rigs.sshd import SshClient, Sshd
from tests.support.cli import orchestrate
from tests.support.requirements import slow

NAME = "trt10"


def write_wheel(folder, name, version):
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", "print('from the wheel')")
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    return path


@pytest.fixture(scope="module")
def daemon():
    with Dockerd() as started:
        yield started


@pytest.fixture(scope="module")
def registry():
    with Registry(python_base()) as server:
        yield server


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """Nothing here runs numpy, so a small wheel of its name will do."""
    folder = tmp_path_factory.mktemp("wheels")
    for pin in find_image(NAME).pins:
        write_wheel(folder, *pin.split("=="))
    with Index(folder) as server:
        yield server


@pytest.fixture
def dockerd(daemon, monkeypatch):
    """This machine's Docker, with none of our images but with the layers of earlier tests."""
    monkeypatch.setenv("DOCKER_HOST", daemon.env["DOCKER_HOST"])
    yield daemon
    for tag in daemon.tags():
        if tag.startswith("trt-orchestrator:"):
            daemon.docker("rmi", "--no-prune", tag)


@pytest.fixture
def configure(registry, index, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(**settings):
        images = {"mirror": registry.address, **index.settings, **settings}
        config = {"images": images, "hosts": {"board": {"ssh": "board"}}}
        Path("orchestrate.toml").write_text(tomlkit.dumps(config))
        return images

    write()
    return write


def only_target(*arguments, **options):
    [target] = orchestrate("images", *arguments, "--json", **options).json["targets"]
    return target


def test_list_and_render_need_no_docker(tmp_path):
    alone = {"cwd": tmp_path, "env": {**os.environ, "PATH": ""}}
    listed = orchestrate("images", "list", "--json", **alone).json["images"]
    assert [image["name"] for image in listed] == [image.name for image in catalogue()]
    rendered = orchestrate("images", "render", "trt8", **alone).stdout
    assert rendered.startswith("FROM nvcr.io/nvidia/tensorrt:23.08-py3\n")
    assert "Did you mean 'trt8'" in orchestrate("images", "render", "trt8x", expect=2).text
    assert "has no Docker" in orchestrate("images", "build", NAME, expect=3, **alone).text


@slow
def test_the_bases_digest_is_recorded_and_can_be_locked(dockerd, configure, registry):
    image = only_target("build", NAME)["image"]
    assert image["base_digest"] == registry.digest
    [held] = only_target("list", "--target", "local")["images"]
    assert (held["tag"], held["base_digest"]) == (image["reference"], registry.digest)

    configure(digests={image["base"]: registry.digest})
    locked = only_target("build", NAME)["image"]
    assert locked["base"] == f"{image['base']}@{registry.digest}"

    configure(digests={image["base"]: "sha256:" + "0" * 64})
    assert "base image cannot be pulled" in only_target("build", NAME, expect=1)["error"]


@slow
def test_prune_removes_only_our_spare_images(dockerd, configure):
    current = only_target("build", NAME)["image"]
    outdated, in_use = "trt-orchestrator:trt8.6.1-0", "trt-orchestrator:trt8.6.1-1"
    dockerd.docker("tag", current["reference"], outdated)
    dockerd.docker("tag", current["base"], "trt-orchestrator:the-users-own")
    Path("Dockerfile").write_text(f"FROM {outdated}\nENV A=b\n")
    dockerd.docker("build", "--tag", in_use, "--tag", "detector:1", ".")
    container = dockerd.docker("create", in_use, "python3").strip()
    before = set(dockerd.tags())

    assert only_target("prune", "--dry-run")["removed"] == [outdated]
    assert set(dockerd.tags()) == before
    assert only_target("prune")["removed"] == [outdated]
    assert only_target("prune", "--all")["removed"] == [current["reference"]]
    assert set(dockerd.tags()) == before - {outdated, current["reference"]}
    dockerd.docker("rm", container)

    # Its job is still on record as a success, which must not count.
    assert only_target("build", NAME)["image"]["reference"] in dockerd.tags()


@slow
def test_push_gives_a_board_an_image_without_its_fetching_anything(
    dockerd, configure, registry, index, tmp_path, monkeypatch
):
    client = SshClient(tmp_path / "laptop")
    client.activate(monkeypatch)
    with Dockerd() as theirs, Sshd(tmp_path / "board", env=theirs.env) as server:
        client.add("board", server)
        pushed = only_target("push", NAME, "--target", "board")
        assert pushed["sent"]
        assert theirs.tags() == [pushed["tag"]]
        assert not only_target("push", NAME, "--target", "board")["sent"]

        fetched = len(registry.served), len(index.served)
        image = only_target("build", NAME, "--target", "board")["image"]
        assert (len(registry.served), len(index.served)) == fetched
        assert image["digest"] == dockerd.inspect(pushed["tag"])["Id"]
        assert image["base_digest"] == registry.digest
        assert (
            "not for board"
            in only_target("push", "jetpack5.1", "--target=board", expect=3)["error"]
        )


@slow
def test_a_base_is_pulled_for_the_boards_platform(dockerd, configure, registry):
    settings = ImageSettings(**configure())
    recipe = recipe_for(find_image("jetpack7.1"), settings)
    with Connections() as connections:
        workspace = Workdir(connections.open(Host(name="local")))
        # The same tag serves x86, and this machine may hold that one already.
        assert pull_image(recipe.base, workspace, SILENT).digest == registry.digest
        assert dockerd.inspect(recipe.base)["Architecture"] == "amd64"
        build_image(recipe, settings, workspace, SILENT, "linux/arm64")
    assert dockerd.inspect(recipe.tag)["Architecture"] == "arm64"


@slow
def test_buildkit_builds_with_the_users_wheel_and_certificates(
    dockerd, configure, index, tmp_path, monkeypatch
):
    wheel = write_wheel(tmp_path, "tensorrt", "10.16.1")
    dockerd.add_base("own-base:1", python_base())
    configure(
        base={NAME: "own-base:1"},
        index_url=f"http://{index.address}/open",
        bindings_wheel=wheel.name,
        ca_bundle=certifi.where(),
    )
    # The client that came with the daemon: a newer one may lack its BuildKit plugin.
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    monkeypatch.setenv("DOCKER_BUILDKIT", "1")
    outcome = orchestrate("images", "build", NAME, "--json", "--verbose")
    assert "exporting to image" in outcome.stderr
    tag = outcome.json["targets"][0]["image"]["reference"]
    imported = dockerd.docker("run", "--rm", "--network=none", tag, "python3", "-cimport tensorrt")
    assert imported == "from the wheel\n"


@slow
def test_an_index_that_refuses_is_explained_without_the_token(dockerd, configure, index):
    token = "t0ken" * 5
    dockerd.add_base("fresh-base:1", python_base())
    configure(base={NAME: "fresh-base:1"}, index_url=f"http://{index.address}/simple/{token}")
    outcome = orchestrate("images", "build", NAME, "--verbose", expect=1)
    assert "could not fetch its packages" in outcome.stdout
    assert "/simple/****" in outcome.stderr
    assert token not in outcome.text
    assert dockerd.containers() == []
