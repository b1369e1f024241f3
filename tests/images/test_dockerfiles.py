import re
from itertools import groupby
from pathlib import Path

import pytest

from orchestrator.config.hosts import ImageSettings
from orchestrator.errors import InputError
from orchestrator.images.catalogue import catalogue, find_image, images_for
from orchestrator.images.dockerfile import checked_address, context_files, render
from orchestrator.images.recipe import recipe_for
from orchestrator.platforms.boards import jetpacks
from orchestrator.values import parse_version

SNAPSHOT = Path(__file__).with_name("dockerfiles.txt")
DIGEST = "sha256:" + "ab" * 32
WHEEL = "tensorrt-8.2.1.9-cp36-none-linux_aarch64.whl"


def recipe(name="trt8", **settings):
    return recipe_for(find_image(name), ImageSettings(**settings))


def dockerfile(name="trt8", **settings):
    return render(recipe(name, **settings), ImageSettings(**settings))


def snapshot():
    """Every Dockerfile. Those that differ only in their first line share the rest."""
    parts = [(image.name, *dockerfile(image.name).split("\n", 1)) for image in catalogue()]
    bodies = list(dict.fromkeys(body for _, _, body in parts))
    parts.sort(key=lambda part: bodies.index(part[2]))
    return "\n".join(
        "".join(f"[{name}] {first}\n" for name, first, _ in group) + body
        for body, group in groupby(parts, key=lambda part: part[2])
    )


def test_every_dockerfile_matches_the_snapshot():
    """After a deliberate change, run this module to renew it."""
    assert snapshot() == SNAPSHOT.read_text()


@pytest.mark.parametrize("image", catalogue(), ids=lambda image: image.name)
def test_everything_is_pinned_and_needs_no_buildkit(image):
    assert re.search(r":r?\d+\.\d+", image.base)
    assert all(re.fullmatch(r"[a-z0-9-]+==[\d.]+", pin) for pin in image.pins)
    assert not re.search(r"--mount|<<|--chmod|--link|syntax=|^ARG", dockerfile(image.name), re.M)


@pytest.mark.parametrize("release", jetpacks(), ids=lambda release: release.name)
def test_each_jetpack_has_an_image_with_its_python(release):
    images = images_for("aarch64", release.l4t)
    is_preview = release.l4t.startswith("34.")
    assert bool(images) == (parse_version(release.name) >= (4, 3) and not is_preview)
    assert all(image.python == release.python for image in images)


def test_the_tag_follows_content_and_not_the_way_it_is_fetched(tmp_path):
    wheel = tmp_path / WHEEL
    wheel.write_bytes(b"PK one")
    tags = [
        recipe().tag,
        recipe(base={"trt8": "acme/trt:1"}).tag,
        recipe(digests={find_image("trt8").base: DIGEST}).tag,
        recipe(bindings_wheel=wheel).tag,
    ]
    wheel.write_bytes(b"PK two")
    assert len({*tags, recipe(bindings_wheel=wheel).tag}) == 5
    fetching = {"index_url": "https://a:b@index.test", "proxy": "http://p:1", "network": "host"}
    assert recipe(**fetching).tag == tags[0]


@pytest.mark.parametrize("key", ["nvcr.io", "mirror.test:5000/ngc"])
def test_a_digest_is_locked_behind_a_mirror(key):
    settings = {
        "mirror": "https://mirror.test:5000/ngc/",
        "digests": {f"{key}/nvidia/tensorrt:23.08-py3": DIGEST},
    }
    expected = f"FROM mirror.test:5000/ngc/nvidia/tensorrt:23.08-py3@{DIGEST}\n"
    assert dockerfile(**settings).startswith(expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"base": {"trt8": "ubuntu:22.04\nRUN true"}},
        {"base": {"trt8": "ubuntu:22.04\n"}},
        {"base": {"trt8": "ubuntu AS other"}},
        {"base": {"trt8": "${HOME}"}},
        {"base": {"trt8": "--platform=x"}},
        {"base": {"trt9": "ubuntu"}},
        {"mirror": "https://me:hunter2@mirror.test"},
        {"digests": {"nvcr.io/nvidia/tensorrt:23.08-py3": "latest"}},
        {"index_url": "http://me:hunter2@index.test;true/simple"},
        {"index_url": "http://me:hunter2/x@index.test/simple"},
        {"index_url": "me:hunter2@index.test"},
        {"bindings_wheel": Path(__file__)},
    ],
)
def test_a_setting_that_is_more_than_a_name_is_refused(settings):
    with pytest.raises(InputError) as refusal:
        dockerfile(**settings)
    assert "hunter2" not in str(refusal.value)


def test_a_proxy_needs_a_scheme():
    with pytest.raises(InputError, match="`proxy`"):
        checked_address(ImageSettings(proxy="proxy.test:3128"), "proxy")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("-----BEGIN CERTIFICATE-----\n-----BEGIN RSA PRIVATE KEY-----\n", "private key"),
        ("MIIB", "no certificate"),
    ],
)
def test_a_ca_bundle_holds_certificates_only(tmp_path, text, cause):
    (tmp_path / "ca.crt").write_text(text)
    with pytest.raises(InputError, match=cause):
        context_files(recipe(), ImageSettings(ca_bundle=tmp_path / "ca.crt"))


if __name__ == "__main__":
    SNAPSHOT.write_text(snapshot())
