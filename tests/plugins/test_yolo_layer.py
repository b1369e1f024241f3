import ctypes
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from builders import plugins
from builders.errors import JobError
from tests.plugins.yolo import Head
from tests.support.data import ROOT
from tests.support.requirements import compile_library, require

HERE = Path(__file__).parent
SOURCES = ROOT / "plugins" / "yolo_layer"
GUARD = -7.0

# A folder for each TensorRT release, named by its version, with that release's headers.
HEADERS = os.environ.get("ORCHESTRATE_TEST_TRT_HEADERS")
RELEASES = sorted(Path(HEADERS).glob("*.*")) if HEADERS else []
RELEASES = [folder for folder in RELEASES if not folder.name.startswith("5.")]


@pytest.fixture(scope="module")
def compiler():
    try:
        return plugins.find_nvcc()
    except JobError:
        require(False, "nvcc")


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    library = tmp_path_factory.mktemp("kernel") / "decode.so"
    flags = ["-std=c++14", "-pthread", f"-I{SOURCES}"]
    compile_library(*flags, HERE / "decode_on_cpu.cpp", "-o", library, compiler="c++")
    decode = ctypes.CDLL(str(library)).decode

    def run(head, raw):
        rows = len(raw) * head.count * head.height * head.width
        output = np.full((rows + 32, 7), GUARD, np.float32)
        decode(head.serialised(), rows, raw.ctypes, output.ctypes)
        assert (output[rows:] == GUARD).all()
        return output[:rows].reshape(len(raw), -1, 7)

    return run


@pytest.mark.parametrize(
    ("head", "batch"),
    [
        (Head(13, 13, 32, [81, 82, 135, 169, 344, 319], 80, 1.05), 1),
        (Head(5, 3, 16, [10, 14], 1), 3),
        (Head(4, 8, 8, list(range(5, 17)), 9, 2.0, new_coords=True), 2),
        (Head(1, 1, 64, [300, 200, 30, 20], 1001), 1),
    ],
)
def test_the_kernel_decodes_as_darknet_does(kernel, head, batch):
    raw = np.random.default_rng(1).standard_normal((batch, *head.shape)).astype(np.float32)
    np.testing.assert_allclose(kernel(head, raw), head.decode(raw), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("tied", [(3, 4), (9, 10), (17, 79), range(80)])
def test_the_first_class_wins_a_tie(kernel, tied):
    head = Head(1, 1, 32, [10, 10], 80)
    raw = np.full((1, *head.shape), -9, np.float32)
    raw[0, [5 + index for index in tied]] = -2
    assert kernel(head, raw)[0, 0, 5] == tied[0]


def test_nvcc_compiles_the_kernel_with_the_builders_flags(tmp_path, compiler):
    flags = plugins.compiler_flags(
        subprocess.check_output([compiler, "--version"], text=True), (8, 7)
    )
    strict = ["-Werror=all-warnings", "--resource-usage"]
    command = [compiler, *flags, *strict, SOURCES / "decode.cu", "-o", tmp_path / "decode.so"]
    report = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    assert re.search(r"decode.* for 'sm_87'", report)
    assert "0 bytes stack frame, 0 bytes spill stores" in report


def test_the_builder_compiles_in_a_folder_with_any_name(tmp_path, compiler, monkeypatch):
    folder = tmp_path / "caf\u00e9 a,b $HOME `true`"
    shutil.copytree(SOURCES, folder / "kernel", ignore=shutil.ignore_patterns("plugin.cpp"))
    (folder / "NvInferVersion.h").write_text("#define NV_TENSORRT_MAJOR 8\n")
    (folder / "kernel" / "more.cpp").write_text("#include <NvInferVersion.h>\n")
    nvinfer = folder / "libnvinfer.so.8"
    compile_library("-xc", "/dev/null", "-o", nvinfer)
    monkeypatch.setenv("TENSORRT_INCLUDE_DIR", str(folder))
    monkeypatch.setattr(plugins, "loaded_nvinfer", lambda: nvinfer)

    plugins.make_library(folder / "kernel", folder / "libkernel.so", (8, 5, 2), (8, 7))

    assert b"launchDecode" in (folder / "libkernel.so").read_bytes()


@pytest.mark.skipif(not HEADERS, reason="needs TensorRT's headers: ORCHESTRATE_TEST_TRT_HEADERS")
@pytest.mark.parametrize("headers", RELEASES or [None], ids=lambda folder: folder and folder.name)
def test_the_plugin_keeps_its_contract_with_each_releases_headers(tmp_path, compiler, headers):
    cuda = Path(compiler).resolve().parents[1] / "include"
    flags = ["-std=c++14", "-Wall", "-Wextra", "-Werror", "-Wno-deprecated-declarations"]
    folders = [f"-I{SOURCES}", f"-isystem{headers}", f"-isystem{cuda}"]
    program = tmp_path / "use"
    subprocess.run(
        ["c++", *flags, *folders, HERE / "use_yolo_layer.cpp", "-o", program], check=True
    )
    serialised = Head(13, 8, 32, [10, 14, 23, 27, 37, 58], 80, 1.05, True).serialised()
    assert subprocess.check_output([program], input=serialised) == serialised
