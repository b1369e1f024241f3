import json
import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

import orchestrator
from tests.support.data import ROOT
from tests.support.gpu_box import build_on, gpu_box
from tests.support.requirements import old_python
from tests.support.shapes import SHAPES_CFG, shapes_pictures


class Application:
    """A folder with a TensorRT double, in which `scenarios.py` uses the runtime."""

    def __init__(self, folder, version, frames, **settings):
        self.folder, self.frames = folder, frames
        self.target, self.double = gpu_box(folder, version, **settings)

    def build(self, out, source=SHAPES_CFG, **options):
        result = build_on(self.target, source, self.folder / out, **options)
        assert result.engine, result.reason
        return result.engine

    def expect(self, source=SHAPES_CFG, **options):
        """Write what `run` finds in the frames, for `scenarios.assert_expected`."""
        found = orchestrator.run(source, self.frames, **options).to_json()["images"]
        (self.folder / "expected.json").write_text(json.dumps(found))
        np.save(self.folder / "frames.npy", np.stack([cv2.imread(str(p)) for p in self.frames]))

    def execute(self, script, *arguments, opencv=False):
        """Python 3.6 has no OpenCV here."""
        done = subprocess.run(
            [sys.executable if opencv else old_python("3.6"), script, *map(str, arguments)],
            cwd=self.folder,
            env={**os.environ, "PYTHONPATH": f"{ROOT}:{self.double.folder}"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def play(self, scenario, *arguments, **how):
        return self.execute(Path(__file__).with_name("scenarios.py"), scenario, *arguments, **how)


@pytest.fixture(scope="session")
def frames(tmp_path_factory):
    paths = sorted(shapes_pictures(tmp_path_factory.mktemp("frames"), 3).glob("*.png"))
    for path in paths:
        cv2.imwrite(str(path), cv2.resize(cv2.imread(str(path)), (320, 180)))
    return paths


@pytest.fixture
def application(tmp_path, frames):
    return lambda version="8.5.2.2", **settings: Application(tmp_path, version, frames, **settings)
