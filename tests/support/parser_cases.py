"""The graphs on which `check` is compared with a real ONNX parser."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from orchestrator.errors import Blocked, InputError
from orchestrator.formats.onnx.model import load
from orchestrator.graph.graph import opset_of
from orchestrator.options import Options
from orchestrator.text import read_toml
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
    "seven": np.int32(7),
    "int8_zero": np.int8(0),
    "int8_five": np.int8(5),
    "uint8_zero": np.uint8(0),
    "int8_w": np.ones((3, 3, 1, 1), np.int8),
    "int32_zero": np.int32(0),
    "int32_b": np.ones(3, np.int32),
    "yes": True,
}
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

    def fitted(self, tensorrt):
        model = self.load()
        return model.graph(model.route(tensorrt, Options()))

    def passes_check(self, tensorrt):
        try:
            self.fitted(tensorrt)
        except (Blocked, InputError):
            return False
        return True


@dataclass(frozen=True)
class Example:
    """A table of parser_examples.toml, which explains the fields."""

    name: str
    nodes: str
    tensors: str = "(float[1,3,4,4] x) => (float[?,?,?,?] y)"
    opset: int = 13
    shape: Sequence[str] = ()
    blocked: str | None = None
    words: str = ""
    passed: str | None = None

    def write(self, folder):
        used = {
            name: _CONSTANTS[name] for name in re.findall(r"\w+", self.nodes) if name in _CONSTANTS
        }
        text = f"{self.tensors} {{ {self.nodes} }}"
        path = write_onnx(folder / f"{self.name}.onnx", text, self.opset, **used)
        return ParserCase(f"example/{self.name}", path, {"shape": list(self.shape)})


EXAMPLES = [
    Example(name, **fields)
    for name, fields in read_toml(Path(__file__).with_name("parser_examples.toml")).items()
]


def file_cases():
    """The third-party exports, and the smallest input for each known fault."""
    paths = [*DATA.glob("ultralytics/*.onnx"), *DATA.glob("onnx-cases/*.onnx")]
    return [ParserCase(f"file/{p.stem}", p, _FILE_OPTIONS.get(p.stem, {})) for p in sorted(paths)]


def example_cases(folder):
    return [example.write(folder) for example in EXAMPLES]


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
