"""The double's ONNX parser refuses what the real one of each version refuses."""

import sys

import numpy as np
import onnx
import pytest

from tests.builders.jobs import Job
from tests.doubles import importers_of
from tests.support.onnx_models import write_onnx

PARSE = """
import sys, tensorrt as trt
logger = trt.Logger()
for path in sys.argv[1:]:
    parser = trt.OnnxParser(trt.Builder(logger).create_network(1), logger)
    is_read = parser.parse(open(path, "rb").read())
    print("read" if is_read else parser.get_error(0).desc().splitlines()[0])
"""
FLOATS = "(float[1,2,4,4] x) => (float[1,2,4,4] y)"
QDQ = "q = QuantizeLinear(x, step, {0}) d = DequantizeLinear(q, step, {0})"
CONSTANTS = {
    "step": np.float32(0.1),
    "zero": np.int8(0),
    "three": np.int8(3),
    "unsigned": np.uint8(0),
    "floats": np.ones((2, 2, 1, 1), np.float32),
    "integers": np.ones((2, 2, 1, 1), np.int8),
}
# Each has a graph, the words of its refusal, and the first version that reads it.
CASES = {
    "no importer": (f"{FLOATS} {{ y = Mod<fmod=1>(x, step) }}", "Mod: Plugin not found", (8, 5)),
    "in a branch": (
        f"""{FLOATS} {{ is = Less(step, step)
            y = If<then_branch = a () => (float[1,2,4,4] u) {{ u = Hardmax(x) }},
                   else_branch = b () => (float[1,2,4,4] v) {{ v = Relu(x) }}>(is) }}""",
        "Hardmax: Plugin not found",
        (10,),
    ),
    "float range": (
        "(float x) => (float[N] y) { y = Range(step, x, step) }",
        "must be INT32",
        (8, 4),
    ),
    "uint8 input": ("(uint8[4] x) => (float[4] y) { y = Cast<to=1>(x) }", "UINT8", (8, 5)),
    "uncast uint8": (
        "(uint8[2,2] x) => (float[2,2] y) { t = Transpose(x) y = Cast<to=1>(t) }",
        "UINT8",
        (99,),
    ),
    "asymmetric": (f"{FLOATS} {{ {QDQ.format('three')} y = Relu(d) }}", "symmetric", (99,)),
    "unsigned": (f"{FLOATS} {{ {QDQ.format('unsigned')} y = Relu(d) }}", "UINT8", (10,)),
    "stored weights": (
        f"""{FLOATS} {{ w = DequantizeLinear(integers, step, zero)
            y = Conv<kernel_shape=[1,1]>(x, w) }}""",
        "weights type of Int8",
        (10,),
    ),
    "no kernel_shape": (
        f"{FLOATS} {{ {QDQ.format('zero').replace('(x', '(floats')} y = Conv(x, d) }}",
        "kernel shape",
        (11,),
    ),
}


def verdicts(folder, version, models):
    done = Job(folder, version).execute("-c", PARSE, *models)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def write(path, text, opset=13):
    write_onnx(path, text, opset, **CONSTANTS)
    model = onnx.load(path)
    model.ir_version = 7
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("version", [(8, 2, 1), (8, 5, 2), (10, 3, 0)], ids=str)
def test_each_version_has_its_own_limits(tmp_path, version):
    models = [write(tmp_path / f"{name}.onnx", case[0]) for name, case in CASES.items()]
    found = verdicts(tmp_path, ".".join(map(str, version)), models)
    for (name, (_, words, since)), verdict in zip(CASES.items(), found, strict=True):
        assert verdict == "read" if version >= since else words in verdict, (name, verdict)


@pytest.mark.parametrize(("version", "is_read"), [("8.5.2.2", False), ("10.3.0", True)])
def test_the_bounds_of_a_shape_are_ignored_before_10(tmp_path, version, is_read):
    graph = """(float[1,2,4,4] x) => (float[4,4] y) {
        sides = Shape<start=2>(x) mean = ReduceMean<axes=[1]>(x) y = Reshape(mean, sides) }"""
    job = Job(tmp_path, version)
    job.python = sys.executable  # Python 3.6 has no onnxruntime for opset 15.
    done = job.execute("-c", PARSE, write(tmp_path / "m.onnx", graph, 15))
    assert (done.stdout == "read\n", "Reshape" in done.stdout) == (is_read, not is_read), done


def test_the_lists_have_the_sizes_of_the_parsers_own():
    versions = ["7.1.3", "8.0.1", "8.2.1", "8.4.1", "8.5.2.2", "8.6.1"]
    assert [len(importers_of(version)) for version in versions] == [112, 122, 130, 133, 142, 145]
    assert "Sin" in importers_of("5.1.6") & importers_of("7.0.0") - importers_of("6.0.1")
