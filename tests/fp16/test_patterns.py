import shlex

import pytest

import orchestrator
from orchestrator.errors import Blocked, InputError
from orchestrator.fp16.patterns import flags_for, matching_layers
from orchestrator.graph.passes.instance_norm import expand_instance_norm
from orchestrator.graph.reading import read_onnx
from orchestrator.graph.topology import Topology
from tests.support.caffe import declare_input, layer, write_caffe
from tests.support.fp16 import write_cancelling
from tests.support.onnx_models import write_onnx


@pytest.fixture
def model(tmp_path):
    return write_cancelling(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("pattern", "tensors"),
    [
        ("/it's [0]/Add", {"raised"}),
        ("/it's [0]/*u*", {"active", "lowered"}),
        ("[rl]*ed", {"raised", "lowered"}),
        ("Tanh", {"y"}),
    ],
)
def test_a_pattern_names_nodes_tensors_or_an_operator(model, pattern, tensors):
    topology = Topology(read_onnx(model))
    assert {node.output[0] for node in matching_layers([pattern], topology, topology)} == tensors


def test_a_name_covers_all_that_its_node_was_written_out_as(tmp_path):
    text = """(float[1,2,4,4] x) => (float[1,2,4,4] y) {
        a = Relu(x) n = InstanceNormalization(a, gain, bias) y = Relu(n) }"""
    source = read_onnx(write_onnx(tmp_path / "m.onnx", text, gain=(2,), bias=(2,)))
    built = Topology(expand_instance_norm(source))
    found = matching_layers(["InstanceNormalization"], built, Topology(source))
    assert {node.output[0] for node in found} == set(built.producers) - {"a", "y"}


def test_many_layers_are_shortened_to_their_scopes():
    labels = [f"/block.{number % 2}/Add_{number}" for number in range(20)]
    assert shlex.split(flags_for([*labels, "y"]))[1::2] == ["/block.0/*", "/block.1/*", "y"]


def test_a_pattern_that_matches_nothing_is_refused_before_any_work(model, tmp_path):
    refusal = "--keep-fp32 raisde matches no layer of the model.\nDid you mean raised"
    for targets in ([], ["nano"]):
        with pytest.raises(InputError, match=refusal):
            orchestrator.check(model, targets, keep_fp32="raisde")
    with pytest.raises(InputError, match=refusal):
        orchestrator.convert(model, tmp_path / "out.onnx", precision="fp16", keep_fp32="raisde")
    [result] = orchestrator.build(model, "nano", keep_fp32="raisde", dry_run=True)
    assert str(result.error).startswith(refusal)


def test_where_nothing_can_be_pinned_the_flag_is_refused(model, tmp_path):
    with pytest.raises(InputError, match="Add --precision fp16"):
        orchestrator.convert(model, tmp_path / "out.onnx", keep_fp32="y")
    with pytest.raises(InputError, match="--dla-strict forbids"):
        orchestrator.check(model, keep_fp32="y", dla=0, dla_strict=True)
    caffe = write_caffe(tmp_path, declare_input(1, 3, 8, 8) + layer("ReLU"))
    with pytest.raises(Blocked, match="Use --route onnx"):
        orchestrator.check(caffe, "nano", keep_fp32="Relu")
    assert orchestrator.check(caffe, "nano", keep_fp32="Relu", route="onnx")
