import json
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from orchestrator.images.catalogue import catalogue
from tests.rigs.bases import pip_target
from tests.support.requirements import slow

DISTINCT = {(image.python, image.architecture, image.pins): image for image in catalogue()}


@pytest.mark.parametrize("image", DISTINCT.values(), ids=lambda image: image.name)
@slow
def test_pins_resolve_and_leave_nothing_out(image, tmp_path):
    pins = [*image.pins, *filter(None, [image.pip])]
    options = ["--dry-run", "--no-deps", "--quiet", "--report=-", f"--target={tmp_path}"]
    target = pip_target(image.python, image.architecture)
    report = subprocess.check_output(
        [sys.executable, "-m", "pip", "install", *options, *target, *pins]
    )

    found = json.loads(report)["install"]
    versions = {canonicalize_name(f["metadata"]["name"]): f["metadata"]["version"] for f in found}
    assert {f"{name}=={version}" for name, version in versions.items()} == set(pins)
    # The images have no Python headers, so only pure Python may come as source.
    sources = {f["metadata"]["name"] for f in found if ".whl" not in f["download_info"]["url"]}
    assert sources <= {"termcolor"}
    markers = {"python_version": image.python, "platform_machine": image.architecture, "extra": ""}
    for package in found:
        for need in map(Requirement, package["metadata"].get("requires_dist", ())):
            if not need.marker or need.marker.evaluate(markers):
                assert versions[canonicalize_name(need.name)] in need.specifier
