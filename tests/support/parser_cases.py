"""The graphs on which `check` is compared with a real ONNX parser."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from orchestrator.errors import Blocked, InputError
from orchestrator.formats.onnx.model import load
from orchestrator.graph.graph import opset_of
from orchestrator.options import Options
from tests.support.data import DATA
from tests.support.onnx_models import write_onnx

_CONSTANTS = {
    "w": (3, 3, 1, 1),
    "three": np.ones(3, np.float32),
    "double": np.float32([1, 1, 2, 2]),
    "half": np.float32(0.5),
    "zero": np.float32(0),
    "border": [0, 0, 1, 1, 0, 0, 1, 1],
    "first": [0],
    "second": [1],
    "seven": np.int32(7),
    "int8_zero": np.int8(0),
    "int8_five": np.int8(5),
    "uint8_zero": np.uint8(0),
    "int8_w": np.ones((3, 3, 1, 1), np.int8),
    "yes": True,
}
_X = "float[1,3,4,4] x"
_Y = "=> (float[?,?,?,?] y)"


@dataclass(frozen=True)
class Example:
    """A graph at one limit, the last version that is blocked, and the first that is not."""

    text: str
    opset: int
    blocked: str | None
    passed: str | None
    words: str = ""
    options: dict = field(default_factory=dict)

    def write(self, path):
        used = {name: value for name, value in _CONSTANTS.items() if name in _words(self.text)}
        return write_onnx(path, self.text, self.opset, **used)


def _words(text):
    return "".join(c if c.isalnum() or c == "_" else " " for c in text).split()


def _quantised(zero_point):
    return (
        f"({_X}) {_Y} {{ q = QuantizeLinear(x, half, {zero_point}) "
        f"y = DequantizeLinear(q, half, {zero_point}) }}"
    )


# fmt: off
EXAMPLES = {
    "computed_bias": Example(f"({_X}, float[3] b) {_Y} {{ y = Conv(x, w, b) }}", 13, "8.2.1", "8.5.2", "Conv whose input B is not a constant"),
    "dilated_pool": Example(f"({_X}) {_Y} {{ y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x) }}", 13, "10.3.0", None, "MaxPool with dilations=[2, 2]"),
    "pool_indices": Example(f"({_X}) {_Y} {{ y, i = MaxPool<kernel_shape=[2,2]>(x) }}", 13, "10.3.0", None, "MaxPool with 2 outputs"),
    "cubic_pool": Example(f"({_X}) {_Y} {{ y = LpPool<kernel_shape=[2,2], p=3>(x) }}", 13, "10.3.0", None, "LpPool with p=3"),
    "computed_norm": Example(f"({_X}, float[3] s) {_Y} {{ y = InstanceNormalization(x, s, three) }}", 13, "8.5.2", "8.6.1", "input scale is not a constant"),
    "training": Example(f"({_X}) {_Y} {{ y = Dropout(x, half, yes) }}", 13, "8.5.2", None, "training_mode is not zero"),
    "cubic_resize": Example(f'({_X}) {_Y} {{ y = Resize<mode="cubic">(x, , double) }}', 13, "8.4.1", "8.5.2", "Resize with mode=cubic"),
    "rounded_resize": Example(f"({_X}) {_Y} {{ y = Resize(x, , double) }}", 13, "7.2.3", "8.0.1", "nearest_mode=round_prefer_floor"),
    "antialias": Example(f'({_X}) {_Y} {{ y = Resize<mode="linear", antialias=1>(x, , double) }}', 18, "10.3.0", None, "antialias=1"),
    "volume_sample": Example("(float[1,1,2,2,2] x, float[1,2,2,2,3] g) => (float[1,1,2,2,2] y) { y = GridSample(x, g) }", 20, "10.3.0", "11.2.1", "GridSample on 5 dimensions"),
    "reflected": Example(f'({_X}) {_Y} {{ y = Pad<mode="reflect">(x, border) }}', 13, "8.0.1", "8.2.1", "Pad with mode=reflect"),
    "grey_border": Example(f"({_X}) {_Y} {{ y = Pad(x, border, half) }}", 13, "8.0.1", "8.2.1", "constant_value is not zero"),
    "float_range": Example("(float[N] x) => (float[?] y) { s = Shape(x) n = Squeeze(s, first) f = Cast<to=1>(n) y = Range(zero, f, half) }", 13, "8.2.1", "8.4.1", "Range on float whose input limit is not a constant", {"shape": ["x=1:2:4"]}),
    "computed_k": Example(f"({_X}, int64[1] k) {_Y} {{ y, i = TopK(x, k) }}", 13, "8.5.2", "8.6.1", "TopK whose input K is not a constant"),
    "computed_axes": Example(f"({_X}, int64[1] a) {_Y} {{ y = ReduceSum(x, a) }}", 13, "10.3.0", None, "axes is not a constant"),
    "batch_of_triangles": Example(f"({_X}) {_Y} {{ y = Trilu(x) }}", 14, "8.5.2", "8.6.1", "Trilu on 4 dimensions"),
    "ellipsis": Example(f'({_X}) {_Y} {{ y = Einsum<equation="...ij,...jk->...ik">(x, x) }}', 13, "8.5.2", "10.13.3", "Einsum with equation="),
    "integer_argmax": Example("(int32[2,3] x) => (int64[1,3] y) { y = ArgMax(x) }", 13, "8.5.2", "10.3.0", "ArgMax on int32"),
    "integer_power": Example("(int32[2,3] x) => (int32[2,3] y) { y = Pow(x, seven) }", 13, "8.5.2", "10.13.3", "Pow on int32"),
    "integer_exponent": Example(f"({_X}) {_Y} {{ y = Pow(x, seven) }}", 13, None, "8.2.1"),
    "float_mod": Example(f"({_X}) {_Y} {{ y = Mod<fmod=1>(x, half) }}", 13, "8.4.1", "8.5.2", "Mod"),
    "uint8_input": Example("(uint8[1,4] x) => (float[1,4] y) { y = Cast<to=1>(x) }", 13, "8.4.1", "8.5.2", "an input of type uint8 ('x')"),
    "uint8_transpose": Example("(uint8[1,4] x) => (float[4,1] y) { t = Transpose(x) y = Cast<to=1>(t) }", 13, "8.5.2", None, "Transpose on uint8"),
    "int16_cast": Example("(float[4] x) => (float[4] y) { s = Cast<to=5>(x) y = Cast<to=1>(s) }", 13, "10.3.0", None, "Cast to int16"),
    "asymmetric": Example(_quantised("int8_five"), 13, "8.5.2", None, "y_zero_point is not zero"),
    "unsigned": Example(_quantised("uint8_zero"), 13, "8.5.2", "10.13.3", "DequantizeLinear on uint8"),
    "symmetric": Example(_quantised("int8_zero"), 13, None, "8.0.1"),
    "no_zero_point": Example(f"({_X}) {_Y} {{ q = QuantizeLinear(x, half, int8_zero) d = DequantizeLinear(q, half) k = DequantizeLinear(int8_w, half) y = Conv(d, k) }}", 13, None, "8.0.1"),
    "integer_mod": Example("(int32[2,3] x) => (int32[2,3] y) { y = Mod(x, seven) }", 13, None, "7.1.3"),
    "group_norm": Example(f"({_X}) {_Y} {{ y = GroupNormalization<num_groups=3>(x, three, three) }}", 21, None, "7.1.3"),
    "in_a_branch": Example(f"({_X}, bool c) {_Y} {{ y = If(c) <then_branch = a () => (float[1,3,4,4] p) {{ p = Mish(x) }}, else_branch = b () => (float[1,3,4,4] n) {{ n = Neg(x) }}> }}", 18, "7.1.3", "8.2.1", "If whose input cond is not a constant"),
}
# fmt: on

_FILE_OPTIONS = {
    "yolo11-dynamic": {"shape": ["images=1x3x96x96:1x3x192x192:2x3x256x256"]},
    "float_range": {"size": 32},
    "uint8_nhwc": {"shape": ["x=1x48x64x3"]},
}


@dataclass(frozen=True)
class ParserCase:
    name: str
    path: Path
    options: dict = field(default_factory=dict)

    def load(self):
        return load(self.path, Options(**self.options))

    def passes_check(self, tensorrt):
        try:
            model = self.load()
            model.graph(model.route(tensorrt, Options()))
        except (Blocked, InputError):
            return False
        return True


def file_cases():
    """The third-party exports, and the smallest input for each known fault."""
    paths = [*DATA.glob("ultralytics/*.onnx"), *DATA.glob("onnx-cases/*.onnx")]
    return [ParserCase(f"file/{p.stem}", p, _FILE_OPTIONS.get(p.stem, {})) for p in sorted(paths)]


def example_cases(folder):
    return [
        ParserCase(f"example/{name}", example.write(folder / f"{name}.onnx"), example.options)
        for name, example in EXAMPLES.items()
    ]


def node_cases(folder, groups=("node", "newer")):
    """ONNX's node tests on a float or int32 tensor, with their other inputs made constants.

    Those up to opset 17 are in the group `node`, and the rest in `newer`.
    """
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        tests = collect_testcases(None)
    cases = []
    for test in tests:
        group = "node" if opset_of(test.model) <= 17 else "newer"
        if group in groups and _is_on_tensors(test.model):
            path = folder / f"{test.name}.onnx"
            onnx.save(_with_constants(test.model, test.data_sets[0][0]), path)
            cases.append(ParserCase(f"{group}/{test.name.removeprefix('test_')}", path))
    return cases


def _is_on_tensors(model):
    inputs, outputs = model.graph.input, model.graph.output
    return (
        opset_of(model) > 0
        and len(inputs) > 0
        and inputs[0].type.tensor_type.elem_type in (TensorProto.FLOAT, TensorProto.INT32)
        and all(value.type.HasField("tensor_type") for value in (*inputs, *outputs))
    )


def _with_constants(original, inputs):
    model = onnx.ModelProto.FromString(original.SerializeToString())
    for value, given in zip(model.graph.input[1:], inputs[1:], strict=True):
        is_proto = isinstance(given, TensorProto)
        model.graph.initializer.append(
            given if is_proto else numpy_helper.from_array(np.asarray(given))
        )
        model.graph.initializer[-1].name = value.name
    del model.graph.input[1:]
    model.ir_version = max(model.ir_version, 4)
    return model


def disagreements(cases, tensorrt, verdicts):
    """The cases that `check` passes and the parser refuses, and those the other way round.

    A blocked case agrees only if the parser refuses both the file and our best rewriting of it.
    """
    wrongly_passed, wrongly_blocked = [], []
    for case in cases:
        original, fitted = verdicts[case.name]
        if case.passes_check(tensorrt):
            wrongly_passed += [] if fitted == "read" else [case.name]
        elif "read" in (original, fitted):
            wrongly_blocked.append(case.name)
    return wrongly_passed, wrongly_blocked
