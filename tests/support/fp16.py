"""Models that FP16 spoils, and two ways to compute real FP16 that are not the product's."""

import shutil

import numpy as np
from onnx.reference import ReferenceEvaluator

from tests.support.data import ROOT
from tests.support.onnx_models import edit_onnx, write_onnx


def write_layer_norm(path):
    """A written-out LayerNorm whose squares overflow."""
    text = """(float[1,16,64] x) => (float[1,16,64] y) {
        big = MatMul(x, w)
        mean = ReduceMean<axes=[-1]>(big)
        centred = Sub(big, mean)
        squares = Pow(centred, two)
        variance = ReduceMean<axes=[-1]>(squares)
        padded = Add(variance, epsilon)
        deviation = Sqrt(padded)
        y = Div(centred, deviation)
    }"""
    weights = np.random.default_rng(0).normal(0, 60, (64, 64)).astype(np.float32)
    return write_onnx(path, text, w=weights, two=np.float32(2), epsilon=np.float32(1e-5))


def write_cancelling(path):
    """Every value is in FP16's range, but adding 3000 rounds the input away."""
    text = """(float[1,64] x) => (float[1,64] y) {
        active = Relu(x)
        raised = Add(active, offset)
        lowered = Sub(raised, offset)
        y = Tanh(lowered)
    }"""

    def name_nodes(model):
        for node in model.graph.node:
            node.name = f"/it's [0]/{node.op_type}"

    edit_onnx(write_onnx(path, text, offset=np.full((1, 64), 3000, np.float32)), name_nodes)
    return path


def evaluate(model, feed):
    """The first output from onnx's own evaluator, which computes FP16 in FP16."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feed)[0]


def compute_in_fp16(double):
    package = double.folder / "tensorrt"
    shutil.copyfile(ROOT / "tests/doubles/half_precision.py", package / "_half_precision.py")
    with (package / "__init__.py").open("a") as source:
        source.write("from . import _half_precision\n")
