"""Prototxt files as people save them, and as they get them wrong."""

import re
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from orchestrator.errors import InputError, OrchestrateError
from orchestrator.formats.caffe.model import load
from orchestrator.formats.caffe.network import MAX_LAYERS, read_network
from orchestrator.formats.caffe.parsers import native_prototxt
from orchestrator.formats.prototxt import MAX_NESTING, MAX_PROTOTXT_BYTES, read_prototxt
from orchestrator.graph.reference import Reference
from orchestrator.options import ModelOptions
from tests.support.caffe import declare_input, layer, write_caffe
from tests.support.caffe_layers import LAYERS, SHAPE

INPUT = declare_input(*SHAPE)
PLAIN = """\
name: "net"
input: "data"
input_dim: 1
input_dim: 3
input_dim: 8
input_dim: 8

layer {
  name: "conv#1"
  type: "Convolution"
  bottom: "data"
  top: "out"
  convolution_param {
    num_output: 4
    kernel_size: 3
  }
}
"""
DECLARATION = PLAIN[PLAIN.index("input:") : PLAIN.index("layer")]
INPUT_LAYER = layer("Input", "input_param { shape: { dim: [1, 3, 8, 8] } }", "", "data")
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture
def read(tmp_path):
    path = tmp_path / "mes modèles" / "net.prototxt"
    path.parent.mkdir()

    def read(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_network(read_prototxt(path))

    return read


FORMS = {
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "BOM": "\ufeff" + PLAIN,
    "UTF-16": PLAIN.encode("utf-16"),
    "tabs": PLAIN.replace(" ", "\t"),
    "no-break spaces": PLAIN.replace(" ", "\u00a0"),
    "one line": PLAIN.replace("\n", " ").strip(),
    "comments": PLAIN.replace("\n", ' # 卷积 "{\n'),
    "cp1252 comment": f"# réseau\n{PLAIN}".encode("cp1252"),
    "single quotes": PLAIN.replace('"', "'"),
    "angles and separators": PLAIN.replace(" {", ": <").replace("}", ">;").replace("4", "4,"),
    "escapes": PLAIN.replace("conv#1", r"conv\0431").replace('out"', r'\x6fut"'),
    "input_shape": PLAIN.replace(DECLARATION, declare_input(1, 3, 8, 8)),
    "Input layer": PLAIN.replace(DECLARATION, INPUT_LAYER),
    "V1": PLAIN.replace("layer {", "layers { blobs_lr: 1").replace('"Convolution"', "CONVOLUTION"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_network(read, form):
    assert native_prototxt(read(FORMS[form])) == native_prototxt(read(PLAIN))


@pytest.mark.parametrize(
    ("rule", "runs"),
    [
        ("include { phase: TEST }", True),
        ("include { phase: TRAIN }", False),
        ("include { phase: TRAIN } include { phase: TEST }", True),
        ("exclude { phase: TEST }", False),
        ("exclude { phase: TRAIN }", True),
        ('include { phase: TEST stage: "val" }', False),
        ('include { stage: "deploy" not_stage: "val" }', True),
        ("include { min_level: 1 }", False),
    ],
)
def test_only_the_test_phase_runs(read, rule, runs):
    text = INPUT + 'state { stage: "deploy" }' + layer("ReLU") + layer("Sigmoid", rule, "out", "b")
    assert [tensor.name for tensor in read(text).outputs] == ["b" if runs else "out"]


def test_a_training_layer_of_any_type_is_left_out(read):
    loss = layer("SoftmaxWithLoss", "include { phase: TRAIN }", "out label", "loss")
    assert len(read(INPUT + layer("ReLU") + loss).layers) == 1


def convolution(parameters):
    return layer("Convolution", f"convolution_param {{ num_output: 2 {parameters} }}")


MISTAKES = {
    "type 'ROIPooling', which is not supported": layer("ROIPooling"),
    "`hole` is not supported": convolution("kernel_size: 1 hole: 2"),
    "Did you mean 'stride'": convolution("kernel_size: 1 strid: 2"),
    "`quantization_param` is not supported": layer("ReLU", "quantization_param {}"),
    "cannot be 'WITHIN_CHANNEL'": layer("LRN", "lrn_param { norm_region: WITHIN_CHANNEL }"),
    "cannot be 'STOCHASTIC'": layer("Pooling", "pooling_param { pool: STOCHASTIC }"),
    "15 at most": layer("LRN", "lrn_param { local_size: 17 }"),
    "use_global_stats": layer("BatchNorm", "batch_norm_param { use_global_stats: false }"),
    "act as in training": layer("Dropout", "phase: TRAIN"),
    "across the batch": layer("Concat", "concat_param { axis: 0 }"),
    "changes the batch": layer("Reshape", "reshape_param { shape { dim: -1 dim: 2 } }"),
    "cannot be reshaped": layer("Reshape", "reshape_param { shape { dim: 0 dim: 11 } }"),
    "wholly outside": layer("Pooling", "pooling_param { kernel_size: 1 stride: 2 }"),
    "`num_output` is given more than once": convolution("num_output: 3"),
    "`kernel_size` is missing": convolution(""),
    "`kernel_w` is missing": convolution("kernel_h: 1"),
    "must be 1 or more": convolution("kernel_size: 1 stride: 0"),
    "must be a whole number": convolution("kernel_size: 1.5"),
    "a finite number": layer("ReLU", "relu_param { negative_slope: nan }"),
    "must divide": convolution("kernel_size: 1 group: 4"),
    "too small": convolution("kernel_size: 9"),
    "the limits are": convolution("kernel_size: 1 pad: 99999"),
    "Did you mean 'data'": layer("ReLU", bottom="date"),
    "cannot have 2 bottoms": layer("ReLU", bottom="data data"),
    "needs a name of its own": layer("ReLU").strip() + layer("Sigmoid"),
    "two layers with weights": layer("PReLU").strip() + layer("PReLU", bottom="out"),
    "never closed": "layer {\n\n",
    "expected a field's name, but found '}'": "}",
    "expected a value for 'name'": 'name: "open',
    "control character": 'name: "\\033[2J"',
    "nested more than": "a {" * (MAX_NESTING + 1),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_with_its_file_and_line(read, message):
    with pytest.raises(InputError, match=rf"(?s)net\.prototxt:2: .*{re.escape(message)}"):
        read(INPUT + MISTAKES[message])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no layer computes"),
        (layer("ReLU"), "Declare the input"),
        ('input: "data"', "Give each input a shape"),
        ("layer {}" * (MAX_LAYERS + 1), "more than 10,000 layers"),
        ("#" * (MAX_PROTOTXT_BYTES + 1), "the limit"),
        ("<!DOCTYPE html>", "HTML page"),
    ],
    ids=range(6),
)
def test_a_file_that_is_no_network_or_past_a_limit_is_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@seeded
@given(st.binary() | st.text("layer{}<>[]:,;\"'\\#\n 01-"))
def test_any_bytes_give_a_network_or_a_clear_error(read, content):
    with suppress(OrchestrateError):
        assert read(content).outputs


@st.composite
def edited_networks(draw):
    words = (INPUT + draw(st.sampled_from(list(LAYERS.values())))).split()
    numbers = [index for index, word in enumerate(words) if word.isdigit()]
    for index in draw(st.lists(st.sampled_from(numbers), max_size=3)):
        words[index] = str(draw(st.integers(-3, 12)))
    if draw(st.booleans()):
        words[draw(st.integers(0, len(words) - 1))] = draw(st.sampled_from(["", *words]))
    return " ".join(words)


@seeded
@given(edited_networks())
def test_an_edited_network_is_refused_or_runs_with_the_shapes_worked_out(tmp_path, text):
    try:
        graph = load(write_caffe(tmp_path, text), ModelOptions(batch=1)).reference()
    except OrchestrateError:
        return
    outputs = Reference(graph)({spec.name: np.ones(spec.shape, "f4") for spec in graph.inputs})
    assert [values.shape for values in outputs.values()] == [spec.shape for spec in graph.outputs]
