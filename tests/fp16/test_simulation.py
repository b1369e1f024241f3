import numpy as np
import pytest

from orchestrator.fp16.simulation import Diagnosis, Fp16Simulation, diagnose, relative_error
from orchestrator.graph.passes.fp16 import to_fp16
from orchestrator.graph.reading import read_onnx
from orchestrator.graph.reference import Reference
from tests.support.fp16 import evaluate, write_cancelling, write_layer_norm
from tests.support.onnx_models import write_onnx, write_yolov8


def feed_for(graph):
    return {s.name: np.random.default_rng(0).random(s.shape, np.float32) for s in graph.inputs}


def diagnosis_of(graph):
    feed = feed_for(graph)
    [(name, wanted)] = (expected := Reference(graph)(feed)).items()
    return diagnose(graph, [feed], [expected], lambda o: relative_error(wanted, o[0][name]) < 0.05)


@pytest.mark.parametrize("write", [write_layer_norm, write_cancelling])
def test_it_goes_wrong_exactly_as_real_fp16_does(tmp_path, write):
    graph = read_onnx(write(tmp_path / "m.onnx"))
    feed = feed_for(graph)
    real = evaluate(to_fp16(graph).to_proto(), feed)
    assert relative_error(Reference(graph)(feed)["y"], real) > 0.5
    np.testing.assert_allclose(Fp16Simulation(graph)(feed)["y"], real, atol=1e-3)


def test_a_sound_model_has_no_diagnosis(tmp_path):
    assert diagnosis_of(read_onnx(write_yolov8(tmp_path / "m.onnx"))) is None


def test_each_fault_is_found_and_not_the_layers_that_inherit_it(tmp_path):
    text = """(float[1,64] x) => (float[1,64] y) {
        a = Relu(x) up = Add(a, offset) down = Sub(up, offset) b = Tanh(down) c = Neg(b)
        up2 = Add(c, offset) down2 = Sub(up2, offset) y = Tanh(down2) }"""
    graph = read_onnx(write_onnx(tmp_path / "m.onnx", text, offset=np.float32(3000)))
    assert diagnosis_of(graph) == Diagnosis(["down", "down2"], ["up", "down", "up2", "down2"])


def test_values_too_small_for_fp16_are_mended(tmp_path):
    text = """(float[1,64] x) => (float[1,64] y) {
        a = Mul(x, k) small = Mul(a, k) b = Neg(small) c = Div(b, k) y = Div(c, k) }"""
    found = diagnosis_of(read_onnx(write_onnx(tmp_path / "m.onnx", text, k=np.float32(1e-4))))
    assert found == Diagnosis(["small", "b", "c"], ["small", "b", "c"])


def test_a_subgraph_reads_the_outer_tensors(tmp_path):
    text = """(float[4] x) => (float[4] y) {
        active = Relu(x)
        y = If(yes) <
            then_branch = a () => (float[4] t) { n = Neg(active) t = Mul(n, two) },
            else_branch = b () => (float[4] e) { e = Abs(active) }>
    }"""
    graph = read_onnx(write_onnx(tmp_path / "m.onnx", text, yes=np.array(True), two=np.float32(2)))
    feed = feed_for(graph)
    np.testing.assert_array_equal(Fp16Simulation(graph)(feed)["y"], -2 * np.float16(feed["x"]))
