import numpy as np
import onnx
import pytest

from orchestrator.capabilities import capabilities_of
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.modnet.model import find
from orchestrator.graph.builder import GraphBuilder
from orchestrator.graph.graph import TensorSpec
from orchestrator.graph.reference import Reference
from orchestrator.options import ModelOptions, Options
from tests.support.modnet import write_modnet


def modnet(folder, **options):
    (model,) = find("modnet", [folder], ModelOptions(**options))
    return model


def graph_for(model, tensorrt):
    return model.graph(model.route(capabilities_of(tensorrt), Options()))


@pytest.mark.parametrize(
    ("tensorrt", "rewritten"),
    [
        ("7.0.0", {"InstanceNormalization", "Resize"}),
        ("7.1.3", {"InstanceNormalization"}),
        ("8.6.1", {"InstanceNormalization"}),
        ("10.3.0", set()),
    ],
)
def test_each_tensorrt_gets_a_static_graph_that_gives_the_files_matte(
    tmp_path, tensorrt, rewritten
):
    write_modnet(tmp_path)
    model = modnet(tmp_path, size="96x64")
    graph = graph_for(model, tensorrt)
    feed = {"input": np.random.default_rng(0).uniform(-1, 1, (1, 3, 64, 96)).astype(np.float32)}

    expected = Reference(model.reference())(feed)["output"]

    assert expected.std() > 0.05
    np.testing.assert_allclose(Reference(graph)(feed)["output"], expected, atol=1e-4)
    onnx.checker.check_model(graph.to_proto(), full_check=True)
    assert graph.outputs == [TensorSpec("output", (1, 1, 64, 96), "float32")]
    operators = {node.op_type for node in graph.proto.graph.node}
    assert {"InstanceNormalization", "Resize"} - operators == rewritten
    assert not operators & {"Shape", "Gather", "Unsqueeze", "Cast", "Identity"}


@pytest.mark.parametrize(
    ("exported", "shape"), [(None, (1, 3, 480, 640)), ((512, 288), (1, 3, 288, 512))]
)
def test_the_size_is_640x480_unless_the_file_fixes_it(tmp_path, exported, shape):
    write_modnet(tmp_path, exported)
    model = modnet(tmp_path)
    assert graph_for(model, "8.5.2").inputs == [TensorSpec("input", shape, "float32")]
    assert model.engine.file_name() == "modnet.engine"


@pytest.mark.parametrize(
    ("exported", "options", "message"),
    [
        ((512, 288), {"size": "640x480"}, "exported for the size 512x288"),
        (None, {"size": "100x64"}, "multiples of 32"),
        (None, {"batch": 2}, "one picture at a time"),
    ],
)
def test_impossible_shapes_are_refused(tmp_path, exported, options, message):
    write_modnet(tmp_path, exported)
    with pytest.raises(InputError, match=message):
        modnet(tmp_path, **options)


def test_a_graph_whose_shapes_do_not_meet_is_refused(tmp_path):
    write_modnet(tmp_path, (100, 64))
    with pytest.raises(InputError, match="cannot run at this size: its Concat"):
        graph_for(modnet(tmp_path), "8.5.2")


def test_another_network_under_the_name_is_refused(tmp_path):
    builder = GraphBuilder("other", 11)
    builder.output(builder.node("Relu", [builder.input("x", [1, 10])], "y"), [1, 10])
    builder.finish().save(tmp_path / "modnet.onnx")
    with pytest.raises(InputError, match="is not MODNet"):
        modnet(tmp_path)


@pytest.mark.parametrize(
    ("tensorrt", "route", "remedy"),
    [("6.0.1", None, "--generation trt7"), ("8.5.2", "native", "--route onnx")],
)
def test_a_blocked_pairing_names_one_that_works(tmp_path, tensorrt, route, remedy):
    write_modnet(tmp_path)
    with pytest.raises(Blocked, match=remedy):
        modnet(tmp_path).route(capabilities_of(tensorrt), Options(route=route))


def test_only_its_own_name_is_looked_for(tmp_path):
    assert find("yolov4", [tmp_path], ModelOptions()) == []
    with pytest.raises(InputError, match=r"needs modnet\.onnx"):
        modnet(tmp_path)
