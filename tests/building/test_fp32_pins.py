"""Pins and advice in whole builds, on a stand-in Xavier with TensorRT 8.5."""

import shlex
from pathlib import Path

import cv2
import numpy as np

import orchestrator
from tests.support.cli import orchestrate
from tests.support.fp16 import compute_in_fp16, write_cancelling, write_layer_norm
from tests.support.onnx_models import edit_onnx, write_onnx

STATISTICS = ["mean", "centred", "squares", "variance", "padded", "deviation", "y"]


def named(path):
    def name_nodes(model):
        for node in model.graph.node:
            node.name = node.output[0]

    edit_onnx(path, name_nodes)
    return path


def test_a_layer_norm_is_pinned_listed_and_passes_in_real_fp16(board):
    compute_in_fp16(board.double)
    shown = orchestrate("build", "-m", named(write_layer_norm(Path("m.onnx"))), "-t", "gate").stdout
    assert "kept in FP32  mean, centred, squares and 4 more (normalisation)" in shown
    assert "accuracy      passed" in shown
    [build] = board.double.builds()
    # Without its output's type too, TensorRT could round a tensor between two pinned layers.
    for pinned in (build["fp32"], build["fp32_outputs"]):
        assert [name for name in pinned if name in ("big", *STATISTICS)] == STATISTICS


def test_the_suggested_flag_mends_a_failed_engine(board):
    compute_in_fp16(board.double)
    command = ["build", "-m", write_cancelling(Path("m.onnx")), "-t", "gate"]
    [failed] = orchestrate(*command, "--json", expect=1).json["builds"]
    where, what, tolerance = failed["remedy"].splitlines()
    assert where.endswith("first at /it's [0]/Sub.")
    assert "--tolerance" in tolerance
    mended = orchestrate(*command, *shlex.split(what.partition(": ")[2])).stdout
    assert "kept in FP32  /it's [0]/Add, /it's [0]/Sub (--keep-fp32)" in mended


def test_a_fault_that_fp16_does_not_explain_is_put_down_to_tensorrt(board):
    board.double.set(wrong_outputs=0.2)
    [result] = orchestrator.build("tiny", "gate")
    assert "likely TensorRT's" in result.error.remedy


def test_samples_that_overflow_get_a_new_engine_with_pins(board):
    compute_in_fp16(board.double)
    # Only a white image passes the threshold, which generated inputs never reach.
    text = """(float[1,3,8,8] x) => (float[1,3,8,8] y) {
        a = Sub(x, threshold) b = Relu(a) c = Mul(b, k) big = Mul(c, k) d = Div(big, k)
        y = Add(d, x) }"""
    model = named(write_onnx(Path("m.onnx"), text, threshold=np.float32(254), k=np.float32(300)))
    Path("samples").mkdir()
    cv2.imwrite("samples/white.png", np.full((8, 8, 3), 255, np.uint8))
    [plain] = orchestrator.build(model, "gate", preprocessing={"scale": 1})
    [sampled] = orchestrator.build(model, "gate", preprocessing={"scale": 1}, samples="samples")
    assert plain.manifest.build.fp32_layers == {}
    assert sampled.manifest.build.fp32_layers == {"large values": ("big", "d")}


def test_on_a_dla_pins_move_to_the_gpu_unless_it_is_strict(board):
    text = """(float[1,3,8,8] x) => (float[1,4,8,8] y) {
        a = Conv(x, w) big = Mul(a, k) y = Tanh(big) }"""
    model = named(write_onnx(Path("m.onnx"), text, w=(4, 3, 1, 1), k=np.float32(60000)))
    [loose] = orchestrator.build(model, "gate", dla=0)
    [strict] = orchestrator.build(model, "gate", dla=0, dla_strict=True)
    assert "the GPU runs the layers that are pinned: big, y" in loose.manifest.warnings[0]
    assert "FP16 may spoil big, y" in strict.manifest.warnings[0]
    assert [{"big", "y"} <= set(b["on_gpu"]) for b in board.double.builds()] == [True, False]
    assert strict.manifest.build.fp32_layers == {}
