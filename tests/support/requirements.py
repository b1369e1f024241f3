"""Real programs that some tests need. They are optional on a laptop, and required in CI."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

slow = pytest.mark.skipif(
    not os.environ.get("ORCHESTRATE_TEST_EVERYTHING"),
    reason="takes minutes; set ORCHESTRATE_TEST_EVERYTHING, as CI does",
)


def require(available, what):
    """Skip the test without `what`, but fail it in CI, which installs everything."""
    if available:
        return
    if os.environ.get("ORCHESTRATE_TEST_EVERYTHING"):
        pytest.fail(f"needs {what}")
    pytest.skip(f"needs {what}")


def old_python(version):
    """An interpreter with numpy, as a Jetson has it. `.ci/run` provides 3.6 and 3.8."""
    variable = "ORCHESTRATE_TEST_PYTHON" + version.replace(".", "")
    path = shutil.which(os.environ.get(variable, ""))
    require(path, f"Python {version} with numpy, named by {variable}")
    return Path(path)


def require_rtx():
    from importlib.util import find_spec

    require(find_spec("tensorrt_rtx"), f"TensorRT-RTX, which has no wheel for {sys.platform}")


def compile_library(*arguments, compiler="cc", **options):
    require(shutil.which(compiler), "a C and C++ compiler")
    subprocess.run([compiler, "-shared", "-fPIC", *map(str, arguments)], check=True, **options)
