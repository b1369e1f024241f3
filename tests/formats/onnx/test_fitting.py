"""What `check` says of a graph for each TensorRT, and the advice that comes with it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnx import defs

from orchestrator.capabilities import capabilities_of
from orchestrator.config.load import Config
from orchestrator.errors import Blocked
from orchestrator.formats.lookup import find_models
from orchestrator.formats.onnx.fitting import refuse_unknown_operators
from orchestrator.graph.operators import all_limits, is_in_some_version, support_of
from orchestrator.graph.reference import Reference
from orchestrator.graph.refusals import find_refusals
from orchestrator.options import Options
from orchestrator.planning.route import choose_route
from tests.docs.pairings import PAIRINGS
from tests.support.caffe import declare_input, write_caffe
from tests.support.caffe_layers import LAYERS, SHAPE
from tests.support.data import needs_data
from tests.support.onnx_models import write_onnx
from tests.support.parser_cases import EXAMPLES, ParserCase, file_cases

VERSIONS = {
    "7.1": capabilities_of("7.1.3"),
    "8.2": capabilities_of("8.2.1.9"),
    "8.5": capabilities_of("8.5.2.2"),
    "10.3": capabilities_of("10.3.0"),
    "rtx": capabilities_of("1.7.1", rtx=True),
}
IMAGE = "(float[1,3,8,8] x) => (float[1,3,8,8] y)"


@pytest.fixture
def case(tmp_path):
    def case(text, opset=13, **constants):
        return ParserCase("m", write_onnx(tmp_path / "m.onnx", text, opset, **constants))

    return case


def refusal(case, tensorrt):
    with pytest.raises(Blocked) as raised:
        case.fitted(capabilities_of(tensorrt))
    return raised.value


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_a_limit_blocks_by_name_until_it_is_lifted(example, tmp_path):
    case = example.write(tmp_path)
    if example.blocked:
        blocked = refusal(case, example.blocked)
        assert example.words in blocked.cause
        assert ("reads the model as it is" in blocked.remedy) == bool(example.passed)
    if example.passed:
        assert case.passes_check(capabilities_of(example.passed))


def test_the_limits_name_real_operators_inputs_and_attributes():
    history = defs.get_all_schemas_with_history()
    for limit in all_limits():
        operators = limit.operators.split()
        schemas = [schema for schema in history if schema.name in operators]
        assert {schema.name for schema in schemas} == set(filter(is_in_some_version, operators))
        inputs = {formal.name for schema in schemas for formal in schema.inputs}
        assert {*limit.constant, limit.zero, limit.input} - {None} <= inputs, limit
        attributes = {name for schema in schemas for name in schema.attributes}
        assert {*limit.when, *limit.only, *limit.never} <= attributes, limit


def test_a_nano_is_not_told_to_upgrade_past_its_last_jetpack(case):
    text = "(float[1,4,8,8] x, float[1,5,5,2] g) => (float[1,4,5,5] y) { y = GridSample(x, g) }"
    blocked = refusal(case(text, 20), "8.2.1.9")
    assert blocked.cause == "TensorRT 8.2.1.9 cannot read m, which has GridSample ('y')."
    assert "--plugin-library" in blocked.remedy
    assert "TensorRT 8.5 reads" in blocked.remedy
    assert "JetPack 5.1, which is not made for these boards: Jetson Nano" in blocked.remedy


def test_an_upgrade_that_every_board_can_make_has_no_caveat(case):
    blocked = refusal(case(f"{IMAGE} {{ y = Round(x) }}"), "8.0.1")
    assert blocked.remedy.endswith("On a Jetson, that takes JetPack 4.6.1.")


def test_a_float_range_is_told_to_fix_its_shape_and_that_works(tmp_path):
    case = next(example for example in EXAMPLES if example.name == "float_range").write(tmp_path)
    assert "--shape" in refusal(case, "8.2.1").remedy
    assert replace(case, options={"shape": ["x=4"]}).passes_check(VERSIONS["8.2"])


def test_a_model_quantised_for_a_cpu_names_each_operator_once(case):
    nodes = """q, step, zero = DynamicQuantizeLinear(x)
        a = ConvInteger(q, w, zero) b = ConvInteger(q, w, zero) c = Add(a, b) y = Cast<to=1>(c)"""
    quantised = case(f"{IMAGE} {{ {nodes} }}", w=np.ones((3, 3, 1, 1), np.uint8))
    blocked = refusal(quantised, "8.5.2")
    assert blocked.cause.endswith("DynamicQuantizeLinear ('q'); ConvInteger ('a', 'b').")
    assert "Start from the float model" in blocked.remedy
    with pytest.raises(Blocked, match=r"(?s)No TensorRT.*ConvInteger.*float model"):
        refuse_unknown_operators(quantised.load().reference(), "m")


def test_a_plugin_of_ones_own_needs_its_library(case):
    warp = case(f"{IMAGE} {{ r = Relu(x) y = house.HouseWarp(r) }}")
    assert "HouseWarp ('y')" in (blocked := refusal(warp, "8.5.2")).cause
    assert "--plugin-library" in blocked.remedy
    model = warp.load()
    with pytest.raises(Blocked, match=r"(?s)No TensorRT.*HouseWarp.*--plugin-library"):
        refuse_unknown_operators(model.reference(), "m")

    def with_library(tensorrt):
        route = model.route(capabilities_of(tensorrt), Options())
        return model.graph(replace(route, plugin_libraries=(Path("libwarp.so"),)))

    assert with_library("7.1.3").proto.graph.node[-1].op_type == "HouseWarp"
    with pytest.raises(Blocked, match=r"on TensorRT 7\.1 or later"):
        with_library("7.0.0")


def test_what_some_tensorrt_reads_needs_a_target_to_be_refused(case):
    trilu = case(f"{IMAGE} {{ y = Trilu(x) }}", 14)
    refuse_unknown_operators(trilu.load().reference(), "m")
    assert "Trilu" in refusal(trilu, "8.2.1").cause


def test_an_operator_that_is_folded_away_needs_no_importer(case):
    model = case(f"{IMAGE} {{ d = Det(m) y = Mul(x, d) }}", m=(2, 2))
    refuse_unknown_operators(model.load().reference(), "m")
    assert model.passes_check(VERSIONS["8.2"])


def test_an_operator_in_a_loop_is_found(case):
    text = """(float[3,3] x) => (float[3,3] y) { y = Loop(n, , x) <body = step
        (int64 i, bool go, float[3,3] a) => (bool more, float[3,3] b) {
            more = Identity(go) d = Det(a) b = Mul(a, d) }> }"""
    assert "Det ('d')" in refusal(case(text, n=np.int64(2)), "10.3.0").cause


BLOCKED_FILES = {
    "yolo11-nms": {"7.1": "nms=False", "8.2": "nms=False", "rtx": "nms=False"},
    "yolo26-end2end": {"7.1": "GatherElements"},
    "gridsample_opset20": dict.fromkeys(["7.1", "8.2"], "Jetson Nano"),
    "uint8_nhwc": dict.fromkeys(["7.1", "8.2"], "an input of type uint8"),
    "already_quantised": {"7.1": "JetPack 4.6"},
    "dynamic_quantised": dict.fromkeys(VERSIONS, "float model"),
    "own_plugin": dict.fromkeys(VERSIONS, "--plugin-library"),
}


@needs_data
@pytest.mark.parametrize("case", file_cases(), ids=lambda case: case.name)
def test_each_shared_file_is_blocked_or_gives_the_same_outputs(case):
    model, random = case.load(), np.random.default_rng(0)
    feed = {}
    for spec in model.reference().inputs:
        shape = model.profile[spec.name].max if model.profile else spec.shape
        feed[spec.name] = (random.random(shape) * (1 if "float" in spec.dtype else 9)).astype(
            spec.dtype
        )
    blocked = BLOCKED_FILES.get(case.path.stem, {})
    expected = None if blocked.keys() == VERSIONS.keys() else Reference(model.reference())(feed)
    for version, tensorrt in VERSIONS.items():
        route = model.route(tensorrt, Options())
        if version in blocked:
            with pytest.raises(Blocked, match=blocked[version]):
                model.graph(route)
        elif (graph := model.graph(route)).proto != model.reference().proto:
            for name, values in Reference(graph)(feed).items():
                np.testing.assert_allclose(values, expected[name], 1e-4, 1e-4, err_msg=version)


def refusals_by_version(model_set):
    """On each TensorRT that the model reaches through ONNX."""
    older = map(capabilities_of, ["5.0.6", "5.1.6", "6.0.1", "7.0.0", "7.2.3", "8.0.1", "11.0.0"])
    found = {}
    for tensorrt in (*older, *VERSIONS.values()):
        try:
            route = choose_route(model_set.models[0], model_set.options, tensorrt)
        except Blocked:
            continue
        if route.name == "onnx":
            graph = model_set.models[0].graph(route)
            found[str(tensorrt)] = find_refusals(graph, support_of(tensorrt))
    assert found
    return {version: refusals for version, refusals in found.items() if refusals}


@needs_data
@pytest.mark.parametrize(
    "pairing",
    [pairing for pairing in PAIRINGS if pairing.options.get("route") != "native"],
    ids=lambda pairing: f"{pairing.model} {pairing.route}",
)
def test_our_own_converters_write_what_the_parsers_read(pairing, tmp_path):
    assert refusals_by_version(pairing.select(tmp_path)) == {}


@pytest.mark.parametrize("name", LAYERS)
def test_every_caffe_layer_is_written_as_the_parsers_read_it(name, tmp_path):
    prototxt = write_caffe(tmp_path, declare_input(*SHAPE) + LAYERS[name])
    assert refusals_by_version(find_models(prototxt, Options(route="onnx"), Config(), [])) == {}
