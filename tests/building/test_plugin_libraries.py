"""`--plugin-library`, with compiled libraries, against the TensorRT double on a stand-in board."""

import ctypes
import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

import orchestrator
from orchestrator import Blocked, InputError
from orchestrator.config.load import load_config
from orchestrator.data.plugin_libraries import delivered_name
from orchestrator.files import sha256_of
from tests.doubles import build_plugin_library
from tests.support.data import ROOT
from tests.support.plugins import pass_for_aarch64, write_plugin_model
from tests.support.requirements import require_rtx, slow
from tests.support.shapes import shapes_pictures


@pytest.fixture
def warp(project):
    write_plugin_model(project / "house.onnx")
    return build_plugin_library(project / "my libs/house-warp.so.1", "HouseWarp")


@pytest.fixture
def gate(board, monkeypatch):
    pass_for_aarch64(monkeypatch)
    return board


def build(model="house.onnx", **options):
    [result] = orchestrator.build(model, "gate", **options)
    return result


def test_a_library_serves_the_build_and_the_checks_and_goes_with_the_engine(gate, warp, tmp_path):
    result = build(plugin_library=warp.relative_to(Path.cwd()))
    checks, delivered = result.manifest.checks, result.engine.with_name("libhouse_warp.so")
    assert [plugin.file for plugin in result.manifest.plugins] == [delivered.name]
    assert delivered.read_bytes() == warp.read_bytes()
    assert (checks["deserialised"].status, checks["accuracy"].status) == ("passed", "not_run")
    assert "HouseWarp" in checks["accuracy"].reason

    moved = shutil.copy(warp, tmp_path)
    assert build(plugin_library=[moved]).status == "cached"
    build_plugin_library(warp, "HouseWarp", "-s")
    assert build(plugin_library=warp, dry_run=True).reason == "plugin libhouse_warp.so changed"

    warp.unlink()
    assert orchestrator.verify(result.engine)["deserialised"].status == "passed"
    orchestrator.export_engines(result.engine, "triton", "served")
    assert sha256_of(Path("served/house/1", delivered.name)) == sha256_of(delivered)


@slow
def test_two_models_in_one_folder_cannot_have_two_libraries_of_one_name(gate, warp):
    shutil.copy("house.onnx", "shed.onnx")
    first = build(plugin_library=warp)
    build_plugin_library(warp, "HouseWarp", "-s")
    assert "is in use by house.engine" in build("shed.onnx", plugin_library=warp).reason
    delivered = first.engine.with_name("libhouse_warp.so")
    assert sha256_of(delivered) == first.manifest.plugins[0].sha256

    again = orchestrator.build(["house.onnx", "shed.onnx"], "gate", plugin_library=warp, force=True)
    assert [result.error for result in again] == [None, None]
    assert delivered.read_bytes() == warp.read_bytes()


@slow
def test_a_reused_engine_and_deepstreams_parser_load_the_library(gate):
    library = build_plugin_library(Path("libx.so.2"), "HouseWarp", "-Wl,-soname,libx.so.2")
    build("tiny", plugin_library=library)
    result = build("tiny", plugin_library=library, samples=shapes_pictures(Path("samples"), 1))
    assert "accuracy" in result.manifest.reused.checks_repeated
    assert len(gate.double.builds()) == 1

    orchestrator.export_engines(result.engine, "deepstream", "out")
    env = {**os.environ, "DEEPSTREAM": str(ROOT / "tests/export/deepstream")}
    subprocess.run(["make"], cwd="out/tiny", env=env, check=True)
    moved = shutil.move("out/tiny", gate.folder)  # The loader reads $ in a path as a variable.
    assert ctypes.c_char.in_dll(ctypes.CDLL(f"{moved}/libparser.so"), "plugin").value == b"r"


@slow
def test_a_library_that_the_target_cannot_load_is_named(gate, warp):
    build_plugin_library(Path("libnvinfer.so.99"), "Other")
    build_plugin_library(warp, "HouseWarp", "-L.", "-Wl,--no-as-needed", "-l:libnvinfer.so.99")
    error = build(plugin_library=warp).error
    assert "libhouse_warp.so cannot be loaded: libnvinfer.so.99" in error.cause
    assert error.remedy.startswith("Compile it against that TensorRT")


@slow
def test_a_library_of_other_plugins_does_not_supply_the_node(gate, warp):
    error = build(plugin_library=build_plugin_library(warp, "Other")).error
    assert "HouseWarp" in error.cause
    assert "--plugin-library" in error.remedy


def test_real_tensorrt_finds_no_plugin_in_a_library_that_has_none(warp):
    require_rtx()
    [result] = orchestrator.build("tiny", "rtx", plugin_library=warp)
    assert "libhouse_warp.so registered no plugin with TensorRT-RTX" in result.reason


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["absent.so"], "absent.so does not exist"),
        (["my libs"], "is not a file"),
        (["tiny.cfg"], "is not a shared library"),
        (["warp.o"], "is not a shared library"),
        (["libyolo_layer.so"], "one of orchestrate's own"),
        (["my libs/house-warp.so.1", "libhouse_warp.so"], "both be delivered as libhouse_warp.so"),
    ],
)
def test_a_file_that_cannot_serve_is_refused_on_the_host(warp, names, words):
    build_plugin_library(Path("warp.o"), "HouseWarp", "-c")
    for name in ("libyolo_layer.so", "libhouse_warp.so"):
        shutil.copy(warp, name)
    with pytest.raises(InputError, match=words):
        orchestrator.check("house.onnx", plugin_library=names)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for another CPU")
def test_a_library_for_another_cpu_is_blocked(warp):
    [result] = orchestrator.build(
        "house.onnx", "xavier-nx@5.1.6", plugin_library=warp, dry_run=True
    )
    assert isinstance(result.error, Blocked)
    assert "compiled for x86_64, but xavier-nx@5.1.6 is aarch64" in result.reason


def test_a_parser_that_looks_for_no_plugins_is_blocked(warp):
    with pytest.raises(Blocked, match="does not look for plugins"):
        orchestrator.convert("tiny", "t.onnx", generation="trt7", plugin_library=warp)


@pytest.mark.parametrize("written", ['"libs/a.so"', '["libs/a.so"]'])
def test_a_path_in_the_config_starts_at_that_file(tmp_path, written):
    config = tmp_path / "orchestrate.toml"
    config.write_text(f'[models.m]\nsource = "m.onnx"\nplugin-library = {written}\n')
    assert load_config(config).models["m"].plugin_library == (tmp_path / "libs/a.so",)


@pytest.mark.parametrize(
    ("name", "delivered"),
    [("libwarp.so", "libwarp.so"), ("warp.so.8.5", "libwarp.so"), ("é $(x).so", "lib____x_.so")],
)
def test_a_delivered_name_is_safe_in_a_makefile(name, delivered):
    assert delivered_name(Path(name)) == delivered_name(Path(delivered)) == delivered
