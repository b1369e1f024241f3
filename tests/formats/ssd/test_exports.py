"""Graphs that TensorFlow 1.12 generates and runs, for the kinds of export with no real file."""

import shutil

import numpy as np
import onnx
import pytest

from orchestrator.capabilities import capabilities_of
from orchestrator.formats.ssd.frozen_graph import GraphDef
from orchestrator.graph.reference import Reference
from orchestrator.options import Options
from tests.support.data import needs_data
from tests.support.ssd import feed_of, load_ssd, run_tensorflow, stock_bytes

pytestmark = needs_data

GENERATED = ("mobilenet_v2", "ssdlite", "inception_v2")


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    (folder / "stock.pb").write_bytes(stock_bytes())
    done = run_tensorflow("-m", "tests.support.ssd_exports", cwd=folder)
    assert done.returncode == 0, done.stderr
    shutil.copy(folder / "stock.npz", folder / "folded.npz")
    return folder


def assert_matches_tensorflow(graph, results):
    expected = np.load(results)
    outputs = Reference(graph)(feed_of(expected["pixels"]))
    assert expected["scores"].std() > 0.02
    np.testing.assert_allclose(outputs["boxes"][0], expected["boxes"][:, [1, 0, 3, 2]], atol=2e-5)
    np.testing.assert_allclose(outputs["scores"][0], expected["scores"], atol=2e-5)


@pytest.mark.parametrize("name", [*GENERATED, "stock", "folded"])
def test_boxes_and_scores_are_tensorflows(exports, name):
    graph = load_ssd(exports / f"{name}.pb", raw_outputs=True).reference()
    assert_matches_tensorflow(graph, exports / f"{name}.npz")


@pytest.mark.parametrize("name", GENERATED)
@pytest.mark.parametrize("tensorrt", ["5.1.5", "6.0.1", "7.1.3"])
def test_older_opsets_give_the_same(exports, name, tensorrt):
    model = load_ssd(exports / f"{name}.pb", raw_outputs=True)
    graph = model.graph(model.route(capabilities_of(tensorrt), Options()))
    onnx.checker.check_model(graph.to_proto(), full_check=True)
    assert graph.opset == capabilities_of(tensorrt).opset
    assert_matches_tensorflow(graph, exports / f"{name}.npz")


@pytest.mark.parametrize("name", GENERATED)
def test_detections_are_tensorflows(exports, name):
    expected = np.load(exports / f"{name}.npz")
    rows = Reference(load_ssd(exports / f"{name}.pb").reference())(feed_of(expected["pixels"]))
    np.testing.assert_allclose(
        rows["NMS"][0, 0][:, [1, 2, 4, 3, 6, 5]], expected["rows"], atol=2e-5
    )


def test_every_setting_is_read_from_the_graph(exports):
    facts = load_ssd(exports / "mobilenet_v2.pb").describe()
    assert facts["box_scales"] == {"y": 8, "x": 12, "height": 4, "width": 6}
    assert facts["scores"] == "sigmoid of logits / 2"
    assert facts["input_order"] == [0, 1, 2]
    assert facts["nms"] == {
        "score_threshold": 0.05,
        "iou_threshold": 0.4,
        "max_detections": 20,
        "clips_first": False,
    }


def test_an_optimised_graph_with_no_anchor_generator_reads_the_same(exports):
    folded, stock = (load_ssd(exports / f"{name}.pb") for name in ("folded", "stock"))
    assert not any(node.op == "Sqrt" for node in folded.frozen.nodes.values())
    assert folded.describe() == stock.describe() | {"input_order": [2, 1, 0]}
    assert folded.route(capabilities_of("6.0.1"), Options()).name == "native"


def test_unfused_batch_norm_is_folded_into_the_convolutions(exports):
    nodes = load_ssd(exports / "stock.pb").reference().proto.graph.node
    backbone = {node.op_type for node in nodes if node.name.startswith("FeatureExtractor")}
    assert backbone == {"Conv", "Clip"}


def test_operators_of_later_tensorflow_versions_are_read(exports, tmp_path):
    graph = GraphDef.FromString((exports / "mobilenet_v2.pb").read_bytes())
    for node in graph.node:
        node.op = {"Add": "AddV2", "FusedBatchNorm": "FusedBatchNormV3"}.get(node.op, node.op)
    (tmp_path / "later.pb").write_bytes(graph.SerializeToString())
    model = load_ssd(tmp_path / "later.pb", raw_outputs=True)
    assert_matches_tensorflow(model.reference(), exports / "mobilenet_v2.npz")
