"""Stand-ins for `tensorrt` and the CUDA driver, for Python 3.6 and later with onnx and onnxruntime.

    double = install(folder, "8.5.2.2", dla_cores=2)   # any folder on the path, or site-packages
    subprocess.run([python, "-m", "builders"], env={**os.environ, **double.env})
    double.set(wrong_outputs=0.5)
    assert len(double.builds()) == 1

`site/tensorrt/__init__.py` lists the settings.
"""

import hashlib
import json
import runpy
import shutil
import tempfile
from functools import lru_cache
from pathlib import Path

from tests.support.requirements import compile_library

HERE = Path(__file__).parent
SITE = HERE / "site"


class Double:
    """The controls of an installed double. They are files, so they act on running jobs too."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.env = {"PYTHONPATH": str(folder)}
        self._file = self.folder / "tensorrt" / "settings.json"

    def settings(self):
        return json.loads(self._file.read_text()) if self._file.exists() else {}

    def set(self, **settings):
        partial = self._file.with_suffix(".partial")
        partial.write_text(json.dumps({**self.settings(), **settings}, default=str))
        partial.replace(self._file)

    def set_build(self, number):
        """Give a version of three numbers a fourth, which only its libnvinfer tells."""
        major, minor, patch = self.settings()["version"].split(".")
        source = f"int tensorrt_version_{major}_{minor}_{patch}_{number};"
        if int(major) >= 10:
            source = f"int getInferLibBuildVersion(void) {{ return {number}; }}"
        library = self._file.with_name(f"libnvinfer.so.{major}")
        compile_library("-xc", "-", "-o", library, input=source, text=True)
        self.set(build=number)

    def twin(self, weights, onnx_file):
        """Have a .caffemodel or .uff file compute what `onnx_file` does. None is any file."""
        name = hashlib.sha256(Path(weights).read_bytes()).hexdigest() if weights else "any"
        twins = self._file.with_name("twins")
        twins.mkdir(exist_ok=True)
        shutil.copyfile(str(onnx_file), str(twins / (name + ".onnx")))

    def journal(self, event):
        """What happened so far, of one kind: `build`, `load` or `compile`."""
        path = Path(self.settings()["journal"])
        entries = map(json.loads, path.read_text().splitlines()) if path.exists() else []
        return [entry for entry in entries if entry["event"] == event]

    def builds(self):
        """Each build that was started, with the options that TensorRT was given."""
        return self.journal("build")


def install(folder, version, dla_cores=0, toolkit=False, **settings):
    """Copy the doubles into `folder`. `toolkit` adds an nvcc and headers, named in `env`."""
    folder = Path(folder).absolute()
    package = folder / "tensorrt"
    shutil.rmtree(str(package), ignore_errors=True)
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(str(SITE / "tensorrt"), str(package), ignore=ignore)
    build_libcuda(package)
    init = folder / "tensorrt" / "__init__.py"
    init.write_text(init.read_text().replace('_settings.get("version")', f'"{version}"'))
    double = Double(folder)
    settings.setdefault("journal", folder / "tensorrt-journal.jsonl")
    double.set(version=version, dla_cores=dla_cores, **settings)
    if toolkit:
        _install_toolkit(double, version.split(".")[0])
    return double


def build_libcuda(folder):
    """Make a libcuda.so.1 on host memory. The tensorrt double loads the one in its own folder."""
    (Path(folder) / "libcuda.so.1").write_bytes(_libcuda())


@lru_cache(maxsize=None)
def _libcuda():
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library")
        compile_library(HERE / "libcuda.c", "-Wl,-soname,libcuda.so.1", "-o", library)
        return library.read_bytes()


def build_plugin_library(path, plugin, *flags):
    """Compile a library that registers `plugin` with the double when it is loaded."""
    path.parent.mkdir(parents=True, exist_ok=True)
    source = f'const char plugin[] = "registers:{plugin}";'
    compile_library("-xc", "-", "-o", path, *flags, input=source, text=True)
    return path


def importers_of(version):
    """The ONNX operators that the double's parser imports in a version such as "8.5.2"."""
    return runpy.run_path(str(SITE / "tensorrt" / "_importers.py"))["importers_of"](version)


def _install_toolkit(double, major):
    cuda = double.folder / "cuda"
    for name in ("bin", "include"):
        (cuda / name).mkdir(parents=True, exist_ok=True)
    shutil.copy(str(HERE / "nvcc.sh"), str(cuda / "bin" / "nvcc"))
    (cuda / "journal-path").write_text(double.settings()["journal"])
    compile_library("-xc", "/dev/null", "-o", cuda / "empty.so")
    (cuda / "include" / "NvInferVersion.h").write_text(f"#define NV_TENSORRT_MAJOR {major}\n")
    shutil.copy(str(cuda / "empty.so"), str(double.folder / "tensorrt" / f"libnvinfer.so.{major}"))
    double.env.update(CUDA_HOME=str(cuda), TENSORRT_INCLUDE_DIR=str(cuda / "include"))
