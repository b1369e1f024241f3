"""The package as users install it, outside the checkout."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.support.darknet import write_model
from tests.support.data import ROOT
from tests.support.requirements import require, require_rtx

BUNDLED = ("builders", "images", "plugins", "targets")


def pip(*arguments):
    options = ["--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), *options], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", ROOT, "--wheel-dir", folder)
    return next(folder.glob("*.whl"))


def test_the_wheel_has_packages_that_hold_every_file(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert names == {
        ("orchestrator/bundled/" if folder in BUNDLED else "") + str(path.relative_to(ROOT))
        for folder in ("orchestrator", "orchestrate_oci", "orchestrate_runtime", *BUNDLED)
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_builds_an_engine(tmp_path, wheel, origin):
    require_rtx()
    require(origin == "wheel" or (ROOT / ".git").exists(), "a git checkout")
    site = tmp_path / "site"
    pip("install", wheel if origin == "wheel" else f"git+{ROOT.as_uri()}", "--target", site)
    write_model(tmp_path)

    def run(*command):
        env = {**os.environ, "PYTHONPATH": str(site)}
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    where = "from orchestrator.locations import bundled; print(bundled('builders'))"
    assert run(sys.executable, "-c", where).startswith(str(site))
    command = [sys.executable, site / "bin" / "orchestrate", "build", "-t", "rtx", "-m", "tiny"]
    assert "tiny for rtx: built" in run(*command)
    assert (tmp_path / "engines" / "rtx" / "tiny.trt.json").is_file()
